"""llguidance grammars for whole replies: reasoning if the model reasons, then tool calls or an answer."""

import json
from dataclasses import replace

from draftwood.server.tools.fields import Constraint, Tool, ToolChoice
from draftwood.server.tools.schema import check_sizes, compile_grammar
from draftwood.spec.text.formats import CallFormat, Thinking

TERMINALS = [r"TEXT: /(?s:.*)/", r"PROSE: /\s*[^{\s](?s:.*)/", r"GAP: /[ \n]{1,4}/", r"ID: /[A-Za-z0-9]{9}/"]
# With no bound, a model that would rather write prose pads its JSON with white space until the tokens run out.
WHITE_SPACE = r"[ \t\n]{1,32}"
NO_WHITE_SPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def plain_grammar(constraint: Constraint | None) -> str | None:
    """The grammar of a plain completion, which has no reasoning and no tools."""
    return ReplyGrammar({}).build(constraint) if constraint else None


class ReplyGrammar:
    """Writes one grammar. `marker_ids` holds the markers that are tokens, which a grammar can name only by id."""

    def __init__(self, marker_ids: dict[str, int]) -> None:
        self._marker_ids = marker_ids
        self._rules: list[str] = []
        self._parts: list[Constraint] = []

    def build(
        self,
        constraint: Constraint | None,
        calls: tuple[CallFormat, ToolChoice] | None = None,
        thinking: Thinking | None = None,
    ) -> str:
        tools = calls[1].tools if calls else []
        check_sizes([*(tool.parameters for tool in tools), *([constraint] if constraint else [])])
        reply = self._part(constraint) if constraint else ""
        if calls:
            reply = self._calls_or_answer(*calls, answer=reply)
        if thinking:
            reasoning = f"{self._text_until(thinking.closer)} GAP?"
            if not thinking.opened:
                reasoning = f"({self._marker(thinking.opener)} {reasoning})?"
            reply = f"{reasoning} ({reply})"
        frame = "\n".join([f"start: {reply}", *self._rules, *TERMINALS])
        return compile_grammar(frame, self._parts, constraint.field if constraint else "tools")

    def _calls_or_answer(self, form: CallFormat, choice: ToolChoice, answer: str) -> str:
        opener = self._marker(form.opener)
        call = self._rule(" | ".join(self._call(form, tool) for tool in choice.tools))
        if form.listed:
            calls = f'GAP? "[" {call} "]"' if choice.single else f'GAP? "[" {call} (/, ?/ {call})* "]"'
        else:
            calls = f"GAP? {call} GAP? {self._marker(form.closer)}" if form.closer else call
            if not choice.single and not form.bare:  # Llama 3's templates take one call a turn
                calls = f"{calls} (GAP? {opener} {calls})*"
        opened = f"{opener}{'?' if form.bare else ''} {calls}"
        if choice.required:
            return opened
        if answer or form.bare:
            return f"{opened} | {answer or 'PROSE'}"
        return f"{self._text_until(form.opener)} {calls} | TEXT"

    def _call(self, form: CallFormat, tool: Tool) -> str:
        # The id keeps the parameters' own references ("#/$defs/...") working inside the call's object.
        arguments = {"$id": "urn:draftwood:arguments", "type": "object"} | tool.parameters.value
        arguments.pop("$schema", None)  # or an old draft would not know "$id"
        if form.arguments_marker:
            head = f"{json.dumps(tool.name)} ({self._marker(form.id_marker)} ID)? {self._marker(form.arguments_marker)}"
            return f"{head} {self._part(replace(tool.parameters, value=arguments))}"
        members = {"name": {"const": tool.name}, form.arguments_key: arguments}
        whole = {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
        return self._part(replace(tool.parameters, value=whole))

    def _part(self, constraint: Constraint) -> str:
        if constraint.kind == "json":
            spacing = {"whitespace_pattern": constraint.white_space or WHITE_SPACE}
            options = {
                "lenient": not constraint.strict,
                **(NO_WHITE_SPACE if constraint.white_space == "" else spacing),
            }
            constraint = replace(constraint, value=constraint.value | {"x-guidance": options})
        self._parts.append(constraint)
        return f"@part{len(self._parts) - 1}"

    def _text_until(self, marker: str) -> str:
        """Free text and then the marker, as its token or spelled out: the parser cannot tell the two apart."""
        spelled = self._rule(f"TEXT {json.dumps(marker)}", "[lazy]")
        return f"({spelled} | TEXT? {self._marker(marker)})" if marker in self._marker_ids else spelled

    def _marker(self, marker: str) -> str:
        return f"<[{self._marker_ids[marker]}]>" if marker in self._marker_ids else json.dumps(marker)

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
