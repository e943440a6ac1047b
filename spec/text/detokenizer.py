"""Tokens to text, one at a time, so that the text never depends on how many tokens a step yields."""

import codecs
from collections.abc import Sequence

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
        opens_text: bool = False,  # SentencePiece marks a text's first word with a space that is not part of it
    ) -> None:
        self.tokenizer, self.hidden_tokens = tokenizer, hidden_tokens
        self.stopped = False
        self._stops, self._include_stop, self._opens_text = [stop for stop in stops if stop], include_stop, opens_text
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: int, may_stop: bool = True) -> str:
        assert not self.stopped
        if token in self.hidden_tokens:
            return ""
        piece = self._utf8.decode(self.tokenizer.token_bytes(token))
        if self._opens_text:
            self._opens_text = False
            if piece[:1] == " " and piece[1:] == self.tokenizer.decode([token], skip_special_tokens=False):
                piece = piece[1:]
        return self._release(self._held + piece, may_stop) if self._stops else piece

    def flush(self) -> str:
        """The answer is over, so what was held back was not a stop string after all."""
        held, self._held = self._held, ""
        return "" if self.stopped else held + self._utf8.decode(b"", final=True)

    def _release(self, text: str, may_stop: bool) -> str:
        # Only a match that ends in the new piece counts: an older one came before `min_tokens`.
        matches = [
            (start, start + len(stop))
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            self.stopped = True
            start, end = min(matches)
            return text[: end if self._include_stop else start]
        safe = next(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in self._stops))
        self._held = text[safe:]
        return text[:safe]
