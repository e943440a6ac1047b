"""Earlier tool calls, from OpenAI's form to the one that chat templates expect."""

import hashlib
import json
from typing import Any

from draftwood.server.tools.parser import CALL_ID_CHARS
from draftwood.spec.errors import RequestError


def template_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: dict[str, Any], field: str) -> dict[str, Any]:
    message = dict(message)
    calls = message.pop("tool_calls", None)  # some templates take the key's presence for a call
    if calls:
        if not isinstance(calls, list):
            raise RequestError(f"{field}.tool_calls must be a list", f"{field}.tool_calls")
        message["tool_calls"] = [_call(call, f"{field}.tool_calls") for call in calls]
        message["content"] = message.get("content") or ""
    if message.get("tool_call_id") is not None:
        message["tool_call_id"] = _short_id(message["tool_call_id"])
    return message


def _call(call: Any, field: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function}:
            function = {"name": name, "arguments": _arguments(function.get("arguments") or {})}
            return {"id": _short_id(call.get("id")), "type": "function", "function": function}
    raise RequestError(f"each of {field} needs a function with a name", field)


def _arguments(arguments: Any) -> Any:
    """Templates serialise arguments themselves. Broken ones stay text, so that a client can show a model its slip."""
    try:
        value = json.loads(arguments)
        json.dumps(value, ensure_ascii=False).encode()  # an escape may have held half a surrogate pair
    except (TypeError, ValueError, RecursionError):
        return arguments
    return value


def _short_id(call_id: Any) -> str:
    """Of the supported formats only Mistral's shows ids to the model, and its templates refuse other servers' ids."""
    text = str(call_id)
    if len(text) == CALL_ID_CHARS and text.isalnum():
        return text
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:CALL_ID_CHARS]
