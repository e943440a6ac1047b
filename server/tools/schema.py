"""JSON schemas as llguidance rules, within limits that keep compiling short and safe."""

import json
from typing import Any

from llguidance import LLMatcher

from draftwood.server.tools.fields import Schema
from draftwood.spec.errors import RequestError

MAX_SCHEMA_BYTES = 256 * 1024  # all of a request's enforced schemas together
MAX_SCHEMA_OBJECTS = 1000  # in one schema. The compiler recurses: a chain of 3,000 references overflows its stack
# With no bound, a model that would rather write prose pads its JSON with white space until the tokens run out.
WHITE_SPACE = r"[ \t\n]{1,32}"


def json_rule(schema: Schema, **options: bool) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": WHITE_SPACE, **options}})


def check_sizes(schemas: dict[str, Schema]) -> None:
    """`schemas` is keyed by the field that holds each."""
    size_bytes = 0
    for field, schema in schemas.items():
        size_bytes += len(json.dumps(schema, separators=(",", ":")))
        if size_bytes > MAX_SCHEMA_BYTES:
            raise RequestError(f"{field} takes the request's schemas past the limit of {MAX_SCHEMA_BYTES} bytes", field)
        if _count_objects(schema) > MAX_SCHEMA_OBJECTS:
            raise RequestError(f"{field} is past the limit of {MAX_SCHEMA_OBJECTS} objects in a schema", field)


def check_grammar(grammar: str, field: str) -> None:
    if error := LLMatcher.validate_grammar(grammar):
        # The lines after the first quote the grammar, and with it the caller's text.
        reason = error.splitlines()[0].rpartition("JSON schema: ")[2].partition(". Enable")[0]
        raise RequestError(f"{field} holds a schema that cannot be enforced: {reason[:160].rstrip(':')}", field)


def _count_objects(value: Any) -> int:
    count, pending = 0, [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            count += 1
            pending.extend(value.values())
        elif isinstance(value, list):
            pending.extend(value)
    return count
