"""The request of the Messages API. Within its lists, unknown fields such as `cache_control` are dropped."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from draftwood.server.protocol import limits
from draftwood.server.protocol.bodies import Generation, Object, Positive, Stop


class AnthropicTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Object | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None

    @property
    def hosted(self) -> bool:
        """Anthropic runs such a tool, or has trained its models on it, so the request holds no schema."""
        return self.type not in (None, "custom")


class ToolChange(Struct):
    name: str | None = None
    definition: AnthropicTool | None = None


class TextBlock(Struct):
    type: str
    text: str | None = None
    source: Object | str | None = None  # document
    title: str | None = None
    tool_name: str | None = None  # tool_reference


class ContentBlock(TextBlock):
    thinking: str | None = None
    id: str | None = None  # tool_use
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None  # tool_result
    content: str | list[TextBlock] | Object | None = None
    is_error: bool | None = None
    tool: ToolChange | None = None  # tool_addition and tool_removal


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None  # a hint


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Object


class OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class MessagesBody(Generation, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | list[TextBlock] = ""
    max_tokens: Positive | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=limits.MAX_STOPS)] | None = None
    tools: tuple[AnthropicTool, ...] = ()
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place for output_config.format
    thread: Object | None = None  # refused, in a way that the SDKs recover from
    chat_template_kwargs: Object | None = None
    # Hints, and settings of what only Anthropic hosts.
    cache_control: Any = None
    container: Any = None
    context_management: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    mcp_servers: Any = None
    metadata: Any = None
    service_tier: Any = None
    speed: Any = None
