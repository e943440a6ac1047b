"""The first timings of an eager runner's steps, and their cache."""

import json
import platform
import secrets
import time

from draftwood.spec.config import EngineConfig
from draftwood.spec.models.model import Model
from draftwood.spec.scheduling.costs import PROBE_BUDGET_S, StepCosts, varied_tokens, work_curve
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.spec.utils.cache import DiskCache, entry_name
from draftwood.verify_kernels.batch import Batch, Rows

CHECKED_ROWS, QUICKER = (1, 2, 4, 6, 8), 1.2  # a pass that is so many times quicker refutes cached timings


def step_costs(config: EngineConfig, model: Model, max_len: int) -> StepCosts:
    """Timings that were slow to take are cached. They are only a first guess, and never reach the output.

    One pass checks them. Noise only adds time, so if it is much quicker, they were taken on a busy machine.
    """
    shape, cache, work = model.architecture, DiskCache(), work_curve(model.architecture)
    about = (
        platform.node(),
        model.kernels.name,
        model.checkpoint.name,
        shape.layers,
        shape.weights_read(1),
        model.stages,
    )
    settings = config.quantize, config.dtype, config.kv_cache_dtype, config.tensor_parallel_size, config.max_model_len
    if saved := cache.read(name := entry_name("costs", ascii([about, settings]).encode())):
        curve, key_s, row_key_s = json.loads(saved)
        costs, start_s = StepCosts(dict(curve), key_s, row_key_s, work), time.perf_counter()
        dummy_pass(model, rows := secrets.choice(CHECKED_ROWS), 0)
        if QUICKER * (time.perf_counter() - start_s) > costs.seconds(rows):
            return costs
    start_s = time.perf_counter()
    costs = StepCosts.measure(lambda rows, keys, _: dummy_pass(model, rows, keys), max_len, work=work)
    if saved or time.perf_counter() - start_s > PROBE_BUDGET_S:
        curve = list(zip(costs.knots[:-1], costs.curve_s[:-1], strict=True))
        cache.write(name, [json.dumps([curve, costs.key_s, costs.row_key_s]).encode()])
    return costs


def dummy_pass(model: Model, rows: int, keys: int, prompt: bool = False) -> None:
    """A pass to be timed, over one sequence with that many cached keys. A prompt needs logits for its last row only."""
    batch = Batch.of([Rows.chain(range(pages_for(keys + rows)), keys, rows)], model.kernels.device)
    hidden = model(varied_tokens(rows, model.architecture.vocab_size), batch)[0]
    model.lm_head(hidden[-1:] if prompt else hidden)
    model.kernels.synchronize()
