"""A stand-in for CUDA graphs on a CPU, with the same rules.

It records tensor operations and kernel launches, and replays those with no Python in between, so a host value that was
baked in goes stale as it would on a GPU. While recording, it refuses whatever would read or upload a tensor's value.
"""

from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from draftwood.spec.runners.cuda_graph.graphs import Graphs
from draftwood.verify_kernels.triton.device import DeviceProperties

aten = torch.ops.aten


class HostAccess(BaseException):
    """Not an `Exception`, so that the engine cannot answer it by dropping a drafter."""


class NoExports(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("tolist", "numpy", "cpu", "__array__", "from_numpy", "as_tensor", "tensor", "new_tensor"):
            raise HostAccess(func.__name__)
        return func(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    recording = None

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.index, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = torch.Tag.dynamic_output_shape in func.tags or func.overloadpacket is aten.lift_fresh
        out = func(*args, **kwargs or {})
        if waits or not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(out)):
            raise HostAccess(str(func))
        self.steps.append((partial(func, *args, **kwargs or {}), tree_leaves(out)))
        return out

    def replay(self):
        for step, outs in self.steps:
            for old, new in zip(outs, tree_leaves(step()), strict=False):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(work):
    Tape.recording = tape = Tape()
    try:
        with NoExports(), tape:
            work()
    finally:
        Tape.recording = None
    return tape.replay


def install(monkeypatch):
    def launch(gpu, kernel, grid, *args, **options):
        step = partial(kernel[grid], *args, **options)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            step()
        if Tape.recording:
            Tape.recording.steps.append((step, []))

    monkeypatch.setattr(DeviceProperties, "launch", launch)
    monkeypatch.setattr(Graphs, "run_and_capture", lambda _, work: record(work))
