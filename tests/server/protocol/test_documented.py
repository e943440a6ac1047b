"""The lists in docs/api.md and docs/agents.md are those of the code."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

from draftwood import LLM, Completion
from draftwood.completion import NOT_OPTIONS, PromptBody
from draftwood.server.protocol import bodies, limits
from draftwood.server.protocol.anthropic import MessagesBody
from draftwood.server.protocol.responses import ResponsesBody
from draftwood.spec.outputs import SOURCES
from tests.server.protocol.test_strict import classes

ROOT = Path(__file__).parents[3]
API = (ROOT / "docs/api.md").read_text()
PAGES = API + (ROOT / "docs/agents.md").read_text()


def listed(heading, column=1):
    """The code spans in one column of the first table with this heading."""
    rows = re.search(rf"(?m)^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGES)[1].splitlines()
    return [span for row in rows for span in re.findall("`(.+?)`", row.split("|")[column])]


def fields(kind, less=bodies.Generation):
    return set(kind.__struct_fields__) - set(less.__struct_fields__ if less else ())


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("On every route that generates", fields(bodies.Generation, None)),
        ("On both OpenAI routes", fields(bodies.OpenAIBody)),
        ("Chat", fields(bodies.ChatBody, bodies.OpenAIBody)),
        ("Completions", fields(bodies.CompletionBody, bodies.OpenAIBody)),
        ("`/generate`", fields(bodies.GenerateBody)),
        ("`/tokenize`", fields(bodies.TokenizeBody, bodies.Body)),
        ("Responses", fields(ResponsesBody)),
        ("Messages", fields(MessagesBody) | {"max_tokens"}),
        ("Options", (fields(PromptBody) | fields(bodies.ChatBody)) - NOT_OPTIONS | {"model"}),
        (
            "Completion",
            {f.name for f in dataclasses.fields(Completion)}
            | {n for n, v in vars(Completion).items() if isinstance(v, property)},
        ),
    ],
)
def test_a_table_of_fields_lists_them_all_and_no_others(heading, names):
    assert set(listed(heading)) == names


def test_every_route_is_listed(scripted):
    paths = {span.split()[-1] for span in listed("Route") if "/" in span}
    assert paths == scripted.http.get("/openapi.json").json()["paths"].keys()


def test_every_hint_is_listed():
    kinds = classes(bodies.ChatBody) | classes(ResponsesBody) | classes(MessagesBody)
    repeats = {"parameters", "strict", "format", "role", "namespace", "type"}  # of what the request says elsewhere
    assert {hint for kind in kinds for hint in kind.hints} - repeats <= set(listed("In", 2))


def test_the_limits_on_expansion_are_listed():
    assert f"| {limits.MAX_CHOICE_TOKENS:,} |" in API and f"| {limits.MAX_REPLY_LOGPROBS:,}." in API
    assert f"| {limits.MAX_EXPANDED_CHARS >> 20} MiB each |" in API


def test_every_source_is_listed():
    assert set(listed("Source")) == set(SOURCES)


def test_every_method_of_llm_is_listed():
    constructor, *methods = listed("Python")
    assert {call.partition("(")[0] for call in methods} == {name for name in vars(LLM) if not name.startswith("_")}
    assert re.findall(r"[(, *](\w+)(?=[=,)])", constructor.replace("=None", "=").replace("=False", "=")) == list(
        inspect.signature(LLM).parameters
    )
