"""A folder of what is slow to make again, such as packed weights. Importing this does not import torch.

An entry is one file, named for a digest of everything that it was made from, so it is never stale. It ends with a
checksum of its name and its bytes, and is copied into the reader's own memory. So a file that is damaged, replaced or
deleted at any moment costs only the time to make it again, and no process waits for another.
"""

import fcntl
import hashlib
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from stat import S_ISREG
from typing import Any, BinaryIO, NamedTuple

from draftwood.spec.config import GB
from draftwood.spec.errors import UserError

try:
    from xxhash import xxh3_128 as new_digest
except ImportError:  # a checkout on a GPU machine runs with torch and transformers alone, and packs no weights
    new_digest = partial(hashlib.blake2b, digest_size=16)  # type: ignore[assignment,misc]

log = logging.getLogger("draftwood.progress")

DEFAULT_GB, KEPT_FREE_BYTES = 20, 2 * GB
FORMAT_VERSION = 1  # part of every name, so releases that differ leave each other's entries alone
OURS = re.compile(r"[a-z]+-[0-9a-f]{32}\.draftwood(\.\w+\.partial)?")
CHECKSUM_BYTES = 16
PIECE_BYTES, THREADS = 4 << 20, 4  # one thread alone cannot use up the memory's bandwidth
LISTINGS = 32  # how often the folder is listed while it fills from empty

Buffer = Any  # contiguous: bytes, a memoryview or a numpy array
Sources = Callable[[], Iterable[Buffer]]


def cache_root() -> Path | None:
    """None for a user who has no home folder."""
    if root := os.environ.get("DRAFTWOOD_CACHE_ROOT"):
        return Path(os.path.expanduser(root))
    bases = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
    return next((Path(base, "draftwood") for base in bases if os.path.isabs(base)), None)


