"""Catching misplaced tensors without a GPU: the model goes on `meta`, and this refuses what CUDA would."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
COPIES = (aten.copy_, aten.to, aten._to_copy)
INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)  # these take their indices from the host too


class MixedDevices(BaseException):
    """Not an `Exception`, so that the engine cannot answer it by dropping a drafter."""


def check_one_device(name, values):
    """A scalar on the host may go anywhere."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    if len(devices := {tensor.device for tensor in tensors if tensor.ndim or tensor.device.type != "cpu"}) > 1:
        raise MixedDevices(f"{name} was given tensors on {sorted(map(str, devices))}")


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in INDEXING and args[0].is_meta:
            check_one_device(func, (args[0], args[2:]))
        elif func.overloadpacket not in COPIES:
            check_one_device(func, (args, kwargs))
        return func(*args, **kwargs or {})
