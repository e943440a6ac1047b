"""Touching the memory that an engine will need, on a core that its imports leave idle.

A virtual machine may hand free memory back to its host. Touching such memory took 3 ms a megabyte on one, against 0.04
for memory that had just been freed, which is what the load then gets.
"""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Iterator

from draftwood.spec.config import EngineConfig
from draftwood.spec.utils.cache import DiskCache, entry_name
from draftwood.verify_kernels.cpu.machine import free_memory_bytes

PIECE_BYTES = 64 << 20  # after each, the thread waits its turn for the GIL


def needed_bytes(config: EngineConfig) -> int:
    """What the last load with these settings took, if that is known."""
    return int(DiskCache().read(entry_name("memory", ascii(config).encode())) or 0)


def note_needed_bytes(config: EngineConfig, size: int) -> None:
    DiskCache().write(entry_name("memory", ascii(config).encode()), [b"%d" % size])


@contextlib.contextmanager
def warming(size: int) -> Iterator[None]:
    """Touch up to that many bytes while the block runs, and free them when it ends."""
    if (size := min(size, free_memory_bytes() // 2)) < PIECE_BYTES:
        yield
        return
    memory, ended = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), threading.Event()
    with contextlib.suppress(AttributeError, OSError):  # not every kernel has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def touch() -> None:
        for at in range(0, size, PIECE_BYTES):
            if not ended.is_set():
                ctypes.memset(address + at, 0, min(PIECE_BYTES, size - at))  # it lets go of the GIL

    (thread := threading.Thread(target=touch)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        memory.close()