def limit_bytes() -> int:
    text = os.environ.get("DRAFTWOOD_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if 0 <= (size := float(text) * GB) < math.inf:
            return int(size)
    raise UserError(f"DRAFTWOOD_CACHE_GB must be a number of gigabytes, or 0 for no cache, not {text!r}")


class Entry(NamedTuple):
    used_ns: int
    name: str
    size: int


@cache
def say_once(message: str) -> None:
    log.info("%s", message)


def size_of(parts: Sequence[Buffer]) -> int:
    return sum(memoryview(part).nbytes for part in parts)


def entry_name(kind: str, *sources: Buffer) -> str:
    """`kind` is one lower-case word. `sources` hold everything that decides the entry's bytes."""
    sizes = [memoryview(source).nbytes for source in sources]
    return f"{kind}-{checksum(f'{FORMAT_VERSION} {sizes}', sources).hex()}.draftwood"


def checksum(label: str, parts: Sequence[Buffer], file: BinaryIO | None = None) -> bytes:
    """Of the label and the parts' bytes. With a file, each piece is first read from it, and summed while it is warm."""
    views = [memoryview(part).cast("B") for part in parts if size_of([part])]
    pieces = [view[at : at + PIECE_BYTES] for view in views for at in range(0, len(view), PIECE_BYTES)]

    def digest(piece: memoryview, offset: int) -> bytes:
        return new_digest(piece[: os.preadv(file.fileno(), [piece], offset)] if file else piece).digest()

    offsets = list(accumulate(map(len, pieces), initial=0))
    if offsets[-1] > 2 * PIECE_BYTES:
        jobs = [pool_of(os.getpid()).submit(digest, *place) for place in zip(pieces, offsets, strict=False)]
        wait(jobs)  # even if one fails, since the others write to the parts
        digests = [job.result() for job in jobs]
    else:
        digests = list(map(digest, pieces, offsets))
    return new_digest(label.encode() + b"".join(digests)).digest()


@cache
def pool_of(pid: int) -> ThreadPoolExecutor:
    """Starting threads for each layer would take a tenth of a load. A forked process needs its own."""
    return ThreadPoolExecutor(THREADS)


class DiskCache:
    """For one job, such as a model's load. The least recently used entries make room, but never the job's own."""

    def __init__(self) -> None:
        self.limit_bytes = limit_bytes()
        self.root = cache_root() if self.limit_bytes else None
        self._used: set[str] = set()
        self._entries: list[Entry] = []  # as last listed, the newest first
        self._room_bytes, self._unlisted_bytes, self._writable = 0, 0, True

    def get(self, kind: str, sources: Sources, make: Callable[[], Buffer]) -> Buffer:
        """What `make` once returned from the same `sources`, or else returns now."""
        if self.root is None:
            return make()
        if (data := self.read(name := entry_name(kind, *sources()))) is None:
            self._write_if_unchanged(name, kind, sources, data := make())
        return data

    def fill(self, kind: str, sources: Sources, parts: Sequence[Buffer], make: Callable[[], object]) -> None:
        """The same, for a `make` that writes to `parts`."""
        if self.root is None:
            make()
        elif not self.read_into(name := entry_name(kind, *sources()), parts):
            make()
            self._write_if_unchanged(name, kind, sources, *parts)

    def read(self, name: str) -> bytearray | None:
        """An entry that was written as one part, of any size."""
        with suppress(OSError):
            if self.root and (size := (self.root / name).stat().st_size) <= self.limit_bytes:
                data = bytearray(max(size - CHECKSUM_BYTES, 0))
                return data if self.read_into(name, [data]) else None
        return None

    def read_into(self, name: str, parts: Sequence[Buffer]) -> bool:
        """Whether the parts now hold the entry. If not, they hold what they did, or zeros."""
        if self.root is None:
            return False
        self._used.add(name)
        try:
            file = (self.root / name).open("rb", buffering=0)
        except OSError:
            return False
        with file, suppress(OSError):
            if os.fstat(file.fileno()).st_uid in (os.geteuid(), 0):  # in a shared folder, anyone could plant one
                file.seek(size_of(parts))
                if file.read(CHECKSUM_BYTES + 1) == checksum(name, parts, file):
                    with suppress(OSError):  # a read-only folder still serves
                        os.utime(file.fileno())
                    return True
        for part in parts:
            memoryview(part).cast("B")[:] = bytes(size_of([part]))
        return False

    def write(self, name: str, parts: Sequence[Buffer]) -> None:
        """Keep the parts as one entry. The first failure is logged, and ends this job's writing."""
        if self.root is None or not self._writable:
            return
        self._used.add(name)
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            self._make_room(self.root, size_of(parts) + CHECKSUM_BYTES)
            handle, unfinished = tempfile.mkstemp(".partial", f"{name}.", self.root)  # only its owner can read it
            try:
                with open(handle, "wb") as file:
                    with suppress(OSError):  # not every file system has locks
                        fcntl.flock(file, fcntl.LOCK_EX)
                    file.writelines([*parts, checksum(name, parts)])
                    file.flush()
                    with suppress(FileNotFoundError):  # another process took it for abandoned, before it was locked
                        os.replace(unfinished, self.root / name)
            finally:
                Path(unfinished).unlink(missing_ok=True)
        except OSError as error:
            self._writable = False
            say_once(f"nothing more is cached in {self.root}: {error.strerror or error}")

    def _write_if_unchanged(self, name: str, kind: str, sources: Sources, *parts: Buffer) -> None:
        """A source may have been saved over meanwhile, and then the parts are not what their name says."""
        if self._writable and name == entry_name(kind, *sources()):
            self.write(name, parts)

    def _make_room(self, root: Path, size: int) -> None:
        if self._unlisted_bytes <= 0:  # other processes write too
            self._list(root)
        evicted, room = [], self._room_bytes
        while size > room and self._entries:
            if (oldest := self._entries.pop()).name not in self._used:
                evicted.append(oldest)
                room += oldest.size
        if size > room:
            raise OSError(self._bound)
        for entry in evicted:
            (root / entry.name).unlink(missing_ok=True)
        self._room_bytes, self._unlisted_bytes = room - size, self._unlisted_bytes - size

    def _list(self, root: Path) -> None:
        self._entries, self._unlisted_bytes = [], self.limit_bytes // LISTINGS
        for file in os.scandir(root):
            with suppress(OSError):  # it has gone meanwhile, or is still being written
                status = file.stat(follow_symlinks=False)
                if not (OURS.fullmatch(file.name) and S_ISREG(status.st_mode) and status.st_uid == os.geteuid()):
                    continue
                if file.name.endswith(".partial"):
                    with open(file, "rb") as unfinished:
                        fcntl.flock(unfinished, fcntl.LOCK_SH | fcntl.LOCK_NB)  # so its writer was killed
                        os.unlink(file)
                else:
                    self._entries.append(Entry(status.st_mtime_ns, file.name, status.st_size))
        self._entries.sort(reverse=True)
        self._room_bytes, self._bound = min(
            (self.limit_bytes - sum(entry.size for entry in self._entries), "DRAFTWOOD_CACHE_GB is reached"),
            (shutil.disk_usage(root).free - KEPT_FREE_BYTES, "the disk is nearly full"),
        )
