"""Arguments that a model writes in a syntax of its own, turned into JSON while they stream.

Those that stop early give JSON that stops early too, so that a client never takes them for whole.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from draftwood.server.tools.cursor import Cursor, Read
from draftwood.server.tools.fields import Schema
from draftwood.server.tools.variants import SchemaError, Variants, has_type
from draftwood.spec.text.formats import GEMMA_QUOTE

Sink = Callable[[str], None]
VALUE_ENDS = ["\n</parameter>", "</parameter>"]
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Jinja prints them so, and models have learnt it
TYPE_STEPS = 4000  # to find one parameter's types; this runs on the event loop


def pass_xml(cursor: Cursor, sink: Sink, parameters: Schema) -> Read[None]:
    """`<parameter=KEY>` elements, up to `</function>`. Only the schema tells the text "3" from the number."""
    sink("{")
    separator = ""
    while (yield from cursor.take("<parameter=")):
        key = yield from cursor.take_while(lambda char: char not in ">\n")
        if not (yield from cursor.take(">")):
            return
        if (yield from cursor.sees("\n")):
            cursor.at += 1
        sink(f"{separator}{quoted(key)}: ")
        separator, types = ", ", types_of(key, parameters)
        if types == {"string"}:
            yield from _pass_string(cursor, sink, VALUE_ENDS)
        else:
            pieces: list[str] = []
            if (yield from cursor.pass_until(VALUE_ENDS, pieces.append)):
                sink(as_json("".join(pieces), types))
        if not (yield from cursor.take("</parameter>")):
            return
    if (yield from cursor.take("</function>")):
        sink("}")


def pass_gemma(cursor: Cursor, sink: Sink) -> Read[None]:
    """An object like JSON's, but with bare keys, and with strings between `GEMMA_QUOTE`s that have no escapes."""
    brackets: list[str] = []
    last = ""
    while True:
        yield from cursor.take_while(str.isspace)
        char = yield from cursor.peek()
        if (yield from cursor.take(GEMMA_QUOTE)):
            yield from _pass_string(cursor, sink, [GEMMA_QUOTE])
            yield from cursor.take(GEMMA_QUOTE)
        elif char in ("", "<"):  # the call's closing marker came early
            return
        elif char == '"':
            yield from cursor.pass_json(sink)
        elif char in "{}[],:":
            cursor.at += 1
            sink(f"{char} " if char in ",:" else char)
            if char in "{[":
                brackets.append(char)
            elif char in "}]":
                del brackets[-1:]
            if not brackets:
                return
        elif last in ("{", ",") and brackets[-1] == "{":
            sink(quoted((yield from cursor.take_while(lambda char: char not in ":}<")).rstrip()))
        else:
            sink(as_json((yield from cursor.take_while(lambda char: char not in ",}]<")).rstrip(), set()))
        last = char


def types_of(key: str, parameters: Schema) -> set[str]:
    """Empty if the schema does not say."""
    variants = Variants(TYPE_STEPS)
    with suppress(SchemaError):
        for whole in variants.of(parameters, parameters):
            if whole["type"] == "object":
                properties = whole.get("properties")
                declared = isinstance(properties, dict) and key in properties
                schema = whole["properties"][key] if declared else whole.get("additionalProperties")
                if found := variants.of(schema, parameters):
                    return {variant["type"] for variant in found}
    return set()


def as_json(text: str, types: set[str]) -> str:
    """Bare text as a value of another type if it spells one, unless `types` allow it only as a string."""
    spelled = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value: Any = msgspec.json.decode(spelled)
    except (msgspec.DecodeError, RecursionError):
        return quoted(text)
    fits = "string" not in types or any(has_type(value, name) for name in types - {"string"})
    return spelled if fits else quoted(text)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _pass_string(cursor: Cursor, sink: Sink, ends: list[str]) -> Read[None]:
    sink('"')
    if (yield from cursor.pass_until(ends, lambda text: sink(quoted(text)[1:-1]))):
        sink('"')
