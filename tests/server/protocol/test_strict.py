"""A field that a body accepts is honoured, at any depth. One that it does not know is refused by name."""

import json
import re
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import pytest
from tokenizers.processors import TemplateProcessing

from draftwood.server.http.routes import tokens
from draftwood.server.protocol.api_dialect import BodyRoute
from draftwood.server.protocol.base import Format
from draftwood.server.protocol.bodies import DetokenizeBody, TokenizeBody
from draftwood.server.protocol.errors import ApiError
from draftwood.server.protocol.json_body import convert
from draftwood.server.protocol.strict import Opaque, kinds_by_field
from draftwood.server.tools import rules
from draftwood.spec.errors import RequestError
from tests.server.protocol.agents import ANTHROPIC_TOOL, CHAT_TOOL, PARAMETERS, RESPONSES_TOOL, call
from tests.server.protocol.examples import EXAMPLES, HI, LEAST, SCHEMA, text, turn
from tests.server.protocol.in_process import Routes

ANSWER = f"<think>Hm.</think>Yes, other.<|call|>{call(city='Oslo')}"
SAMPLES = {str: ["other"], int: [1, 2, 0], float: [0.5], bool: [True, False], Any: [1]}
# The fields that change nothing here, each with the reason why that is right.
HARMLESS = {
    "model": "the HTTP layer checks it",
    "Prediction.type": "it has one value",
    "ChatBody.modalities": "it has one value",
    "ResponsesBody.metadata": "the response repeats it",
    "TextConfig.verbosity": "a hint, which the response repeats",
    "SchemaFormat.name": "the response repeats it",
    "ItemReference.id": "test_store.py follows it",
}


@pytest.fixture(scope="module")
def routes():
    routes = Routes()
    service = SimpleNamespace(processor_for=lambda _: routes.processor)
    for path, kind, work in (
        ("/tokenize", TokenizeBody, tokens.to_tokens),
        ("/detokenize", DetokenizeBody, tokens.to_text),
    ):
        routes.routes[path] = BodyRoute(path, "", kind, lambda body, *_, work=work: work(service, body))
    start = [("<|start|>", routes.processor.tokenizer.encode("<|start|>")[0])]
    routes.processor.tokenizer.hf.backend_tokenizer.post_processor = TemplateProcessing("<|start|> $A", None, start)
    return routes


def outcome(routes, path, body):
    """All that the engine and the client would get, but for what is random, or only repeats the request."""
    try:
        reply = routes.prepare(path, **({"seed": 5} if path in LEAST else {}) | body)
    except (RequestError, ApiError) as error:
        return str(error)
    if not isinstance(reply, Format):
        return re.sub(r"resp_\w+", "", str(reply))
    frames = [frame for output in routes.outputs(reply, ANSWER) for frame in reply.frames(output)]
    for frame in frames:
        frame["response"] = [frame.get("response", {}).get(name) for name in ("output", "store")]
    said = json.dumps(frames) + reply.ending(None).decode()
    requests = [replace(choice.request, id="") for choice in reply.choices]
    return requests, re.sub(r'"(\w*id|created)": ?[^,]+', "", said), reply.body.stream, reply.body.timeout


def objects(value, kinds, place="", trail=frozenset()):
    """Each object of a request that has a class, with that class, its place, and the fields that lead to it."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from objects(item, kinds, f"{place}[{index}]", trail)
    elif isinstance(value, dict) and kinds:
        kind = next(kind for kind in kinds if kind.stands_for(value))
        if not issubclass(kind, Opaque):
            yield value, kind, place, trail
            for name, inner in kinds_by_field(kind).items():
                within = f"{place}.{name}".lstrip(".")
                yield from objects(value.get(name), inner, within, trail | {f"{kind.__name__}.{name}"})


def classes(kind):
    return {kind}.union(*(classes(inner) for kinds in kinds_by_field(kind).values() for inner in kinds))


def values(annotation):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return list(arguments)
    if origin is dict:
        return [{"other": "a"}, {"1": 1}, {"name": "other"}]
    if origin in (list, tuple):
        return [[], *([value] for value in values(arguments[0]))]
    if origin:
        return [value for each in (arguments[:1] if origin is Annotated else arguments) for value in values(each)]
    return SAMPLES.get(annotation, [])


def changes_outcome(routes, path, body, holder, name, annotation, before):
    """A value that the body's own schema refuses shows nothing."""
    saved = dict(holder)
    try:
        for holder[name] in [*values(annotation), None]:
            try:
                convert(body, routes.routes[path].body)
            except RequestError:
                continue
            if name == "seed" and holder[name] is None:
                continue
            if outcome(routes, path, body) != before:
                return True
        return False
    finally:
        holder.clear()
        holder |= saved


def test_every_route_with_a_body_has_examples(routes):
    assert {routes.routes[path].body for path in EXAMPLES} == {route.body for route in routes.routes.values()}


