"""Bytes to a typed body, strictly: nothing is coerced, and an error names its field but never quotes its value."""

import re
from typing import Any, TypeVar

import msgspec

from draftwood.server.protocol.bodies import Body
from draftwood.server.protocol.limits import MAX_NESTING
from draftwood.spec.errors import RequestError

B = TypeVar("B", bound=Body)

TOO_DEEP = f"The body is nested more than {MAX_NESTING} levels deep."
PLACE = re.compile(r"(?s)(.*?)(?: - at (?:`key` in )?`\$\.?([^`]*)`)?")
NAMED = re.compile(r"(?s)Object (missing required|contains unknown) field `(.*)`")


def decode(raw: bytes, kind: type[B]) -> B:
    try:
        fields = msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise RequestError(TOO_DEEP) from None
    except UnicodeError:
        raise RequestError("The body is not valid UTF-8.") from None
    except msgspec.DecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    for name, value in fields.items():
        if is_too_deep(value):
            raise RequestError(TOO_DEEP, name[:64])
    return convert(fields, kind)


def convert(fields: dict[str, Any], kind: type[B]) -> B:
    """`null` means unset, whatever the field."""
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise explain(str(error)) from None


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        if not (containers := [item for item in level if isinstance(item, list | dict)]):
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def explain(complaint: str) -> RequestError:
    """Reword msgspec's "<reason> - at `$.<path>`"."""
    parts = PLACE.fullmatch(complaint)
    assert parts is not None
    reason, path = parts[1], (parts[2] or "").removesuffix("[...]")
    if named := NAMED.fullmatch(reason):
        path = f"{path}.{named[2][:64]}".removeprefix(".")
        if named[1] == "missing required":
            return RequestError(f"{path} is required", path, "missing_required_parameter")
        return RequestError(f"{path} is not supported", path, "unsupported_parameter")
    if reason.startswith("Invalid enum value"):
        reason = "only text is supported" if path.endswith("].type") else "this value is not supported"
    return RequestError(f"{path}: {reason}", path or None)
