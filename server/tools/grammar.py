"""llguidance grammars for whole replies: reasoning if the model reasons, then tool calls or an answer."""

import json
from typing import Any

from draftwood.server.tools.fields import Schema, Tool, ToolChoice, read_response_format
from draftwood.server.tools.formats import CallFormat, Thinking
from draftwood.server.tools.schema import check_grammar, check_sizes, json_rule

TERMINALS = [r"TEXT: /(?s:.*)/", r"PROSE: /\s*[^{\s](?s:.*)/", r"GAP: /[ \n]{1,4}/", r"ID: /[A-Za-z0-9]{9}/"]


def response_grammar(response_format: Any) -> str | None:
    """The grammar of a plain completion, which has no reasoning and no tools."""
    schema = read_response_format(response_format)
    return None if schema is None else ReplyGrammar({}).build(schema)


class ReplyGrammar:
    """Writes one grammar. `marker_ids` holds the markers that are tokens, which a grammar can name only by id."""

    def __init__(self, marker_ids: dict[str, int]) -> None:
        self._marker_ids = marker_ids
        self._rules: list[str] = []

    def build(
        self,
        schema: Schema | None,
        calls: tuple[CallFormat, ToolChoice] | None = None,
        thinking: Thinking | None = None,
    ) -> str:
        schemas = {tool.field: tool.parameters for tool in calls[1].tools} if calls else {}
        check_sizes(schemas if schema is None else schemas | {"response_format": schema})
        reply = "" if schema is None else self._json(schema, "response_format", strict=True)
        if calls:
            reply = self._calls_or_answer(*calls, answer=reply)
        if thinking:
            reasoning = f"{self._text_until(thinking.closer)} GAP?"
            if not thinking.opened:
                reasoning = f"({self._marker(thinking.opener)} {reasoning})?"
            reply = f"{reasoning} ({reply})"
        grammar = "\n".join([f"start: {reply}", *self._rules, *TERMINALS])
        check_grammar(grammar, "tools" if calls else "response_format")
        return grammar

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
        arguments = {"$id": "urn:draftwood:arguments", "type": "object"} | tool.parameters
        arguments.pop("$schema", None)  # or an old draft would not know "$id"
        if form.arguments_marker:
            head = f"{json.dumps(tool.name)} ({self._marker(form.id_marker)} ID)? {self._marker(form.arguments_marker)}"
            return f"{head} {self._json(arguments, tool.field, tool.strict)}"
        members = {"name": {"const": tool.name}, form.arguments_key: arguments}
        whole = {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
        return self._json(whole, tool.field, tool.strict)

    def _json(self, schema: Schema, field: str, strict: bool) -> str:
        """A keyword that llguidance lacks is an error in a strict schema, and is skipped in any other."""
        body = json_rule(schema, lenient=not strict)
        check_grammar(f"start: {body}", field)  # alone, so that an error can name its field
        return self._rule(body)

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
