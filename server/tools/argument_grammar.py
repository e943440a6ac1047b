"""Grammars for arguments that are not written as JSON. llguidance still enforces whatever in them is."""

import json
import re
from dataclasses import replace
from typing import Any

from draftwood.server.tools.fields import Constraint, Schema
from draftwood.server.tools.rules import Rules, literal
from draftwood.server.tools.variants import SchemaError, Variants, listed
from draftwood.spec.text.formats import GEMMA_QUOTE

KEY = "/[A-Za-z_][A-Za-z0-9_]*/"  # where the schema names none
ENFORCED = {
    "string": {"type", "enum", "minLength", "maxLength"},
    "array": {"type", "items", "minItems", "maxItems"},
    "object": {"type", "properties", "required", "additionalProperties"},
}
Member = tuple[str, Any, bool]  # a key, its schema, and whether it is required


class ArgumentGrammar:
    """For one tool. Its methods raise `SchemaError`."""

    def __init__(self, rules: Rules, variants: Variants, parameters: Constraint) -> None:
        self._rules, self._variants, self._parameters = rules, variants, parameters
        self._root: Schema = parameters.value
        self._parts: dict[str, str] = {}
        self._names: dict[int, str] = {}  # by the id of a schema, which may refer to itself
        self._undefined: list[Any] = []

    def xml(self) -> str:
        return self._either([self._xml_object(whole) for whole in self._objects()])

    def gemma(self) -> str:
        start = self._either([self._gemma_object(whole) for whole in self._objects()])
        for schema in self._undefined:  # grows as it goes
            choices = [self._gemma_variant(variant) for variant in self._variants.of(schema, self._root)]
            self._rules.define(self._names[id(schema)], self._either(choices))
        return start

    def _objects(self) -> list[Schema]:
        return [whole for whole in self._variants.of(self._root, self._root) if whole["type"] == "object"]

    def _xml_object(self, schema: Schema) -> str:
        elements = []
        for key, value, required in self._members(schema):
            if re.search("[>\n]", key):
                raise SchemaError("this model's format cannot write a key that holds > or a line feed")
            elements.append(self._xml_element(literal(f"<parameter={key}>\n"), value) + ("" if required else "?"))
        if not elements and (other := schema.get("additionalProperties", True)) is not False:
            head = self._rules.rule(rf'"<parameter=" {KEY} ">\n"', name="KEY")
            elements.append(self._xml_element(head, other) + "*")
        return " ".join([*elements, '"</function>"'])

    def _xml_element(self, head: str, schema: Any) -> str:
        values = []
        for variant in self._variants.of(schema, self._root):
            if variant["type"] == "string":
                values.append(self._string(variant, "</parameter>", "\n"))
            elif variant["type"] in ("boolean", "null"):
                allowed = variant.get("enum", [None] if variant["type"] == "null" else [True, False])
                words = [word for value in allowed for word in (json.dumps(value), str(value))]
                values += [literal(f"{word}\n</parameter>") for word in words]
            else:
                values.append(f'{self._json(variant)} GAP? "</parameter>"')
        return self._rules.rule(rf'{head} {self._either(values)} "\n"')

    def _gemma_value(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._rules.declare()
            self._undefined.append(schema)
        return self._names[id(schema)]

    def _gemma_variant(self, schema: Schema) -> str:
        if schema["type"] == "string":
            return f"{self._rules.marker(GEMMA_QUOTE)} {self._string(schema, GEMMA_QUOTE)}"
        if schema["type"] == "object":
            return self._gemma_object(schema)
        if schema["type"] != "array":
            return self._json(schema, white_space="")
        self._check(schema)
        item, (least, most) = self._gemma_value(schema.get("items", True)), bounds(schema, "minItems", "maxItems")
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _gemma_object(self, schema: Schema) -> str:
        """Gemma's template sorts keys, so that is the order which the model knows."""
        members = sorted(self._members(schema), key=lambda member: member[0].lower())
        if not members and (other := schema.get("additionalProperties", True)) is not False:
            pair = f'{KEY} ":" {self._gemma_value(other)}'
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        first = later = '"}"'  # the rest of the object, with no member before it and with one
        quote = self._rules.marker(GEMMA_QUOTE)
        for key, value, required in reversed(members):
            written = literal(key) if re.fullmatch(r"[\w$@.-]+", key) else f"{quote} {literal(key)} {quote}"
            pair = f'{written} ":" {self._gemma_value(value)} {later}'
            first = self._rules.rule(pair if required else f"{pair} | {first}")
            later = self._rules.rule(f'"," {pair}' if required else f'"," {pair} | {later}')
        return f'"{{" {first}'

    def _members(self, schema: Schema) -> list[Member]:
        self._check(schema)
        properties, required = schema.get("properties", {}), listed(schema.get("required"))
        if not isinstance(properties, dict) or not all(isinstance(key, str) for key in required):
            raise SchemaError("properties must be an object, and required a list of keys")
        self._variants.spend(len(properties) + len(required))
        needed = dict.fromkeys(required, schema.get("additionalProperties", True))
        members = properties | {key: value for key, value in needed.items() if key not in properties}
        return [(key, value, key in needed) for key, value in members.items() if value is not False or key in needed]

    def _string(self, schema: Schema, closer: str, before: str = "") -> str:
        self._check(schema)
        if "enum" in schema:
            end = self._rules.marker(before + closer)
            self._variants.spend(sum(map(len, schema["enum"])) // 16)
            if end.startswith('"'):  # one lexeme, so that a value cannot be cut off by another that starts like it
                return self._either([literal(value + before + closer) for value in schema["enum"]])
            return self._either([f"{literal(value)} {end}" for value in schema["enum"]])
        return self._rules.string_until(closer, *bounds(schema, "minLength", "maxLength"), before)

    def _json(self, schema: Schema, white_space: str | None = None) -> str:
        self._check(schema, schema.keys() - {"allOf", "oneOf"})
        schema = {key: value for key, value in schema.items() if key not in ("allOf", "oneOf")}
        if '"$ref"' in (text := json.dumps(schema)):  # its references start from the parameters, which have to be there
            root = {key: value for key, value in self._root.items() if key not in ("$schema", "$id")}
            nested = json.dumps(schema | {"$defs": {"arguments": root}})
            schema = json.loads(nested.replace('"$ref": "#', '"$ref": "#/$defs/arguments'))
        self._variants.spend(len(json.dumps(schema)) // 16)
        if text not in self._parts:
            self._parts[text] = self._rules.part(replace(self._parameters, value=schema, white_space=white_space))
        return self._parts[text]

    def _check(self, schema: Schema, enforced: set[str] | None = None) -> None:
        others = sorted(schema.keys() - (enforced or ENFORCED[schema["type"]]))
        if others and self._parameters.strict:
            raise SchemaError(f"{others[0]} is not supported in this model's format for calls")

    def _either(self, choices: list[str]) -> str:
        if not choices:
            raise SchemaError("no value fits it")
        return f"({' | '.join(choices)})"


def bounds(schema: Schema, low: str, high: str) -> tuple[int, int | None]:
    least, most = schema.get(low, 0), schema.get(high)
    if (
        type(least) is not int
        or not isinstance(most, int | None)
        or not 0 <= least <= (least if most is None else most)
    ):
        raise SchemaError(f"{low} and {high} must be whole numbers, in order")
    return least, most
