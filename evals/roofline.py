"""How much of the memory's bandwidth plain decoding uses on a CPU, and how a step's time grows with the context.

usage: python -m draftwood.evals.roofline [--model MODEL]

Things that are compared take turns, so a noisy second hits them alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TypeVar

import torch

from draftwood.build_engine import build_engine
from draftwood.spec.config import DEFAULT_MODEL, EngineConfig
from draftwood.spec.engine import Engine
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.model import Model
from draftwood.spec.runners.timing import dummy_pass
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.spec.scheduling.request import Request
from draftwood.verify_kernels.interface import Kernels

K = TypeVar("K", bound=Hashable)

ROWS = (1, 2, 4, 6, 8, 16)
SHORT_KEYS, USUAL_KEYS, PROMPT_ROWS = 50, 780, 192


def in_turns(works: Mapping[K, Callable[[], object]], rounds: int) -> dict[K, float]:
    """Run each in turn, for that many rounds, and return the median seconds of each."""
    times: dict[K, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            start_s = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start_s)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def weight_count(arch: Architecture) -> int:
    return round(arch.weights_read(1)) + arch.hidden_size * arch.vocab_size


def print_bandwidth(engine: Engine, kernels: Kernels) -> None:
    size, steps = weight_count(engine.model.architecture), 200
    engine.add(Request(id="lone", prompt=list(range(8)), max_tokens=steps, ignore_eos=True))
    step_s, read_s = in_turns({"step": engine.step, "read": kernels.reader(size)}, steps).values()
    print(f"reading {size / 1e6:.0f} MB: {1e3 * read_s:.1f} ms, at {size / read_s / 1e9:.1f} GB/s")
    print(f"a whole step with the draft off: {1e3 * step_s:.1f} ms, or {read_s / step_s:.0%} of the bandwidth")


def print_rows(model: Model) -> None:
    for rows, seconds in in_turns({rows: partial(dummy_pass, model, rows, SHORT_KEYS) for rows in ROWS}, 30).items():
        print(f"{rows:2} rows after {SHORT_KEYS} tokens: {1e3 * seconds:.1f} ms")


def print_growth(model: Model, max_len: int) -> None:
    """Only attention's work grows with the context, so its time is what a context adds to a pass."""
    usual = min(USUAL_KEYS, (max_len - PROMPT_ROWS) // 10)
    model.cache.data[:, : pages_for(10 * usual + PROMPT_ROWS)].zero_()  # untouched pages cost no reads
    for rows, rounds in ((1, 100), (6, 50), (PROMPT_ROWS, 15)):
        passes = {keys: partial(dummy_pass, model, rows, keys, rows == PROMPT_ROWS) for keys in (0, usual, 10 * usual)}
        bare_s, usual_s, long_s = in_turns(passes, rounds).values()
        print(
            f"{rows:3} rows: {1e3 * bare_s:.1f} ms, and {1e3 * (usual_s - bare_s):.1f} more after {usual} tokens, "
            f"or {1e3 * (long_s - bare_s):.1f} more after {10 * usual}"
        )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    engine = build_engine(EngineConfig(model=parser.parse_args().model, draft="off", quantize="int8", backend="cpu"))
    kernels = engine.model.kernels
    print_bandwidth(engine, kernels)
    print_rows(engine.model)
    print_growth(engine.model, engine.info.max_model_len)


if __name__ == "__main__":
    main()
