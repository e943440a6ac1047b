"""Recorded requests on disk, one to a shard, within a bound. The oldest make room for the newest."""

import hashlib
import shutil
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from filelock import Timeout
from safetensors import SafetensorError

from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.training.data.shards import Entry, Example, read_example, read_header, write_shard
from draftwood.training.learning.folder import LearnFolder, recordings_in

HELD_OUT_EVERY = 6
SPARE_DISK_BYTES = 512 << 20  # left for the next version, and for the rest of the machine
HEADER_BYTES = 1024  # at most, of a shard with one example


def digest_of(tokens: torch.Tensor) -> int:
    return int.from_bytes(hashlib.blake2b(tokens.numpy().tobytes(), digest_size=8).digest())


def write_recording(folder: LearnFolder, side: Path, number: int, example: Example) -> Path:
    folder.create()  # it may have been erased
    side.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(side).free < SPARE_DISK_BYTES + example.nbytes:
        raise UserError(f"the disk of {folder.path} has under {SPARE_DISK_BYTES >> 20} MB free")
    write_shard(path := side / f"{number:06}.safetensors", {number: example})
    return path


class Buffer:
    def __init__(self, folder: LearnFolder, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        paths = sorted((path for side in folder.traffic for path in recordings_in(side)), key=lambda path: path.name)
        # Oldest first. A new recording goes by the digest of its text, so that a repeat finds it.
        self._kept = OrderedDict[int | Path, tuple[Path, int]]((path, (path, path.stat().st_size)) for path in paths)
        self._total_bytes = sum(size_bytes for _, size_bytes in self._kept.values())
        self._newest = int(paths[-1].stem) if paths else 0

    def add(self, prompt: list[int], example: Example) -> None:
        """A repeat is dropped, and so is whatever finds the buffer full while a round is reading it."""
        digest, size_bytes = digest_of(example.tokens), example.nbytes + HEADER_BYTES
        if digest in self._kept:
            if self._kept[digest][0].exists():
                return
            self._total_bytes -= self._kept.pop(digest)[1]  # it has been erased
        if size_bytes > self._max_bytes:
            raise UserError(f"one request takes {size_bytes / 2**20:.1f} MB, which is more than --learn-max-mb")
        if self._make_room(size_bytes):
            self._newest, sides = max(self._newest + 1, time.time_ns() // 1000), self._folder.traffic
            # The prompt alone picks the side, so that a request's choices and its repeats all fall on one.
            side = sides.train if digest_of(torch.tensor(prompt)) % HELD_OUT_EVERY else sides.held_out
            self._kept[digest] = write_recording(self._folder, side, self._newest, example), size_bytes
            self._total_bytes += size_bytes

    def _make_room(self, size_bytes: int) -> bool:
        if self._total_bytes + size_bytes <= self._max_bytes:
            return True
        self._folder.create()
        try:
            with self._folder.round_lock().acquire(blocking=False):
                while self._total_bytes + size_bytes > self._max_bytes:
                    _, (path, freed_bytes) = self._kept.popitem(last=False)
                    self._total_bytes -= freed_bytes
                    path.unlink(missing_ok=True)
        except Timeout:
            return False
        return True


def read_recordings(
    side: Path, target: Checkpoint, aux_layers: Sequence[int], on_damaged: Callable[[Path], object]
) -> Iterator[tuple[Entry, list[int]]]:
    """The recordings that are not damaged, oldest first, each with its tokens."""
    width, vocab_size = len(aux_layers) * target.architecture.hidden_size, target.architecture.vocab_size
    for path in recordings_in(side):
        try:
            [entry], _ = read_header(path)
            tokens, features, ids, logprobs, *_ = read_example(entry)
        except (SafetensorError, FileNotFoundError, LookupError, ValueError):
            on_damaged(path)
            continue
        fits = (
            features.shape == (tokens.numel() - 2, width)
            and ids.shape == logprobs.shape
            and 2 <= len(ids) < len(tokens)
        )
        known = fits and all(0 <= each.min() <= each.max() < vocab_size for each in (tokens, ids))
        if known and features.isfinite().all() and logprobs[:, 0].isfinite().all() and (logprobs <= 0.01).all():
            yield entry, tokens.tolist()
        else:
            on_damaged(path)