@pytest.mark.parametrize("path", EXAMPLES)
def test_every_field_of_a_body_can_change_what_happens(routes, monkeypatch, path):
    monkeypatch.setattr(rules, "compile_grammar", lambda *job: str(job))
    root = routes.routes[path].body
    kinds = [kind for kind in classes(root) if not issubclass(kind, Opaque)]
    unread = {f"{kind.__name__}.{name}" for kind in kinds for name in kind.__struct_fields__ if name not in HARMLESS}
    unread -= HARMLESS.keys()
    for example in EXAMPLES[path]:
        body = json.loads(json.dumps(example))
        before = outcome(routes, path, body)
        assert outcome(routes, path, body) == before
        for holder, kind, _, trail in list(objects(body, [root])):
            for name, annotation in get_type_hints(kind, include_extras=True).items():
                fields = trail | {f"{kind.__name__}.{name}"}
                testable = name in kind.__struct_fields__ and name not in HARMLESS and fields & unread
                if testable and changes_outcome(routes, path, body, holder, name, annotation, before):
                    unread -= fields
    assert sorted(unread) == []


@pytest.mark.parametrize("path", EXAMPLES)
def test_an_unknown_field_is_refused_by_name_in_every_object_unless_it_is_null(routes, path):
    root = routes.routes[path].body
    for example in EXAMPLES[path]:
        body = json.loads(json.dumps(example))
        plain = convert(deepcopy(body), root)
        for holder, kind, place, _ in list(objects(body, [root])):
            holder["typo"] = 0
            with pytest.raises(RequestError, match="not supported") as refusal:
                convert(body, root)
            assert refusal.value.field == f"{place}.typo".lstrip(".")
            holder |= dict.fromkeys(kind.hints - {*kind.__struct_fields__}, "anything") | {"typo": None}
            assert convert(body, root) == plain


@pytest.mark.parametrize(
    ("path", "fields", "blamed"),
    [
        ("responses", {"text": SCHEMA}, "text.type"),
        ("responses", {"text": {"fromat": SCHEMA}}, "text.fromat"),
        ("responses", {"text": {"format": SCHEMA | {"type": "json_object"}}}, "text.format.schema"),
        ("responses", {"tools": [RESPONSES_TOOL | {"type": "fucntion"}]}, "tools[0].type"),
        ("responses", {"tools": [{"type": "mcp", "server_label": "a"}]}, "tools[0].type"),
        ("responses", {"include": ["message.output_text.logprob"]}, "include[0]"),
        ("responses", {"context_management": [{"type": "compaction"}]}, "context_management"),
        ("responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ("responses", {"max_tokens": 3, "max_output_tokens": 4}, "max_tokens"),
        ("messages", {"output_config": SCHEMA}, "output_config.type"),
        ("messages", {"mcp_servers": [{"type": "url", "name": "a"}]}, "mcp_servers"),
        ("messages", {"container": "a"}, "container"),
        ("messages", {"tools": [CHAT_TOOL]}, "tools[0].type"),
        ("messages", {"tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "any", "name": "a"}}, "tool_choice.name"),
        (
            "messages",
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            "context_management.edits[0].type",
        ),
        ("messages", {"stop": "a", "stop_sequences": ["b"]}, "stop"),
        (
            "messages",
            {"messages": [turn("user", {"type": "tool_use", "id": "a", "name": "b"})]},
            "messages[0].content[0].type",
        ),
        ("chat", {"messages": [*HI, {"role": "assistant", "content": "A", "prefix": True}]}, "messages[1].prefix"),
        ("chat", {"response_format": {"type": "json_object", "schema": PARAMETERS}}, "response_format.schema"),
        ("/generate", {"prompt": "Hi", "messages": None, "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        ("/tokenize", {"prompt": "Hi", "messages": None, "tools": [CHAT_TOOL]}, "tools"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(routes, path, fields, blamed):
    with pytest.raises(RequestError, match=re.escape(blamed)) as refusal:
        routes.prepare(path, **{"input" if path == "responses" else "messages": HI} | fields)
    assert refusal.value.field == blamed


def test_a_null_inside_a_schema_and_the_order_of_a_tools_keys_are_kept(routes):
    tool = {"function": {"parameters": {"properties": {"a": {"default": None}}}, "name": "f"}, "type": "function"}
    assert json.dumps([tool]) in routes.prompt("chat", messages=HI, tools=[tool | {"cache_control": {}}])


@pytest.mark.parametrize("system", [str, lambda words: [text(words)]])
def test_only_the_billing_line_is_dropped(routes, system):
    given = system("x-anthropic-billing-header: cc_version=2.1; cch=4a1;\nBe brief.\nBe kind.")
    assert routes.prompt("messages", messages=HI, system=given).startswith("system: Be brief.\nBe kind.<end>")


@pytest.mark.parametrize("kind", ["disabled", "between_tools"])
def test_thinking_is_off_whatever_the_effort(routes, kind):
    prompt = routes.prompt("messages", messages=HI, thinking={"type": kind}, output_config={"effort": "high"})
    assert prompt.endswith("<think></think>") and "high" not in prompt
