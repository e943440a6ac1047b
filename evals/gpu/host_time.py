"""How long a GPU would stand idle in a step, waiting for the host. It needs no GPU.

The real engine and graph runner run on this CPU, against a simulated device. That takes as long as an H200 would for an
8B model, its target writes a real text, and its draft's best guess is right 70% of the time.

    TRITON_INTERPRET=1 python -m draftwood.evals.gpu.host_time
"""

import pickle
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.drafts.model_free.prior import Prior, count_ngrams
from draftwood.evals.gpu.random_model import TINY, RandomCheckpoint, drafting_engine, random_head
from draftwood.spec.config import EngineConfig
from draftwood.spec.models.model import Model
from draftwood.spec.runners.cuda_graph.graphs import Event, Graphs
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.scheduling.request import Request
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.graph_kernels import HASH_FACTOR, Nodes, Walked
from draftwood.verify_kernels.triton.backend import TritonKernels

PASS_MS = {1: 6.2, 16: 6.4, 64: 6.8, 128: 7.3, 256: 8.8, 384: 11.5, 512: 14.5, 1024: 27.0}
KEY_S, ROW_KEY_S, LAUNCH_S, CHANCE = 43e-9, 1e-9, 1e-5, 0.7
WARM_STEPS, STEPS, MAX_LEN = 40, 200, 8192
PRIOR_WORDS = 3000  # at the end of the text, which no request reaches
WORDS: dict[str, int] = {}
TEXT = torch.tensor([WORDS.setdefault(word, len(WORDS)) for word in re.findall(r"\w+|\S", "".join(topics.values()))])


def pass_costs() -> StepCosts:
    return StepCosts({rows: ms / 1000 for rows, ms in PASS_MS.items()}, KEY_S, ROW_KEY_S)


class SimulatedDevice:
    """It keeps a queue on a clock of its own. A request's seed is where its text starts."""

    def __init__(self) -> None:
        self.costs, self.rng = pass_costs(), np.random.default_rng(0)
        self.skew_s = self.free_s = self.idle_s = self.waited_s = 0.0

    def now_s(self) -> float:
        """The host's own processor time and its waits, without the time that simulating takes."""
        return time.thread_time() + self.skew_s

    def run(self, work: Callable[..., None], batch_size: int, *shape: Any) -> None:
        start_s, name, seconds, own = self.now_s(), work.__name__, 1e-4, vars(work.__self__)  # type: ignore[attr-defined]
        on = own["inputs"].device
        if name == "_forward":
            keys = on.roots[:batch_size].clamp(min=0)
            seconds = self.costs.seconds(shape[0], int(keys.sum()), int(on.trunks[: shape[0]].sum()))
        elif name == "deepen":
            seconds = 4.5e-4 + 4e-6 * batch_size
            self.guess(own["inputs"].next_roots[:batch_size], on.draws[:batch_size, 4], own["guesses"].device, *shape)
        elif name == "_accept":
            work.__self__._draw_and_keep(batch_size, torch.zeros(shape[0], 1))  # type: ignore[attr-defined]
        elif name != "_follow":
            work(batch_size, *shape)
        self.skew_s -= self.now_s() - start_s - LAUNCH_S
        self.idle_s += max(start_s - self.free_s, 0)
        self.free_s = max(self.free_s, start_s) + seconds

    def record(self, event: Event) -> None:
        event.event, event.made_s = None, max(self.now_s(), self.free_s)

    def wait(self, until_s: float) -> None:
        self.waited_s += (seconds := max(until_s - self.now_s(), 0))
        self.skew_s += seconds

    def guess(self, roots: Tensor, starts: Tensor, found: Any, depth: int) -> None:
        """All of a depth's guesses follow the best one of the depth above."""
        at, ranks = (slice(len(roots)), depth), torch.arange(found.tokens.shape[2])
        right = torch.from_numpy(self.rng.geometric(CHANCE, len(roots)) - 1)[:, None] == ranks
        found.tokens[at] = torch.where(right, TEXT[starts + roots + depth + 1][:, None], len(WORDS) + ranks)
        found.confidence[at] = CHANCE * (1 - CHANCE) ** ranks
        found.path_prob[at] = found.confidence[at] * CHANCE**depth
        found.parents[at] = found.names[: len(roots), depth - 1, :1] if depth else 0
        found.names[at] = (found.parents[at] + found.tokens[at] + 1) * HASH_FACTOR


