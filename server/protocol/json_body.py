"""Bytes to a typed body, strictly: nothing is coerced, and an error names its field but never quotes its value."""

import re
from typing import Any, TypeVar

import msgspec

from draftwood.server.protocol.bodies import Body
from draftwood.server.protocol.limits import MAX_CONTAINERS, MAX_NESTING, MAX_STRINGS, MAX_VALUES
from draftwood.server.protocol.neutral import DEFAULTS, is_neutral
from draftwood.spec.errors import RequestError

B = TypeVar("B", bound=Body)

ONLY_TEXT = "only text is supported, not images, audio or files, even if the model was trained on them"
PLACE = re.compile(r"(?s)(.*?)(?: - at (?:`key` in )?`\$\.?([^`]*)`)?")
NAMED = re.compile(r"(?s)Object (missing required|contains unknown) field `(.*)`")


def decode(raw: bytes, kind: type[B]) -> B:
    return convert(decode_object(raw), kind)


def decode_object(raw: bytes, field: str | None = None) -> dict[str, Any]:
    """A body, or the JSON text in its `field`."""
    subject = field or "The body"
    too_deep = f"{subject} is nested more than {MAX_NESTING} levels deep."
    check_counts([raw], field)
    try:
        fields = msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise RequestError(too_deep, field) from None
    except UnicodeError:
        raise RequestError(f"{subject} is not valid UTF-8.", field) from None
    except msgspec.DecodeError as error:
        raise RequestError(f"{subject} is not valid JSON: {error}", field) from None
    if not isinstance(fields, dict):
        raise RequestError(f"{subject} must be a JSON object.", field)
    for name, value in fields.items():
        if is_too_deep(value):
            raise RequestError(too_deep, field or name[:64])
    return fields


def convert(fields: dict[str, Any], kind: type[B]) -> B:
    """`null` means unset, whatever the field."""
    own = kind.__struct_fields__
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        return msgspec.convert({name: v for name, v in given.items() if name in own or not is_neutral(name, v)}, kind)
    except msgspec.ValidationError as error:
        raise explain(str(error)) from None


def check_counts(documents: list[bytes], field: str | None = None) -> None:
    """Decoding holds the GIL, and with it every stream, so the values are counted first, at the speed of a copy."""

    def check(count: int, limit: int, unit: str) -> None:
        if count > limit:
            raise RequestError(f"{field or 'The body'} is past the limit of {limit} {unit}.", field, "too_many_values")

    strings = containers = commas = 0
    for raw in documents:
        unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
        check(strings := strings + unescaped.count(b'"') // 2, MAX_STRINGS, "JSON strings")
        syntax = b"".join(unescaped.split(b'"')[::2])
        containers, commas = containers + syntax.count(b"[") + syntax.count(b"{"), commas + syntax.count(b",")
    check(containers, MAX_CONTAINERS, "JSON arrays and objects")
    check(containers + commas, MAX_VALUES, "JSON values")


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
        other = f", except as {msgspec.json.encode(DEFAULTS[path]).decode()}" if path in DEFAULTS else ""
        return RequestError(f"{path} is not supported{other}", path, "unsupported_parameter")
    if reason.startswith("Invalid enum value"):
        reason = ONLY_TEXT if path.endswith("].type") else "this value is not supported"
    return RequestError(f"{path}: {reason}", path or None)
