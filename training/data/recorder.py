"""Copies the target's hidden states and soft labels out of running requests."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftwood.spec.outputs import Logprobs, Output
from draftwood.spec.scheduling.page_pool import page_key
from draftwood.spec.scheduling.request import Request
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Observer
from draftwood.training.data.shards import Example
from draftwood.verify_kernels.batch import PAGE_TOKENS

MAX_PAGE_BYTES = 64 << 20


@dataclass
class Recording:
    """Row `r` holds the state at position `offset + r` of the sequence."""

    request: Request
    offset: int  # a multiple of the page size
    answer_start: int  # a position; inside the request's prompt if the answer is given and only scored
    features: Tensor  # [rows, aux layers * hidden]
    known: bytearray  # which rows have been written
    shared_tokens: float  # the longest prefix that it may share with other requests
    labels: list[Logprobs] = field(default_factory=list)
    prompt_labels: list[Logprobs] = field(default_factory=list)  # of the tokens just before the answer
    sequence: Sequence | None = None
    shared_rows: int = 0  # the rows before this one have been stored for other requests

    def example(self, label_tokens: int) -> Example | None:
        """It starts after the last missing state. None for an answer of one token, which is never guessed."""
        if self.sequence is None or len(self.labels) < 2:
            return None
        end = self.answer_start + len(self.labels)
        first = self.known.rfind(0, 0, end - self.offset - 2) + 1
        tokens = torch.tensor(self.sequence.tokens[self.offset + first : end], dtype=torch.int32)
        features = self.features[first:][: len(tokens) - 2].clone()
        return Example(tokens, features, *_top(self.labels, label_tokens), *_top(self.prompt_labels, label_tokens))


class Recorder(Observer):
    name = "recorder"

    def __init__(self, aux_layers: tuple[int, ...], width: int) -> None:
        self.aux_layers, self.width = aux_layers, width
        self.recordings: dict[str, Recording] = {}
        # A cached prefix is not computed again, so we keep its states from the request that did compute it.
        self._pages: OrderedDict[bytes, Tensor] = OrderedDict()  # by page key, least recently used first

    def start(
        self, request: Request, answer_start: int, offset: int, rows: int, shared_tokens: float = math.inf
    ) -> None:
        features = torch.empty(rows, self.width, dtype=torch.bfloat16)
        self.recordings[request.id] = Recording(request, offset, answer_start, features, bytearray(rows), shared_tokens)

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        spans, rows = [], []
        for sequence, start, own_rows in commits:
            if recording := self.recordings.get(sequence.request.id):
                recording.sequence, first = sequence, start - recording.offset
                if kept := own_rows[max(0, -first) : max(0, len(recording.known) - first)]:
                    spans.append((recording, sequence, max(0, first), len(kept)))
                    rows += kept
        if not rows:
            return
        features = torch.cat([states[layer] for layer in self.aux_layers], 1)[rows].cpu()
        for (recording, sequence, first, count), part in zip(
            spans, features.split([s[-1] for s in spans]), strict=True
        ):
            recording.features[first : first + count] = part
            recording.known[first : first + count] = b"\1" * count
            self._store_pages(recording, sequence, int(min(first + count, recording.shared_tokens)))

    def add_labels(self, output: Output) -> None:
        recording = self.recordings[output.request_id]
        recording.labels += output.logprobs
        if output.prompt_logprobs:
            count = recording.answer_start - recording.request.prompt_logprobs_start - 1
            recording.prompt_labels = output.prompt_logprobs[:count]
            recording.labels += output.prompt_logprobs[count:]
        del recording.labels[recording.offset + len(recording.known) - recording.answer_start :]

    def finish(self, name: str) -> Recording:
        """Stop recording a request, and fill in the states of its cached prefix, as far back as we have them."""
        recording = self.recordings.pop(name)
        prompt_rows = recording.answer_start - recording.offset
        while recording.sequence and (missing := recording.known.rfind(0, 0, prompt_rows)) >= 0:
            row = missing // PAGE_TOKENS * PAGE_TOKENS
            if not recording.labels or (key := _key(recording, recording.sequence, row)) not in self._pages:
                break
            self._pages.move_to_end(key)
            recording.features[row : row + PAGE_TOKENS] = self._pages[key]
            recording.known[row : row + PAGE_TOKENS] = b"\1" * PAGE_TOKENS
        return recording

    def _store_pages(self, recording: Recording, sequence: Sequence, end: int) -> None:
        for row in range(recording.shared_rows, end - PAGE_TOKENS + 1, PAGE_TOKENS):
            recording.shared_rows = row + PAGE_TOKENS
            if all(recording.known[row : recording.shared_rows]):
                page = self._pages[_key(recording, sequence, row)] = recording.features[row:][:PAGE_TOKENS].clone()
                if len(self._pages) * page.nbytes > MAX_PAGE_BYTES:
                    self._pages.popitem(last=False)


def _top(labels: list[Logprobs], count: int) -> tuple[Tensor, ...]:
    """Their ids and their logprobs, or nothing if there are none."""
    top = torch.tensor([label.top[:count] for label in labels], dtype=torch.float64)  # [tokens, count, 2]
    return (top[..., 0].int(), top[..., 1].half()) if labels else ()


def _key(recording: Recording, sequence: Sequence, row: int) -> bytes:
    return page_key(sequence, (recording.offset + row) // PAGE_TOKENS)
