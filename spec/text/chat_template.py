"""A model's chat template: what it can show, learnt by trying it, and a chat rendered so that nothing is lost."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from draftwood.spec.errors import RequestError
from draftwood.spec.text.control_tokens import BRACKETS, ControlTokens
from draftwood.spec.text.formats import CALL_FORMATS, GEMMA, HARMONY, THINKING_FORMATS, Thinking
from draftwood.spec.text.history import as_harmony, with_object_arguments, with_text_apart
from draftwood.spec.text.messages import Message, fold_system_messages, template_messages

PROBE = "draftwood_probe"
PROBE_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
PROBE_TOOL = {"type": "function", "function": {"name": "f", "description": PROBE, "parameters": PROBE_PARAMETERS}}
QUESTION = {"role": "user", "content": "Where?"}
ANSWER = {"role": "assistant", "content": "Here."}
SYSTEM = {"role": "system", "content": PROBE}
RESULT = {"role": "tool", "content": "Snow.", "tool_call_id": "abcdefghi"}
TOOL_VARIABLES = ("tools", "xml_tools")  # SmolLM3's first template, which fine-tunes have kept, reads only the second
MARKING_ROLES = ("assistant", "system")  # the model's own markers work in what it wrote, and in its instructions


class RenderedChat(NamedTuple):
    text: str
    escaped: str | None  # the same, with only the template's own control tokens; None if any may stand


class ChatTemplate:
    def __init__(self, hf: Any, allow_special_tokens: bool = False) -> None:
        """`hf` is transformers' tokenizer. With `allow_special_tokens`, a message may spell a control token."""
        self._hf, self._allow_special_tokens = hf, allow_special_tokens
        offers = {name: self._try([QUESTION], **{name: [PROBE_TOOL]}) for name in TOOL_VARIABLES}
        self._tools_variable = next((name for name, offer in offers.items() if PROBE in offer), "tools")
        offer = offers[self._tools_variable]
        in_system = self._try([SYSTEM | {"content": "", "tools": json.dumps([PROBE_TOOL])}, QUESTION])
        self._tools_in_system = PROBE not in offer and PROBE in in_system  # as Phi-4-mini's takes them
        offer = in_system if self._tools_in_system else offer
        call = self._try_calls([{"city": "Oslo"}])
        added = hf.backend_tokenizer.get_added_tokens_decoder()
        spellings = {entry.content: token for token, entry in added.items()}

        self.shows_tools = PROBE in offer
        self.calls = next((f for f in CALL_FORMATS if self.shows_tools and re.search(f.signature, offer + call)), None)
        self.thinking = next((f for f in THINKING_FORMATS if self._knows(f, spellings)), None)
        self.markers = [*(self.calls.markers if self.calls else ()), *(self.thinking.markers if self.thinking else ())]
        self.marker_ids = {marker: spellings[marker] for marker in self.markers if marker in spellings}
        self.stop_tokens = frozenset(
            [spellings[self.calls.stop]] if self.calls and self.calls.stop in spellings else ()
        )
        # Harmony's markers also open and end turns, so no message may hold them.
        self._inline_markers = () if self.thinking and self.thinking.header_end else self.markers

        undescribed = {"type": "function", "function": {"name": PROBE, "parameters": PROBE_PARAMETERS}}
        bare_offer = self._try([QUESTION], **{self._tools_variable: [undescribed]})
        self._needs_descriptions = PROBE not in bare_offer and not self._tools_in_system
        self._takes_empty_turn = bool(self._try([QUESTION, ANSWER | {"content": ""}, QUESTION]))
        self._shows_call = "Oslo" in call
        self._shows_two_calls = all(
            city in self._try_calls([{"a": "Oslo"}, {"a": "Rome"}]) for city in ("Oslo", "Rome")
        )
        self._shows_broken_call = "Oslo" in self._try_calls(['{"city": "Oslo'])
        self._shows_call_after_text = "Oslo" in self._try_calls([{"city": "Oslo"}], "Let me look.")
        self._shows_system = PROBE in self._try([SYSTEM, QUESTION])
        self._shows_later_system = self._try([SYSTEM, SYSTEM, QUESTION, ANSWER, SYSTEM, QUESTION]).count(PROBE) >= 3

        # Not every token that frames a turn is marked as special: DeepSeek's roles and Qwen's tool results are not.
        frame = self._try([QUESTION, ANSWER, QUESTION]) + self._try([SYSTEM, QUESTION]) + offer + call
        framing = {text for text in spellings if text.startswith(BRACKETS) and (text in frame or text in self.markers)}
        control = [token for token, entry in added.items() if entry.special or entry.content in framing]
        self.control_tokens = ControlTokens(hf.backend_tokenizer, control)

    def reads(self, word: str) -> bool:
        return word in str(self._hf.chat_template)

    def ends_turn(self, text: str) -> bool:
        return any(spelling not in self._inline_markers for spelling in self.control_tokens.find(text))

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Any = None, **options: Any) -> RenderedChat:
        """`messages` and `tools` are in OpenAI's form. `options` go to transformers, and on to the template."""
        if not self._hf.chat_template:
            message = "this model has no chat template; send a plain prompt, or set --chat-template"
            raise RequestError(message, "messages")
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        if tools and self.shows_tools:
            options[self._tools_variable] = [described(tool) for tool in tools] if self._needs_descriptions else tools
        try:
            return self._render(template_messages(messages), options)
        except RecursionError:
            raise RequestError("messages are nested too deeply", "messages") from None

    def _knows(self, thinking: Thinking, spellings: dict[str, int]) -> bool:
        word = thinking.opener if thinking.header_end else thinking.closer  # other models have an <|end|> too
        return word in spellings or self.reads(word)

    def _render(self, messages: list[Message], options: dict[str, Any]) -> RenderedChat:
        text = self._apply(messages, options)
        if self._allow_special_tokens:
            return RenderedChat(text, None)
        escaped = [self._escape(message) for message in messages], self.control_tokens.escape(options)
        return RenderedChat(text, text if escaped == (messages, options) else self._apply(*escaped))

    def _escape(self, message: Message) -> Message:
        allowed = self._inline_markers if message["role"] in MARKING_ROLES else ()
        escape = self.control_tokens.escape
        return {name: escape(value, () if name == "tool_calls" else allowed) for name, value in message.items()}

    def _apply(self, messages: list[Message], options: dict[str, Any]) -> str:
        if not self._shows_later_system:
            messages = fold_system_messages(messages, keep_first=self._shows_system)
        if self._tools_in_system and (tools := options.get("tools")):
            messages = with_tools_in_system(messages, tools)
        messages = self._with_replies_shown(messages)
        try:
            return self._hf.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and can raise anything
            # Only `raise_exception` gives the template's own words. Any other message may quote the prompt.
            kind = type(error).__name__
            reason = str(error).strip().partition("\n")[0] if kind == "TemplateError" else kind
            raise RequestError(f"the chat template refused these messages: {reason}", "messages") from None

    def _with_replies_shown(self, messages: list[Message]) -> list[Message]:
        if not self._takes_empty_turn:  # a reply may have been all reasoning
            empty = [m["role"] == "assistant" and not m["content"] and "tool_calls" not in m for m in messages]
            messages = [m | {"content": " "} if is_empty else m for m, is_empty in zip(messages, empty, strict=True)]
        if self.calls is None or self.calls.syntax == "json":
            return [self._with_calls_shown(message) for message in messages]
        if self.calls is HARMONY:
            return as_harmony(messages)
        messages = [with_object_arguments(message) for message in messages]
        return with_text_apart(messages) if self.calls is GEMMA else messages

    def _with_calls_shown(self, message: Message) -> Message:
        """Calls that the template would drop or refuse go into the content, as the model writes them."""
        functions = [call["function"] for call in message.get("tool_calls", ())]
        shown = (
            self._shows_call
            and (self._shows_two_calls or len(functions) == 1)
            and (self._shows_broken_call or all(isinstance(function["arguments"], dict) for function in functions))
            and (self._shows_call_after_text or not message["content"])
        )
        if shown or not functions or self.calls is None:
            return message
        content = "\n".join(filter(None, [message["content"], self.calls.write(functions)]))
        return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": content}

    def _try_calls(self, arguments: list[Any], content: str = "") -> str:
        functions = [{"name": "f", "arguments": each} for each in arguments]
        calls = [{"id": RESULT["tool_call_id"], "type": "function", "function": function} for function in functions]
        turns = [QUESTION, {"role": "assistant", "content": content, "tool_calls": calls}]
        tools = {self._tools_variable: [PROBE_TOOL]}
        return self._try([*turns, *[RESULT] * len(calls)], **tools) or self._try(turns, **tools)

    def _try(self, messages: list[Any], **options: Any) -> str:
        try:
            return self._hf.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        except Exception:  # a template may raise anything at a conversation that it does not support
            return ""


def described(tool: Any) -> Any:
    """OpenAI's API makes a description optional, and some templates fail without one."""
    match tool:
        case {"function": dict(function)} if function.get("description") is None:
            return tool | {"function": function | {"description": ""}}
    return tool


def with_tools_in_system(messages: list[Message], tools: Any) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You can call these tools."}, *messages]
    functions = [tool.get("function", tool) for tool in tools]
    return [messages[0] | {"tools": json.dumps(functions, ensure_ascii=False)}, *messages[1:]]
