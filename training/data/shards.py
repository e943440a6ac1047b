"""Recorded answers on disk, for `distill` and `--learn` alike. Only a few integers an answer stay in memory.

A shard is a safetensors file that has each tensor of each `Example` under the name `JOB.FIELD`. Where the first
rows of an example's features are an earlier example's too, they are left out, and `JOB.shared` is [that job, how many].
"""

import hashlib
import heapq
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftwood.drafts.files.card import fingerprint, target_fingerprint
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.utils.files import check_version, read_json
from draftwood.spec.utils.folders import replacing

FORMAT_VERSION = 3  # 2 had no prompt labels and shared no rows; 1 also listed a shard's jobs in its metadata
SHARD_BYTES = 2**27
LEAST_SHARED_ROWS = 32
MOST_OPENINGS = 16  # that an example is compared with
SAMPLED_TENSORS = 64
SOURCE_FILE = "data.json"
SHARD_FILES = "[0-9]" * 9 + ".safetensors"  # each is named by its first job


class Example(NamedTuple):
    tokens: Tensor  # [prompt + answer], int32
    features: Tensor  # [prompt + answer - 2, aux layers * hidden], bfloat16; the last two tokens need none
    label_ids: Tensor  # [answer, label tokens], int32: the target's best at each answer token, best first
    label_logprobs: Tensor  # the same shape, float16
    prompt_label_ids: Tensor = torch.empty(0, 0)  # the same for the prompt's last tokens, where they were scored
    prompt_label_logprobs: Tensor = torch.empty(0, 0)

    def labels(self, prompt_tokens: int = 0) -> list[Tensor]:
        """The ids and logprobs for the last rows of `features`: the answer's, and up to that many of the prompt's."""
        if not (count := min(prompt_tokens, len(self.prompt_label_ids), len(self.features) + 1 - len(self.label_ids))):
            return [self.label_ids[1:], self.label_logprobs[1:]]
        pairs = (self.prompt_label_ids, self.label_ids), (self.prompt_label_logprobs, self.label_logprobs)
        return [torch.cat([prompt[-count:], answer])[1:] for prompt, answer in pairs]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)


class Entry(NamedTuple):
    shard: Path
    job: int  # its number in a run's list of prompts, or for traffic the time of its recording
    answer_tokens: int
    rows: int  # with the prompt's
    prompt_labels: int = 0


def shared_rows(a: Example, b: Example) -> int:
    """How many of their first rows have the same tokens and states."""
    count = min(len(a.features), len(b.features))
    count = int((a.tokens[:count] == b.tokens[:count]).cumprod(0).sum())
    return count if torch.equal(a.features[:count], b.features[:count]) else 0


def write_shard(path: Path, examples: dict[int, Example], metadata: dict[str, str] | None = None) -> None:
    tensors: dict[str, Tensor] = {}
    whole: list[int] = []  # the jobs whose features are stored from their first row
    for job, example in examples.items():
        tensors |= {f"{job}.{name}": t for name, t in example._asdict().items() if t.shape != (0, 0)}
        rows, owner = max(((shared_rows(example, examples[other]), other) for other in whole), default=(0, 0))
        if rows >= LEAST_SHARED_ROWS:
            tensors |= {f"{job}.shared": torch.tensor([owner, rows]), f"{job}.features": example.features[rows:]}
        else:
            whole = [*whole[-MOST_OPENINGS:], job]
    with replacing(path) as partial:
        save_file(tensors, partial, metadata)


def read_header(path: Path) -> tuple[list[Entry], dict[str, str]]:
    """A shard's entries and its metadata."""
    with safe_open(path, "pt") as file:
        lengths = {name: file.get_slice(name).get_shape()[0] for name in file.keys()}  # noqa: SIM118
        jobs = [name.removesuffix(".tokens") for name in lengths if name.endswith(".tokens")]
        entries = []
        for job in jobs:
            rows, prompt_labels = lengths[f"{job}.tokens"] - 2, lengths.get(f"{job}.prompt_label_ids", 0)
            entries.append(Entry(path, int(job), lengths[f"{job}.label_ids"], rows, prompt_labels))
        return entries, file.metadata() or {}


