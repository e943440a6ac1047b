"""llguidance grammars for whole replies: reasoning if the model reasons, then tool calls or an answer."""

from dataclasses import replace

from draftwood.server.tools.argument_grammar import ArgumentGrammar
from draftwood.server.tools.fields import Constraint, Schema, Tool, ToolChoice
from draftwood.server.tools.rules import Rules, literal
from draftwood.server.tools.schema import check_sizes
from draftwood.server.tools.variants import SchemaError, Variants
from draftwood.spec.errors import RequestError
from draftwood.spec.text.formats import HARMONY, CallFormat, Thinking

ARGUMENTS_ID = "urn:draftwood:arguments"  # keeps the references in parameters working inside a larger schema
SCHEMA_STEPS = 200_000  # for all of a request's tools; about a tenth of a second


def plain_grammar(constraint: Constraint | None) -> str | None:
    """The grammar of a plain completion, which has no reasoning and no tools."""
    return ReplyGrammar({}).build(constraint) if constraint else None


class ReplyGrammar:
    """Writes one grammar."""

    def __init__(self, marker_ids: dict[str, int]) -> None:
        self._rules, self._variants = Rules(marker_ids), Variants(SCHEMA_STEPS)

    def build(
        self,
        constraint: Constraint | None,
        calls: tuple[CallFormat, ToolChoice] | None = None,
        thinking: Thinking | None = None,
    ) -> str:
        rules, tools = self._rules, calls[1].tools if calls else []
        check_sizes([*(tool.parameters for tool in tools), *([constraint] if constraint else [])])
        reply = rules.part(constraint) if constraint else ""
        if (thinking and thinking.header_end) or (calls and calls[0] is HARMONY):
            reply = self._last_message(calls[1] if calls else None, reply, in_answer=thinking is None)
        elif calls:
            reply = self._calls_or_answer(*calls, answer=reply)
        if thinking:
            after = rules.marker("<|start|>assistant") if thinking.header_end else "GAP?"
            reasoning = f"{rules.text_until(thinking.closer)} {after}"
            if not thinking.opened:
                reasoning = f"({rules.marker(thinking.opener)} {reasoning})?"
            reply = f"{reasoning} ({reply})"
        return rules.compile(reply, constraint.field if constraint else "tools")

    def _calls_or_answer(self, form: CallFormat, choice: ToolChoice, answer: str) -> str:
        rules = self._rules
        opener = rules.marker(form.opener)
        calls = rules.rule(" | ".join(self._call(form, tool) for tool in choice.tools))
        if form.listed:
            calls = f'"[" {calls} "]"' if choice.single else f'"[" {calls} (/, ?/ {calls})* "]"'
        if form.listed or form.closer:
            calls = f"GAP? {calls} GAP? {rules.marker(form.closer)}" if form.closer else f"GAP? {calls}"
        if not (choice.single or form.listed or form.bare):  # Llama 3's templates take one call a turn
            calls = f"{calls} (GAP? {opener} {calls})*"
        opened = f"{opener}{'?' if form.bare else ''} {calls}"
        if choice.required:
            return opened
        if answer or form.bare:
            return f"{opened} | {answer or 'PROSE'}"
        return f"{rules.text_until(form.opener)} {calls} | TEXT"

    def _call(self, form: CallFormat, tool: Tool) -> str:
        rules = self._rules
        if form.syntax in ("xml", "gemma"):
            arguments = ArgumentGrammar(rules, self._variants, tool.parameters)
            try:
                if form.syntax == "xml":
                    return " ".join([literal(f"{form.name_prefix}{tool.name}>\n"), arguments.xml()])
                return f"{literal(form.name_prefix + tool.name)} {arguments.gemma()}"
            except SchemaError as error:
                field = tool.parameters.field
                raise RequestError(f"{field} cannot be enforced: {error}", field) from None
        if form.arguments_marker:
            head = f"{literal(tool.name)} ({rules.marker(form.id_marker)} ID)? {rules.marker(form.arguments_marker)}"
            return f"{head} {self._json(tool, arguments_of(tool))}"
        members = {"name": {"const": tool.name}, form.arguments_key: arguments_of(tool)}
        whole = {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
        return self._json(tool, whole)

    def _last_message(self, choice: ToolChoice | None, answer: str, in_answer: bool) -> str:
        """In harmony, a turn ends with one call or the answer. A recipient stands before the channel or after it."""
        marker, endings = self._rules.marker, []
        json_follows = f"({marker('<|constrain|>json<|message|>')} | {marker('json<|message|>')})"
        for tool in choice.tools if choice else ():
            channel, recipient = "<|channel|>commentary", f" to=functions.{tool.name}"
            header = f"({marker(f'{channel}{recipient} ')} | {marker(f'{recipient}{channel} ')}) {json_follows}"
            call = f"{header} {self._json(tool, arguments_of(tool))}"
            endings.append(f"{marker('<|end|><|start|>assistant')} {call}" if in_answer else call)
        if not (choice and choice.required):
            endings.append(f"{'' if in_answer else marker('<|channel|>final<|message|>')} {answer or 'TEXT?'}")
        return " | ".join(endings)

    def _json(self, tool: Tool, schema: Schema) -> str:
        return self._rules.part(replace(tool.parameters, value=schema))


def arguments_of(tool: Tool) -> Schema:
    arguments = {"$id": ARGUMENTS_ID, "type": "object"} | tool.parameters.value
    arguments.pop("$schema", None)  # or an old draft would not know "$id"
    return arguments
