"""Where a reply's reasoning ends and its answer begins."""

from typing import Literal

from draftwood.spec.text.formats import Thinking


class ReasoningSplitter:
    """Takes a reply one token's text at a time. Markers, headers and white space after them are reasoning."""

    def __init__(self, thinking: Thinking) -> None:
        self.thinking = thinking
        self.tokens = 0  # up to and including the closing marker
        self.held = ""  # an opening that may still turn out to be the marker
        self._place: Literal["start", "inside", "after", "answer"] = "inside" if thinking.opened else "start"
        self._seen, self._tail = 0, ""

    def split(self, text: str) -> tuple[str, str]:
        """The parts of `text`, with what was held, that come before the answer and in it."""
        opener, closer, _, header_end = self.thinking
        self._seen += 1
        if self._place == "start":
            text, self.held = self.held + text, ""
            if text.lstrip().startswith(opener):
                self._place = "inside"
            elif opener.startswith(text.lstrip()):
                self.held = text
                return "", ""
            else:
                self._place = "after" if header_end else "answer"
        answer = text
        if self._place == "inside":
            self.tokens, recent = self._seen, self._tail + text
            _, closed, answer = recent.partition(closer)
            self._tail, self._place = ("", "after") if closed else (recent[-len(closer) :], "inside")
        if self._place == "after" and header_end:
            recent = self._tail + answer
            _, ended, answer = recent.partition(header_end)
            self._tail, self._place = recent[-len(header_end) :], "answer" if ended else "after"
        elif self._place == "after" and (answer := answer.lstrip()):
            self._place = "answer"
        return text[: len(text) - len(answer)], answer
