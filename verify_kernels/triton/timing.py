"""Time work on a GPU as the engine runs it: from a CUDA graph, with nothing left in the card's cache."""

from collections.abc import Callable

import torch
import triton.testing


def replay_s(work: Callable[[], object], budget_ms: int = 50) -> float:
    work()  # compiling and the libraries' set-up cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return triton.testing.do_bench(graph.replay, warmup=budget_ms // 5, rep=budget_ms, return_mode="median") / 1000
