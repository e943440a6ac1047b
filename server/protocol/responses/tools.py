"""Functions, custom tools and namespaces, each as the chat functions that stand for them. Hosted tools are dropped."""

from collections.abc import Iterator
from dataclasses import dataclass

from draftwood.server.protocol.base import Json
from draftwood.server.protocol.responses.bodies import CallableTool, ResponsesTool
from draftwood.server.protocol.translation import parse_arguments, required
from draftwood.spec.errors import RequestError

CALLABLE = ("function", "custom")
# A custom tool takes free text, which a chat model can write only as an argument.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
FORCES_HOSTED = "tool_choice forces a hosted tool, and this server runs none"


@dataclass(frozen=True)
class Function:
    place: str  # where the request holds it
    name: str
    namespace: str | None
    tool: CallableTool

    @property
    def custom(self) -> bool:
        return self.tool.type == "custom"

    @property
    def parameters(self) -> Json | None:
        return CUSTOM_PARAMETERS if self.custom else self.tool.parameters

    @property
    def description(self) -> str | None:
        match self.tool.format:
            case {"syntax": str(syntax), "definition": str(grammar)}:
                return f"{self.tool.description or ''}\nThe input must match this {syntax} grammar:\n{grammar}".lstrip()
        return self.tool.description


def chat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def functions(tool: ResponsesTool, place: str) -> Iterator[Function]:
    if tool.type in CALLABLE:
        yield Function(place, required(tool.name, f"{place}.name"), None, tool)
    elif tool.type == "namespace":
        namespace = required(tool.name, f"{place}.name")
        for index, member in enumerate(required(tool.tools, f"{place}.tools")):
            if member.type in CALLABLE:
                within = f"{place}.tools[{index}]"
                yield Function(within, required(member.name, f"{within}.name"), namespace, member)


def custom_input(arguments: str) -> str:
    """If the model wrote something else, the tool gets that as it is."""
    match parse_arguments(arguments):
        case {"input": str(text)}:
            return text
    return arguments


def chat_tool_choice(choice: str | Json, only_hosted: bool) -> str | Json:
    match choice:
        case "required" if only_hosted:
            raise RequestError(FORCES_HOSTED, "tool_choice")
        case str():
            return choice
        case {"type": "function" | "custom"}:
            return named(choice)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            allowed = [named(tool) for tool in tools if not isinstance(tool, dict) or tool.get("type") in CALLABLE]
            if mode == "required" and tools and not allowed:
                raise RequestError(FORCES_HOSTED, "tool_choice")
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        case {"type": str(kind)} if kind != "allowed_tools":
            raise RequestError(FORCES_HOSTED, "tool_choice")
    raise RequestError("tool_choice needs a type, and allowed_tools needs its mode and tools", "tool_choice")


def named(choice: object) -> Json:
    match choice:
        case {"name": str(name), "namespace": str(namespace)}:
            return {"type": "function", "function": {"name": chat_name(namespace, name)}}
        case {"name": str(name)}:
            return {"type": "function", "function": {"name": name}}
    raise RequestError("tool_choice must give the tool's name", "tool_choice")
