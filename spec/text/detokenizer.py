"""Tokens to text, one at a time, so that the text never depends on how many tokens a step yields."""

import codecs
from collections.abc import Sequence

from draftwood.spec.text.formats import Thinking
from draftwood.spec.text.reasoning import ReasoningSplitter
from draftwood.spec.text.tokenizer import Tokenizer


class Detokenizer:
    """Gives out only text that is final: whole characters that cannot turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        *,
        include_stop: bool = False,
        hidden_tokens: frozenset[int] = frozenset(),
        opens_text: bool = False,  # see `Tokenizer.token_bytes`
        thinking: Thinking | None = None,  # stop strings then apply to the answer, unless they hold the closing marker
    ) -> None:
        self.tokenizer, self.hidden_tokens = tokenizer, hidden_tokens
        self.stop: str | None = None  # the one that matched
        self.offsets: list[int] = []  # for each token, the character of the text in which it begins
        self.opening_tokens = 0  # how many were read as a text's first: the hidden ones, and one more
        self._stops, self._include_stop, self._opens_text = [stop for stop in stops if stop], include_stop, opens_text
        self._reasoning = ReasoningSplitter(thinking) if thinking else None
        self._reasoning_stops = [stop for stop in stops if thinking and thinking.closer in stop]
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held, self._chars = "", 0

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.tokens if self._reasoning else 0

    def push(self, token: int, may_stop: bool = True) -> str:
        assert not self.stopped
        piece = self._decode(token)
        before, answer = self._reasoning.split(piece) if self._reasoning else ("", piece)
        if not self._stops:
            return piece
        text = self._release(before, self._reasoning_stops, may_stop) if before else ""
        return text + self._release(answer, self._stops, may_stop) if answer and not self.stopped else text

    def flush(self) -> str:
        """The answer is over, so what was held back began no stop string and no marker after all."""
        text = ""
        if self._stops and self._reasoning and not self.stopped:
            text, self._reasoning.held = self._release(self._reasoning.held, self._stops, True), ""
        held, self._held = self._held, ""
        return text if self.stopped else text + held + self._utf8.decode(b"", final=True)

    def _decode(self, token: int) -> str:
        self.opening_tokens += self._opens_text
        if token in self.hidden_tokens:
            self.offsets.append(self._chars)
            return ""
        raw, self._opens_text = self.tokenizer.token_bytes(token, self._opens_text), False
        piece = self._utf8.decode(raw[:1])  # the first byte may end a character, or show that one was broken
        unfinished, _ = self._utf8.getstate()
        self.offsets.append(self._chars + len(piece) - bool(piece and not unfinished))
        piece += self._utf8.decode(raw[1:])
        self._chars += len(piece)
        return piece

    def _release(self, piece: str, stops: list[str], may_stop: bool) -> str:
        # Only a match that ends in the new piece counts: an older one came before `min_tokens`.
        text = self._held + piece
        matches = [
            (start, start + len(stop))
            for stop in stops
            if may_stop and (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            start, end = min(matches)
            self.stop = text[start:end]
            return text[: end if self._include_stop else start]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]