def lay_out(nodes: Nodes, roots: Tensor, tokens: Tensor, owners: Tensor, batch: Batch) -> None:
    starts = batch.row_starts.tolist()
    for sequence in (roots[: len(batch.pages)] >= 0).nonzero()[:, 0].tolist():
        rows, branches = slice(starts[sequence], starts[sequence + 1]), {0: 1}
        own, names, parents = (column[sequence, : rows.stop - rows.start] for column in nodes)
        for node, (name, parent) in enumerate(zip(names.tolist()[1:], parents.tolist()[1:], strict=True), 1):
            branches[name] = branches[parent] | 1 << node
        tokens[rows], owners[rows], batch.trunks[rows] = own, sequence, roots[sequence]
        batch.branches[rows] = torch.from_numpy(np.array([*branches.values()], np.uint64).view(np.int64))
        batch.positions[rows] = roots[sequence] + torch.tensor([bits.bit_count() - 1 for bits in branches.values()])


def walk(tokens: Tensor, drawn: Tensor, roots: Tensor, batch: Batch, out: Walked) -> None:
    starts, branches, held, wanted = (column.tolist() for column in (batch.row_starts, batch.branches, tokens, drawn))
    for sequence, (start, stop) in enumerate(pairwise(starts)):
        at = start
        for row in range(start, stop if roots[sequence] >= 0 else start):
            if row == start or ((branches[row] ^ 1 << row - start) % 2**64 == branches[at] and held[row] == wanted[at]):
                out.kept[at := row] = 1
        out.ends[sequence] = at


@torch.inference_mode()
def measure(sequences: int, context: int) -> str:
    device, kernels = SimulatedDevice(), TritonKernels("cpu", torch.float32)
    assert kernels.graphs
    kernels.graphs = kernels.graphs._replace(lay_out=lay_out, walk=walk, move_paths=lambda *_: None)
    kernels.graphs = kernels.graphs._replace(draw_rows=lambda _, draws, owners, at: TEXT[draws[owners, 4] + at])
    settings = {"vocab_size": len(WORDS) + 16, "max_position_embeddings": MAX_LEN, "num_hidden_layers": 4}
    model = Model(checkpoint := RandomCheckpoint.shaped(TINY | settings), kernels, MAX_LEN)
    with ExitStack() as patches:
        for owner, name, fake in (
            (time, "perf_counter", device.now_s),
            (StepCosts, "measure", lambda *_: pass_costs()),
            (Graphs, "run", lambda _, *work: device.run(*work)),
            (Event, "__init__", lambda event, _: device.record(event)),
            (Event, "wait", lambda event: device.wait(event.made_s)),
        ):
            patches.enter_context(patch.object(owner, name, fake))
        config = EngineConfig(kv_cache_gb=1, max_step_rows=4096)
        starts = device.rng.integers(len(TEXT) - MAX_LEN, size=sequences).tolist()
        prior = Prior(count_ngrams([TEXT[-PRIOR_WORDS:].tolist()], len(WORDS)))
        engine = drafting_engine(config, model, Eagle3Model(random_head(checkpoint), model, MAX_LEN, "none"), prior)
        for index, start in enumerate(starts):
            prompt, sampling = TEXT[start : start + context].tolist(), SamplingParams(seed=start)
            engine.add(Request(id=str(index), prompt=prompt, max_tokens=MAX_LEN - context, sampling=sampling))
        while engine.step().stats.decoding < sequences:
            pass
        for _ in range(WARM_STEPS):
            engine.step()
        start_s, device.idle_s, device.waited_s = device.now_s(), 0.0, 0.0
        tokens = sum(pickle.loads(pickle.dumps(engine.step())).stats.tokens for _ in range(STEPS))
        total_s = device.now_s() - start_s
    step_ms, host_ms, idle_ms = (1e3 * s / STEPS for s in (total_s, total_s - device.waited_s, device.idle_s))
    return (
        f"{sequences:2} sequences, {context:4} keys: a step takes {step_ms:5.2f} ms, the host works for {host_ms:5.2f} "
        f"and the device is idle for {idle_ms:4.2f}; {tokens / total_s:,.0f} tokens a second, SIMULATED"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for load in ((1, 1024), (16, 1024), (64, 1024), (64, 4096)):
        print(measure(*load), flush=True)