def read_example(entry: Entry) -> Example:
    with safe_open(entry.shard, "pt") as file:
        names, job = set(file.keys()), entry.job
        fields = Example._fields[: None if f"{job}.prompt_label_ids" in names else 4]
        example = Example(*(file.get_tensor(f"{job}.{name}") for name in fields))
        if f"{job}.shared" not in names:
            return example
        owner, rows = file.get_tensor(f"{job}.shared").tolist()
        return example._replace(features=torch.cat([file.get_slice(f"{owner}.features")[:rows], example.features]))


def answer_tokens(entries: Iterable[Entry]) -> int:
    return sum(entry.answer_tokens for entry in entries)


def token_counts(entries: list[Entry], vocab_size: int) -> Tensor:
    counts = torch.zeros(vocab_size)
    for entry in entries:
        counts.index_add_(0, read_example(entry).tokens[-entry.answer_tokens :], torch.ones(entry.answer_tokens))
    return counts


def identify(target: Checkpoint) -> dict[str, Any]:
    """Which model the states come from. An adapter changes them, merged or not, but seldom the token embeddings."""
    base, digest = target.base, None
    if target.adapted and (path := max(target.folder.glob("adapter_model.*"), default=None)):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    names = heapq.nsmallest(SAMPLED_TENSORS, base.files.keys() - set(base.architecture.tables), key=_scrambled)
    sample = [tensor.flatten()[:4096].float() for tensor in map(base.stored, names) if tensor is not None]
    layers = fingerprint(torch.cat(sample)[None]) if sample else None
    return {"weights": target_fingerprint(target), "layer_weights": layers, "adapter_weights": digest}


def _scrambled(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()


class Shards:
    """The folder of a distillation's data."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pending: dict[int, Example] = {}
        self.restart_clock()

    def claim(self, source: dict[str, Any]) -> None:
        """Record what the data is captured from, or check that it is what was captured here before."""
        if not (path := self.folder / SOURCE_FILE).exists():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's prompts
            with replacing(path) as partial:
                partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **source}))
        check_version(earlier := read_json(path), FORMAT_VERSION, path)
        for name, value in source.items():
            if earlier.get(name, value) != value:  # version 1 has fewer of them
                raise UserError(f"the data in {self.folder} was captured with other {name}; use another folder")

    def add(self, job: int, example: Example) -> bool:
        """Returns whether this filled a shard."""
        self._pending[job] = example
        if full := sum(example.features.nbytes for example in self._pending.values()) >= SHARD_BYTES:
            self.flush()
        return full

    def flush(self) -> None:
        if self._pending:
            cpu_s = str(time.process_time() - self._cpu_s)
            write_shard(self.folder / f"{min(self._pending):09}.safetensors", self._pending, {"cpu_s": cpu_s})
            self._pending = {}
            self.restart_clock()

    def restart_clock(self) -> None:
        """Count the processor time of the next shard from now."""
        self._cpu_s = time.process_time()

    def index(self) -> list[Entry]:
        return sorted((entry for entries, _ in self._headers() for entry in entries), key=lambda entry: entry.job)

    def captured(self) -> dict[int, int]:
        """The answer tokens of every job that was ever captured here, retired or not."""
        lists = (json.loads(about.get("retired", "{}")) for _, about in self._headers())
        retired = {int(job): count for jobs in lists for job, count in jobs.items()}
        return retired | {entry.job: entry.answer_tokens for entry in self.index()}

    def retire(self, keep: list[Entry]) -> None:
        """Free the disk that all other answers take. Their numbers stay, so that they are not captured again."""
        for entries, about in self._headers():
            if leaving := {entry.job: entry.answer_tokens for entry in entries if entry not in keep}:
                retired = json.dumps(json.loads(about.get("retired", "{}")) | leaving)
                staying = {entry.job: read_example(entry) for entry in entries if entry in keep}
                write_shard(entries[0].shard, staying, about | {"retired": retired})

    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob(SHARD_FILES))

    def cpu_s(self) -> float:
        """The processor time that capturing all of this took."""
        return sum(float(about["cpu_s"]) for _, about in self._headers())

    def _headers(self) -> list[tuple[list[Entry], dict[str, str]]]:
        headers = []
        for path in sorted(self.folder.glob(SHARD_FILES)):
            try:
                headers.append(read_header(path))
            except SafetensorError:
                raise UserError(f"{path} is damaged; delete it, and its answers will be captured again") from None
        return headers
