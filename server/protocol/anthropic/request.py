"""A Messages request, as a chat request."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import msgspec

from draftwood.server.protocol.anthropic.bodies import (
    AnthropicTool,
    AnthropicToolChoice,
    ContentBlock,
    MessagesBody,
    OutputConfig,
    TextBlock,
)
from draftwood.server.protocol.anthropic.errors import NO_THREADS
from draftwood.server.protocol.base import Json
from draftwood.server.protocol.translation import ChatRequest, only_text, required, tool_call
from draftwood.spec.errors import RequestError

# Claude Code opens its system prompt with this line. It varies, so it would spoil every cached prefix.
BILLING_HEADER = "x-anthropic-billing-header:"
TOOL_CHANGES = ("tool_addition", "tool_removal")
INVALID_JSON = "INVALID_JSON"  # the one key of a call's input when the model's arguments are not a JSON object

Placed = tuple[str, ContentBlock]  # with where the request holds it


def chat_request(body: MessagesBody) -> ChatRequest:
    if body.thread is not None:
        raise RequestError("thread is not supported; send the whole conversation without it", "thread", NO_THREADS)
    request = ChatRequest(body, response_format="output_config.format", reasoning_effort="output_config.effort")
    if system := system_text(body.system):
        request.messages.append({"role": "system", "content": system})
    for role, blocks in turns(body):
        request.messages += assistant_messages(blocks) if role == "assistant" else other_messages(role, blocks)
    for place, tool in offered_tools(body):
        name, schema = required(tool.name, f"{place}.name"), required(tool.input_schema, f"{place}.input_schema")
        request.add_tool(place, name, tool.description, schema, tool.strict)
    if body.tool_choice:
        set_tool_choice(request, body.tool_choice, body.tools)

    config = body.output_config or OutputConfig()
    request.set(
        stop=body.stop_sequences, reasoning_effort=config.effort, chat_template_kwargs=body.chat_template_kwargs
    )
    if format := config.format or body.output_format:
        request.set(response_format={"type": "json_schema", "json_schema": {"schema": format.schema, "strict": True}})
    if body.thinking:
        switch = {"enable_thinking": body.thinking.type != "disabled"}
        request.set(chat_template_kwargs=switch | (body.chat_template_kwargs or {}))
    match request.messages:
        case [*_, {"role": "assistant", "tool_calls": [], "content": str(start)}] if start:
            request.set(continue_final_message=True)
    return request


def system_text(system: str | list[TextBlock]) -> str:
    if isinstance(system, str):
        return system
    texts = (text_of(block, f"system[{index}]") for index, block in enumerate(system))
    return "\n".join(text for text in texts if not text.startswith(BILLING_HEADER))


def turns(body: MessagesBody) -> Iterator[tuple[str, list[Placed]]]:
    """Messages in a row with one role are one turn. An empty one at the end is no start for an answer."""
    last = body.messages[-1]
    messages = body.messages[:-1] if last.role == "assistant" and not last.content else body.messages
    for role, run in groupby(enumerate(messages), key=lambda pair: pair[1].role):
        blocks: list[Placed] = []
        for index, turn in run:
            content = [ContentBlock("text", turn.content)] if isinstance(turn.content, str) else turn.content
            blocks += [(f"messages[{index}].content[{at}]", block) for at, block in enumerate(content)]
        yield role, blocks


def assistant_messages(blocks: list[Placed]) -> list[Json]:
    texts, thoughts, calls = [], [], []
    for place, block in blocks:
        if block.type == "thinking":
            thoughts.append(block.thinking or "")
        elif block.type == "tool_use":
            call_id, name = required(block.id, f"{place}.id"), required(block.name, f"{place}.name")
            calls.append(tool_call(call_id, name, arguments_text(block.input)))
        elif block.type != "redacted_thinking" and not block.type.endswith(("_tool_use", "_tool_result")):
            texts.append(text_of(block, place))
    reasoning = "".join(thoughts) or None
    return [{"role": "assistant", "content": "".join(texts), "reasoning_content": reasoning, "tool_calls": calls}]


def arguments_text(given: object) -> str:
    match given:
        case {"INVALID_JSON": str(written)}:
            return written
    return msgspec.json.encode({} if given is None else given).decode()


def other_messages(role: str, blocks: list[Placed]) -> Iterator[Json]:
    """In a chat each tool result is a message of its own."""
    shown = ((place, block) for place, block in blocks if block.type not in TOOL_CHANGES)
    for are_results, run in groupby(shown, key=lambda pair: pair[1].type == "tool_result"):
        if are_results:
            yield from (tool_message(block, place) for place, block in run)
        else:
            yield {"role": role, "content": "\n".join(text_of(block, place) for place, block in run)}


def tool_message(block: ContentBlock, place: str) -> Json:
    if isinstance(block.content, dict):
        raise RequestError(f"{place}.content must be text or a list of blocks", f"{place}.content")
    text = block.content if isinstance(block.content, str) else joined(block.content or [], f"{place}.content")
    call_id = required(block.tool_use_id, f"{place}.tool_use_id")
    return {"role": "tool", "tool_call_id": call_id, "content": f"Error: {text}" if block.is_error else text}


def joined(blocks: Sequence[TextBlock], place: str) -> str:
    return "\n".join(text_of(block, f"{place}[{index}]") for index, block in enumerate(blocks))


def text_of(block: TextBlock, place: str) -> str:
    match block:
        case TextBlock(type="text"):
            return required(block.text, f"{place}.text")
        case TextBlock(type="document", source={"type": "text", "data": str(text)}):
            return f"{block.title}\n{text}" if block.title else text
        case TextBlock(type="tool_reference", tool_name=str(name)):
            return f"The tool {name} can now be called."
    raise only_text(place)


def offered_tools(body: MessagesBody) -> list[tuple[str, AnthropicTool]]:
    """Those of the request and those that its messages add, less those that its messages remove."""
    declared = [(f"tools[{index}]", tool) for index, tool in enumerate(body.tools)]
    added: dict[str | None, tuple[str, AnthropicTool]] = {}
    removed: set[str | None] = set()
    for place, block in (placed for _, blocks in turns(body) for placed in blocks):
        if block.type in TOOL_CHANGES:
            change = required(block.tool, f"{place}.tool")
            if change.definition:
                added[change.definition.name] = f"{place}.tool.definition", change.definition
            (removed.add if block.type == "tool_removal" else removed.discard)((change.definition or change).name)
    tools = [(place, tool) for place, tool in declared if tool.name not in added] + list(added.values())
    return [(place, tool) for place, tool in tools if not tool.hosted and tool.name not in removed]


def set_tool_choice(request: ChatRequest, choice: AnthropicToolChoice, declared: Sequence[AnthropicTool]) -> None:
    hosted = [tool.name for tool in declared if tool.hosted]
    if choice.name in hosted if choice.type == "tool" else choice.type == "any" and hosted and not request.tools:
        raise RequestError("tool_choice forces a hosted tool, and this server runs none", "tool_choice")
    if choice.type == "tool":
        request.set(tool_choice={"type": "function", "function": {"name": required(choice.name, "tool_choice.name")}})
    else:
        request.set(tool_choice="required" if choice.type == "any" else choice.type)
    if choice.disable_parallel_tool_use:
        request.set(parallel_tool_calls=False)
