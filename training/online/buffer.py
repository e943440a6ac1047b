"""Recorded requests on disk, within a bound. The oldest make room for the newest."""

import hashlib
import shutil
import time
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import Timeout
from safetensors import SafetensorError
from safetensors.torch import save

from draftwood.spec.errors import UserError
from draftwood.training.atomic import replacing
from draftwood.training.data.shards import Entry, Example, read_example
from draftwood.training.online.folder import LearnFolder, Split, examples_in

HELD_OUT_EVERY = 6
SPARE_DISK_BYTES = 512 << 20  # left for the next version, and for the rest of the machine


def digest_of(tokens: torch.Tensor) -> int:
    return int.from_bytes(hashlib.blake2b(tokens.numpy().tobytes(), digest_size=8).digest())


def is_held_out(prompt: list[int]) -> bool:
    """By the prompt alone, so that a request's choices and its repeats all fall on one side."""
    return digest_of(torch.tensor(prompt)) % HELD_OUT_EVERY == 0


def write_example(folder: LearnFolder, side: Path, number: int, data: bytes) -> Path:
    folder.create()  # it may have been erased
    side.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(side).free < SPARE_DISK_BYTES + len(data):
        raise UserError(f"the disk of {folder.path} has under {SPARE_DISK_BYTES >> 20} MB free")
    with replacing(path := side / f"{number:06}.safetensors") as partial:
        partial.write_bytes(data)
    return path


def as_shard(number: int, example: Example) -> bytes:
    return save({f"{number}.{name}": tensor for name, tensor in example._asdict().items()})


class Buffer:
    def __init__(self, folder: LearnFolder, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        paths = sorted((path for side in folder.traffic for path in examples_in(side)), key=lambda p: int(p.stem))
        self._sizes = OrderedDict((path, path.stat().st_size) for path in paths)  # oldest first
        self._total_bytes = sum(self._sizes.values())
        self._newest = int(paths[-1].stem) if paths else 0
        self._texts: dict[int, Path] = {}  # by digest, of those written since the start
        self._digests: dict[Path, int] = {}

    def add(self, example: Example, held_out: bool) -> None:
        """A repeat is dropped, and so is whatever finds the buffer full while a round is reading it."""
        digest = digest_of(example.tokens)
        if (twin := self._texts.get(digest)) and twin.exists():
            return
        self._newest = max(self._newest + 1, time.time_ns() // 1000)
        data = as_shard(self._newest, example)
        if len(data) > self._max_bytes:
            raise UserError(f"one request takes {len(data) / 2**20:.1f} MB, which is more than --learn-max-mb")
        if self._make_room(len(data)):
            side = self._folder.traffic.held_out if held_out else self._folder.traffic.train
            path = self._texts[digest] = write_example(self._folder, side, self._newest, data)
            self._sizes[path], self._digests[path] = len(data), digest
            self._total_bytes += len(data)

    def _make_room(self, size_bytes: int) -> bool:
        if self._total_bytes + size_bytes <= self._max_bytes:
            return True
        self._folder.create()
        try:
            with self._folder.round_lock().acquire(blocking=False):
                while self._total_bytes + size_bytes > self._max_bytes:
                    path, freed_bytes = self._sizes.popitem(last=False)
                    self._total_bytes -= freed_bytes
                    self._texts.pop(self._digests.pop(path, -1), None)
                    path.unlink(missing_ok=True)
        except Timeout:
            return False
        return True


def read_split(
    split: Split, width: int, vocab_size: int, report: Callable[[str], None]
) -> tuple[list[Entry], list[Entry]]:
    """The examples to train on and the held-out ones, oldest first. Damaged ones are deleted."""
    sides, damaged = (list[Entry](), list[Entry]()), []
    for folder, entries in zip(split, sides, strict=True):
        for path in examples_in(folder):
            try:
                example = read_example(Entry(path, int(path.stem), 0))
            except SafetensorError:
                example = None
            if example and is_sound(example, width, vocab_size):
                entries.append(Entry(path, int(path.stem), len(example.label_ids)))
            else:
                damaged.append(path)
                path.unlink()
    if damaged:
        report(f"deleted {len(damaged)} damaged recordings, such as {damaged[0]}")
    return sides


def is_sound(example: Example, width: int, vocab_size: int) -> bool:
    tokens, features, ids, logprobs = example
    return (
        features.shape == (tokens.numel() - 2, width)
        and ids.shape == logprobs.shape
        and 2 <= len(ids) < len(tokens)
        and all(0 <= known.min() <= known.max() < vocab_size for known in (tokens, ids))
        and bool(features.isfinite().all() and logprobs[:, 0].isfinite().all() and (logprobs <= 0.01).all())
    )
