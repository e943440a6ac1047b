"""Compiles one grammar, as a script in a process of its own.

llguidance has no bound on the time or the memory that a schema takes, and cannot be interrupted. The kernel can end a
process at both. This file imports nothing of draftwood's, so that it starts quickly.
"""

import json
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

Schema = dict[str, Any]

# Keywords that narrow a type. llguidance skips those that it lacks, and fails on some values of these.
REFINEMENTS = (
    *("pattern", "format", "patternProperties", "minProperties", "maxProperties"),
    *("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
IN_PLACE = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
LARK_TEXT = re.compile(r'(?:#|//).*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/')  # comments, strings and regular expressions


class Refusal(Exception):
    """Holds the field to blame, and the reason."""


def compile_grammar(frame: str, parts: list[dict[str, Any]], field: str) -> str:
    """`frame` is Lark text that refers to `parts[i]` as `@part<i>`. Each part has a `field`, a `kind` and a `value`."""

    def whole() -> str:
        named = [{"name": f"part{index}", "lark_grammar": to_lark(part)} for index, part in enumerate(parts)]
        return json.dumps({"grammars": [{"lark_grammar": frame}, *named]})

    if not LLMatcher.validate_grammar(grammar := whole()):
        return grammar
    for part in parts:
        if part["kind"] == "json" and part["value"]["x-guidance"]["lenient"]:
            relax(part["value"])
        if error := LLMatcher.validate_grammar(to_lark(part)):
            raise Refusal(part["field"], reason(error, part["kind"]))
    if error := LLMatcher.validate_grammar(grammar := whole()):
        raise Refusal(field, reason(error, "grammar"))
    return grammar


def to_lark(part: dict[str, Any]) -> str:
    kind, value = part["kind"], part["value"]
    if kind == "json":
        return json_grammar(value)
    if kind == "choice":
        return f"start: CHOICE\nCHOICE: {' | '.join(json.dumps(text, ensure_ascii=False) for text in value)}"
    if kind == "regex":
        return f"start: /{regex_to_lark(value)}/"
    if not re.search(r"(?m)^[ \t]*[\w-]+\s*::=", value):
        if re.search(r"\bstop\s*=", LARK_TEXT.sub(" ", value)):  # llguidance would fail in mid-answer
            raise Refusal(part["field"], "stop= takes tokens back, which a stream cannot do; use suffix=")
        return value
    try:
        return gbnf_to_lark(value)
    except Exception:  # the converter raises plain Exception, in words that quote the grammar
        raise Refusal(part["field"], "it is not valid GBNF, or lacks its root or a rule that it uses") from None


def json_grammar(schema: Schema) -> str:
    return f"start: %json {json.dumps(schema)}"


def relax(schema: Schema) -> None:
    """Drop the refinements that fail alone. If the schema still fails, some clash with each other, so drop them all."""
    options = {"x-guidance": schema["x-guidance"]}
    for everything in (False, True):
        if not LLMatcher.validate_grammar(json_grammar(schema)):
            return
        for node in subschemas(schema):
            for keyword in node.keys() & REFINEMENTS:
                value = node[keyword]
                alone = dict.fromkeys(value, True) if isinstance(value, dict) else value
                if everything or LLMatcher.validate_grammar(json_grammar({keyword: alone} | options)):
                    del node[keyword]
                    if keyword == "patternProperties":  # or the keys that it allowed would now be forbidden
                        node.pop("additionalProperties", None)


def subschemas(schema: Schema) -> Iterator[Schema]:
    nodes: list[Any] = [schema]
    for node in nodes:  # grows as it goes
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, dict):
            yield node
            nodes += [node.get(keyword) for keyword in IN_PLACE]
            nodes += [list(named.values()) for keyword in BY_NAME if isinstance(named := node.get(keyword), dict)]


def reason(error: str, kind: str) -> str:
    """llguidance's message, without the lines that quote the caller's text."""
    if found := re.search(r"(?m)^error: (.*)", error):  # from the parser of regular expressions
        return found[1]
    first = error.splitlines()[0].partition(". Enable")[0].partition(" in regex /")[0]
    return (first.rpartition("JSON schema: ")[2] if kind == "json" else first)[:160].rstrip(":")


def main() -> None:
    cpu_s, memory_bytes = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_s, cpu_s))
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    try:
        print(json.dumps({"grammar": compile_grammar(**json.load(sys.stdin))}))
    except Refusal as refusal:
        print(json.dumps({"refusal": refusal.args}))


if __name__ == "__main__":
    main()
