"""The pieces of one llguidance grammar, while it is being written."""

import json
from dataclasses import replace

from draftwood.server.tools.fields import Constraint
from draftwood.server.tools.schema import compile_grammar
from draftwood.spec.text.formats import TOKEN

TERMINALS = [r"TEXT: /(?s:.*)/", r"PROSE: /\s*[^{\s](?s:.*)/", r"GAP: /[ \n]{1,4}/", r"ID: /[A-Za-z0-9]{9}/"]
# With no bound, a model that would rather write prose pads its JSON with white space until the tokens run out.
WHITE_SPACE = r"[ \t\n]{1,32}"
NO_WHITE_SPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Rules:
    """Each method returns Lark text. `marker_ids` holds the markers that are tokens, which Lark names only by id."""

    def __init__(self, marker_ids: dict[str, int]) -> None:
        self._marker_ids = marker_ids
        self._lines: list[str] = []
        self._parts: list[Constraint] = []

    def compile(self, start: str, field: str) -> str:
        return compile_grammar("\n".join([f"start: {start}", *self._lines, *TERMINALS]), self._parts, field)

    def part(self, constraint: Constraint) -> str:
        if constraint.kind == "json":
            spacing = {"whitespace_pattern": constraint.white_space or WHITE_SPACE}
            options = {
                "lenient": not constraint.strict,
                **(NO_WHITE_SPACE if constraint.white_space == "" else spacing),
            }
            constraint = replace(constraint, value=constraint.value | {"x-guidance": options})
        self._parts.append(constraint)
        return f"@part{len(self._parts) - 1}"

    def marker(self, marker: str) -> str:
        """It may be several tokens, with text between them."""
        pieces = filter(None, TOKEN.split(marker))
        if not any(token in self._marker_ids for token in TOKEN.findall(marker)):
            return literal(marker)
        named = [f"<[{self._marker_ids[piece]}]>" if piece in self._marker_ids else literal(piece) for piece in pieces]
        return f"({' '.join(named)})"

    def text_until(self, marker: str) -> str:
        """Free text and then the marker, as its token or spelled out: the parser cannot tell the two apart."""
        spelled = self.rule(f"TEXT {literal(marker)}", "[lazy]")
        return f"({spelled} | TEXT? {self.marker(marker)})" if marker in self._marker_ids else spelled

    def string_until(self, marker: str, least: int, most: int | None, before: str = "") -> str:
        """Text of a length within those bounds that does not hold the marker, then `before`, then the marker."""
        text = f"(/(?s:.){{{least},{'' if most is None else most}}}/ & ~(TEXT {literal(marker)} TEXT))"
        if marker not in self._marker_ids:
            return self.rule(f"{text} {literal(before + marker)}", name="STRING")
        return f"{self.rule(text, name='STRING')}{'' if least else '?'} {self.marker(before + marker)}"

    def rule(self, body: str, options: str = "", name: str = "rule") -> str:
        name += str(len(self._lines))
        self._lines.append(f"{name}{options}: {body}")
        return name

    def declare(self) -> str:
        """A rule that can be referred to before `define` gives its body."""
        return self.rule("")

    def define(self, name: str, body: str) -> None:
        self._lines[int(name.removeprefix("rule"))] += body


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
