"""A conversation's items, as chat messages."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

import msgspec

from draftwood.server.protocol.base import Json
from draftwood.server.protocol.limits import MAX_BODY_BYTES
from draftwood.server.protocol.responses.bodies import Item, ItemPart, ResponsesBody
from draftwood.server.protocol.responses.store import HINT, ResponseStore, response_id_of
from draftwood.server.protocol.responses.tools import chat_name
from draftwood.server.protocol.translation import only_text, required, tool_call
from draftwood.spec.errors import RequestError

TEXT_PARTS = frozenset({"input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"})
HOSTED_ITEMS = ("_call", "_call_output", "_search_output", "_list_tools", "_approval_request", "_approval_response")

Placed = tuple[str, Item]  # with where the request holds it


def conversation(body: ResponsesBody, store: ResponseStore) -> list[Placed]:
    """With what the request only names put in. That could multiply its size, so it is held to a body's limit."""
    items, size_bytes = [], 0
    for place, item in resolved(body, store):
        size_bytes += len(msgspec.json.encode(item))
        if size_bytes > MAX_BODY_BYTES:
            message = f"With the stored items that it names, input is over the limit of {MAX_BODY_BYTES} bytes."
            raise RequestError(message, "input", "context_length_exceeded")
        items.append((place, item))
    return items


def resolved(body: ResponsesBody, store: ResponseStore) -> Iterator[Placed]:
    if body.previous_response_id:
        yield from (("previous_response_id", item) for item in store.conversation(body.previous_response_id))
    items_of = cache(store.items)
    for index, item in enumerate(
        [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    ):
        place = f"input[{index}]"
        if item.type == "item_reference" or (item.id and not item.type and not item.role):
            name = required(item.id, f"{place}.id")
            if not (found := items_of(response_id_of(name)).get(name)):
                raise RequestError(f"{place}.id names no stored item. {HINT}", f"{place}.id", "item_not_found")
            item = found
        yield place, item


@dataclass
class AssistantTurn:
    """The items of one reply, which in a chat are one message."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def take(self) -> Iterator[Json]:
        if self.thoughts or self.texts or self.calls:
            content, reasoning = "".join(self.texts), "".join(self.thoughts) or None
            yield {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": self.calls}
            self.thoughts, self.texts, self.calls = [], [], []


def chat_messages(items: Iterable[Placed]) -> Iterator[Json]:
    turn = AssistantTurn()
    for place, item in items:
        match item.type:
            case None | "message" if item.role == "assistant":
                if turn.texts and not turn.calls:
                    yield from turn.take()
                turn.texts.append(text_of(item.content, f"{place}.content"))
            case None | "message":
                yield from turn.take()
                yield {
                    "role": required(item.role, f"{place}.role"),
                    "content": text_of(item.content, f"{place}.content"),
                }
            case "reasoning":
                parts, name = (item.content, "content") if item.content else (item.summary, "summary")
                if parts:  # or it is another server's, and encrypted
                    turn.thoughts.append(text_of(parts, f"{place}.{name}"))
            case "function_call" | "custom_tool_call":
                name = chat_name(item.namespace, required(item.name, f"{place}.name"))
                turn.calls.append(tool_call(required(item.call_id, f"{place}.call_id"), name, arguments(item, place)))
            case "function_call_output" | "custom_tool_call_output":
                yield from turn.take()
                call_id = required(item.call_id, f"{place}.call_id")
                yield {"role": "tool", "tool_call_id": call_id, "content": text_of(item.output, f"{place}.output")}
            case str(kind) if kind != "additional_tools" and not kind.endswith(HOSTED_ITEMS):
                raise RequestError(f"{place}.type: this kind of item is not supported", f"{place}.type")
    yield from turn.take()


def arguments(item: Item, place: str) -> str:
    if item.type == "custom_tool_call":
        return msgspec.json.encode({"input": required(item.input, f"{place}.input")}).decode()
    given = required(item.arguments, f"{place}.arguments")
    return given if isinstance(given, str) else msgspec.json.encode(given).decode()


def text_of(content: str | list[ItemPart] | Json | None, place: str) -> str:
    content = required(content, place)
    if isinstance(content, str):
        return content
    if isinstance(content, dict):
        raise RequestError(f"{place} must be text or a list of parts", place)
    return "\n".join(part_text(part, f"{place}[{index}]") for index, part in enumerate(content))


def part_text(part: ItemPart, place: str) -> str:
    if part.type not in TEXT_PARTS:
        raise only_text(place)
    return required(part.refusal if part.text is None else part.text, f"{place}.text")
