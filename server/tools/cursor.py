"""Reading text that is still arriving, as if it were all there.

Every read is a generator that yields when it has to wait for more. A parser built from them is plain top-down code,
and its result cannot depend on where the text was cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Read = Generator[None, None, T]


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def peek(self) -> Read[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def sees(self, marker: str) -> Read[bool]:
        """Whether `marker` comes next. Waits only while it still could."""
        while True:
            ahead = self.text[self.at : self.at + len(marker)]
            if ahead == marker or self.ended or not marker.startswith(ahead):
                return bool(marker) and ahead == marker
            yield

    def take(self, marker: str) -> Read[bool]:
        """Step over white space and `marker`, or stay put if something else comes."""
        start = self.at
        yield from self.take_while(str.isspace)
        found = yield from self.sees(marker)
        self.at = self.at + len(marker) if found else start
        return found

    def take_while(self, wanted: Callable[[str], bool]) -> Read[str]:
        start = self.at
        while (char := (yield from self.peek())) and wanted(char):
            self.at += 1
        return self.text[start : self.at]

    def pass_until(self, markers: list[str], sink: Callable[[str], None]) -> Read[bool]:
        """Hand `sink` the text up to one of `markers` or the end, and say whether it was a marker."""
        while (yield from self.peek()):
            for marker in markers:
                if (yield from self.sees(marker)):
                    return True
            stops = [self.text.find(marker[0], self.at + 1) for marker in markers]
            start, self.at = self.at, min((stop for stop in stops if stop >= 0), default=len(self.text))
            sink(self.text[start : self.at])
        return False

    def pass_json(self, sink: Callable[[str], None]) -> Read[None]:
        """Hand `sink` one JSON value, as written. Only its extent is found: a model's slips are the caller's to see."""
        yield from self.take_while(str.isspace)
        depth, quoted, escaped, done = 0, False, False, False
        while not done and (yield from self.peek()):
            start = self.at
            while not done and self.at < len(self.text):
                char = self.text[self.at]
                if quoted:
                    quoted, escaped = escaped or char != '"', not escaped and char == "\\"
                elif char == "<" or (depth == 0 and char in ",}]"):  # "<" is no JSON: a closing marker came early
                    done = True
                    break
                else:
                    quoted = char == '"'
                    depth += (char in "{[") - (char in "}]")
                self.at += 1
                done = depth == 0 and not quoted and char in '"}]'
            if self.at > start:
                sink(self.text[start : self.at])

    def take_json(self) -> Read[str]:
        pieces: list[str] = []
        yield from self.pass_json(pieces.append)
        return "".join(pieces)
