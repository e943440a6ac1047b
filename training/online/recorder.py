"""Copies the target's states and soft labels out of live requests, within a bound on memory. It never waits."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from draftwood.spec.outputs import Logprobs, Output
from draftwood.spec.scheduling.page_pool import page_key
from draftwood.spec.scheduling.request import Request
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Observer
from draftwood.training.data.capture import Recording
from draftwood.verify_kernels.batch import PAGE_TOKENS

PROMPT_TOKENS, ANSWER_TOKENS = 512, 256  # kept of a request: the prompt's last, and the completion's first
MAX_HELD_BYTES = 192 << 20  # by requests that are running, or waiting for the disk
MAX_PAGE_BYTES = 64 << 20


@dataclass
class Live:
    request: Request  # as the client sent it
    offset: int  # the position of the first row, at the start of a page
    features: Tensor  # [rows, aux layers * hidden]
    known: bytearray  # which rows have been written
    labels: list[Logprobs] = field(default_factory=list)
    sequence: Sequence | None = None
    shared_rows: int = 0  # those that have been offered to other requests


class Recorder(Observer):
    name = "recorder"

    def __init__(
        self, aux_layers: tuple[int, ...], width: int, label_tokens: int, on_error: Callable[[Exception], None]
    ) -> None:
        self.aux_layers, self._width, self._label_tokens, self._on_error = aux_layers, width, label_tokens, on_error
        self._live: dict[str, Live] = {}
        # A cached prefix is not computed, so its states come from the request that did compute it.
        self._pages: OrderedDict[bytes, Tensor] = OrderedDict()  # by page key, least recently used first
        self._held_bytes = 0
        self._broken = False

    def admit(self, request: Request, unwritten_bytes: int) -> Request:
        """The request to run. A salt asks that no other request's timing depend on this one's text."""
        if self._broken or request.cache_salt is not None or request.resumed or request.max_tokens < 2:
            return request
        offset = max(0, len(request.prompt) - PROMPT_TOKENS + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
        rows = len(request.prompt) - offset + min(request.max_tokens, ANSWER_TOKENS)
        if self._held_bytes + unwritten_bytes + 2 * rows * self._width > MAX_HELD_BYTES:
            return request
        features = torch.empty(rows, self._width, dtype=torch.bfloat16)
        self._live[request.id] = Live(request, offset, features, bytearray(rows))
        self._held_bytes += features.nbytes
        return replace(request, logprobs=max(request.logprobs or 0, self._label_tokens))

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        try:
            self._copy(commits, states)
        except Exception as error:  # the engine would die of it
            self._broken = True
            self._on_error(error)

    def take_labels(self, outputs: list[Output]) -> None:
        """Leaves each output with the logprobs that its client asked for."""
        for output in outputs:
            if live := self._live.get(output.request_id):
                live.labels += output.logprobs[: ANSWER_TOKENS - len(live.labels)]
                wanted = live.request.logprobs
                output.logprobs = [] if wanted is None else [cut(each, wanted) for each in output.logprobs]

    def take_finished(self, running: Container[str]) -> Iterator[tuple[Request, Recording]]:
        """An aborted request counts too, since that is how a stop string ends one."""
        for name in [name for name in self._live if name not in running]:
            live = self._live.pop(name)
            self._held_bytes -= live.features.nbytes
            if not self._broken and (recording := self._recording(live)):
                yield live.request, recording

    def _copy(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        spans, rows = [], []
        for sequence, start, own_rows in commits:
            if not self._broken and (live := self._live.get(sequence.request.id)):
                live.sequence, first = sequence, start - live.offset
                if kept := own_rows[max(0, -first) : max(0, len(live.known) - first)]:
                    spans.append((live, sequence, max(0, first), len(kept)))
                    rows += kept
        if not rows:
            return
        features = torch.cat([states[layer] for layer in self.aux_layers], 1)[rows].cpu()
        for (live, sequence, first, count), part in zip(spans, features.split([s[-1] for s in spans]), strict=True):
            live.features[first : first + count] = part
            live.known[first : first + count] = b"\1" * count
            self._share_pages(live, sequence, first + count)

    def _share_pages(self, live: Live, sequence: Sequence, end: int) -> None:
        for row in range(live.shared_rows, end - PAGE_TOKENS + 1, PAGE_TOKENS):
            live.shared_rows = row + PAGE_TOKENS
            if all(live.known[row : live.shared_rows]):
                page = live.features[row : live.shared_rows].clone()
                self._pages[page_key(sequence, (live.offset + row) // PAGE_TOKENS)] = page
                if len(self._pages) * page.nbytes > MAX_PAGE_BYTES:
                    self._pages.popitem(last=False)

    def _recording(self, live: Live) -> Recording | None:
        """It starts after the last state that cannot be had."""
        if live.sequence is None or len(live.labels) < 2:
            return None
        prompt_rows = len(live.request.prompt) - live.offset
        end = prompt_rows + len(live.labels)
        while first := live.known.rfind(0, 0, end - 2) + 1:
            row = (first - 1) // PAGE_TOKENS * PAGE_TOKENS
            if (key := page_key(live.sequence, (live.offset + row) // PAGE_TOKENS)) not in self._pages:
                break
            self._pages.move_to_end(key)
            live.features[row : row + PAGE_TOKENS] = self._pages[key]
            live.known[row : row + PAGE_TOKENS] = b"\1" * PAGE_TOKENS
        tokens = live.sequence.tokens[live.offset + first : live.offset + end]
        labels = [cut(label, self._label_tokens) for label in live.labels]
        return Recording(0, tokens, prompt_rows - first, live.features[first:], labels)


def cut(logprobs: Logprobs, alternatives: int) -> Logprobs:
    return Logprobs(logprobs.logprob, logprobs.top[:alternatives])
