"""How one model writes tool calls and reasoning, learnt by trying its chat template."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from draftwood.server.tools.fields import read_response_format, read_tool_choice
from draftwood.server.tools.formats import CALL_FORMATS, THINKING_FORMATS, CallFormat, Thinking
from draftwood.server.tools.grammar import ReplyGrammar
from draftwood.server.tools.parser import ReplyParser
from draftwood.spec.errors import RequestError

PROBE = "draftwood_probe"
PROBE_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
PROBE_TOOL = {"type": "function", "function": {"name": PROBE, "description": "A test.", "parameters": PROBE_PARAMETERS}}
PROBE_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": PROBE, "arguments": {"city": "Oslo"}}}
QUESTION = {"role": "user", "content": "Where?"}


@dataclass(frozen=True)
class Reply:
    """What one request's replies may look like."""

    grammar: str | None
    calls: CallFormat | None
    thinking: Thinking | None
    names: frozenset[str]

    def parser(self) -> ReplyParser:
        return ReplyParser(self.calls, self.thinking, self.names)


class Dialect:
    def __init__(self, tokenizer: Any, eos_tokens: Collection[int] = ()) -> None:
        """`tokenizer` is transformers', with the chat template that will be used."""
        offer = _render(tokenizer, [QUESTION])
        call = _render(tokenizer, [QUESTION, {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}])
        added: dict[str, int] = tokenizer.get_added_vocab()
        known = [form for form in CALL_FORMATS if re.search(form.signature, offer + call)]
        thinks = [
            form for form in THINKING_FORMATS if form.closer in added or form.closer in str(tokenizer.chat_template)
        ]

        self.shows_tools = PROBE in offer
        self.calls = known[0] if known and self.shows_tools else None
        self.thinking = thinks[0] if thinks else None
        markers = self.calls.markers if self.calls else []
        markers += [self.thinking.opener, self.thinking.closer] if self.thinking else []
        self._marker_ids = {text: added[text] for text in markers if text in added and added[text] not in eos_tokens}
        # Special tokens are left out of a reply's text, except these, which the parser has to see.
        self.marker_tokens = frozenset(self._marker_ids.values())

    def reply(
        self,
        prompt_text: str,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        response_format: Any = None,
    ) -> Reply:
        """Raises `RequestError`. A large schema takes a while to compile, so call this off the event loop."""
        choice = read_tool_choice(tools, tool_choice, parallel_tool_calls)
        schema = read_response_format(response_format)
        thinking = self._thinking_after(prompt_text)
        calls = (self._call_format(), choice) if choice else None
        grammar = None
        if schema is not None or (choice and choice.enforced):
            grammar = ReplyGrammar(self._marker_ids).build(schema, calls, thinking)
        names = frozenset(tool.name for tool in choice.tools) if choice else frozenset()
        return Reply(grammar, self.calls if choice else None, thinking, names)

    def _call_format(self) -> CallFormat:
        if self.calls:
            return self.calls
        fault = "writes tool calls in none of the Hermes, Llama 3 and Mistral formats"
        raise RequestError(
            f"This model's chat template {fault if self.shows_tools else 'ignores tools'}. "
            "Leave tools out, or serve it with a --chat-template that supports them.",
            "tools",
        )

    def _thinking_after(self, prompt_text: str) -> Thinking | None:
        """A template may open the reasoning for the model, or close it to switch it off."""
        ending = prompt_text.rstrip()
        if self.thinking is None or ending.endswith(self.thinking.closer):
            return None
        return self.thinking._replace(opened=ending.endswith(self.thinking.opener))


def _render(tokenizer: Any, messages: list[Any]) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tools=[PROBE_TOOL], tokenize=False)
    except Exception:  # a template is a program, and may raise anything at a conversation that it does not support
        return ""
