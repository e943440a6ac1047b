"""The request of the Responses API. Within its lists, unknown fields such as `status` are dropped."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from draftwood.server.protocol import limits
from draftwood.server.protocol.bodies import Alternatives, Generation, Object, Positive

MAX_ITEMS = 4 * limits.MAX_MESSAGES  # one message of a chat is several items

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class CallableTool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Object | None = None  # function
    strict: bool | None = None
    format: Object | None = None  # custom


class ResponsesTool(CallableTool):
    tools: list[CallableTool] | None = None  # namespace


class ItemPart(Struct, omit_defaults=True):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None


class Item(Struct, omit_defaults=True):
    """Any item of a conversation. A message and a reference may leave out their `type`."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None  # reasoning
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | Object | None = None  # function_call
    input: str | Object | None = None  # custom_tool_call
    output: str | list[ItemPart] | Object | None = None
    tools: list[Object] | None = None  # additional_tools


class Reasoning(Struct, omit_defaults=True):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Object | None = None
    strict: bool | None = None


class TextConfig(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint


class ResponsesBody(Generation, kw_only=True):
    input: str | Annotated[tuple[Item, ...], Meta(max_length=MAX_ITEMS)] = ()
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Positive | None = None
    tools: tuple[ResponsesTool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    text: TextConfig | None = None
    include: tuple[str, ...] = ()
    top_logprobs: Alternatives = 0
    metadata: Metadata = field(default_factory=dict)
    background: bool = False  # only false
    truncation: Literal["auto", "disabled"] = "disabled"  # either way, a conversation that is too long is refused
    chat_template_kwargs: Object | None = None
    # Hints, and settings of what only OpenAI hosts.
    client_metadata: Any = None
    context_management: Any = None
    max_tool_calls: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    stream_options: Any = None
    user: Any = None
