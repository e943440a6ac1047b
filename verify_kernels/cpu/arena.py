"""Zeroed memory on huge pages, so that streaming weights does not miss the TLB."""

import contextlib
import mmap

import torch
from torch import Tensor

CHUNK_BYTES = 256 << 20  # only the part that is used becomes resident


class Arena:
    def __init__(self) -> None:
        self.spare = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        padded = -(-size // 64) * 64
        if padded > len(self.spare):
            memory = mmap.mmap(-1, max(padded, CHUNK_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # not every kernel has them
                memory.madvise(mmap.MADV_HUGEPAGE)
            self.spare = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self.spare = self.spare[:size], self.spare[padded:]
        return taken
