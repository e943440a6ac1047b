"""Capturing work in a CUDA graph, and timing it from there."""

import gc
from collections.abc import Callable
from typing import Any

import torch
import triton.testing


def capture(
    work: Callable[[], object], pool: Any = None, stream: torch.cuda.Stream | None = None
) -> Callable[[], None]:
    """Runs nothing. The work must have run before, since compiling and set-up cannot be captured."""
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # collecting another graph, or pinned memory, would spoil this capture
    try:
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
    finally:
        if collecting:
            gc.enable()
    return graph.replay


@torch.inference_mode()  # like the engine: all graphs share some tensors, which are made in the first one's mode
def replay_s(work: Callable[[], object], budget_ms: int = 50) -> float:
    """The median, with nothing left in the card's cache."""
    work()
    return triton.testing.do_bench(capture(work), budget_ms // 5, budget_ms, return_mode="median") / 1000
