"""The bytes that decide a packed layer, for a cache to name it by.

They are the weights' own, and not a file's name or date. So the name is right whatever the weights went through on
their way: another save to the same path, an adapter, a rank's slice, or another file format.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor


def identity(value: Any) -> Iterator[Any]:
    """Buffers, of an array, a dataclass such as `Codes`, a module's code, a plain value, or a list of those."""
    if isinstance(value, Tensor):
        yield f"{value.dtype} {value.shape}".encode()
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray):
        yield from (f"{value.dtype} {value.shape}".encode(), np.ascontiguousarray(value))
    elif isinstance(value, list | tuple):
        yield f"{len(value)} items".encode()
        for item in value:
            yield from identity(item)
    elif is_dataclass(value):  # its module's code says what the fields mean
        module = sys.modules[type(value).__module__]
        yield from identity([module, *(getattr(value, field.name) for field in fields(value))])
    elif isinstance(value, ModuleType):
        yield code_digest(value)
    elif value is None or isinstance(value, int | float | str):
        yield repr(value).encode()
    else:
        raise TypeError(f"cannot tell one {type(value).__name__} from another")


@cache
def code_digest(module: ModuleType) -> bytes:
    return hashlib.sha256(Path(inspect.getfile(module)).read_bytes()).digest()
