"""JSON schemas as llguidance rules, within limits that keep compiling short and safe."""

import json
from typing import Any

from llguidance import LLMatcher

from draftwood.server.tools.fields import Schema
from draftwood.spec.errors import RequestError

MAX_SCHEMA_BYTES = 256 * 1024  # all of a request's enforced schemas together
# For one schema. The compiler takes quadratic time in properties, and recurses: a chain of 3,000 references or a list
# of 30,000 required names overflows its stack, which ends the process.
MAX_SUBSCHEMAS = 1000
MAX_VALUES = 3000
MAX_KEY_CHARS = 1024  # a key may be a regular expression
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
        values = _flatten(schema)
        keys = (key for value in values if isinstance(value, dict) for key in value)
        for size, limit, unit in (
            (sum(isinstance(value, dict | bool) for value in values), MAX_SUBSCHEMAS, "objects and booleans"),
            (len(values), MAX_VALUES, "values"),
            (max(map(len, keys), default=0), MAX_KEY_CHARS, "characters a key"),
        ):
            if size > limit:
                raise RequestError(f"{field} is past a schema's limit of {limit} {unit}", field)


def check_grammar(grammar: str, field: str) -> None:
    if error := LLMatcher.validate_grammar(grammar):
        # The lines after the first quote the grammar, and with it the caller's text.
        reason = error.splitlines()[0].rpartition("JSON schema: ")[2].partition(". Enable")[0]
        raise RequestError(f"{field} holds a schema that cannot be enforced: {reason[:160].rstrip(':')}", field)


def _flatten(schema: Schema) -> list[Any]:
    values: list[Any] = [schema]
    for value in values:  # grows as it goes
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
    return values
