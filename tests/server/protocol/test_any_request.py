"""Legal requests at the edges of every range, against the real engine."""

import json
import random

import jsonschema
import pytest

from tests.server.openai_schema import validate

SKY = {
    "type": "object",
    "properties": {"sky": {"enum": ["clear", "grey"]}},
    "required": ["sky"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SKY}} for name in ("look", "paint")]
SKY_FORMAT = {"type": "json_schema", "json_schema": {"name": "sky", "schema": SKY}}
EDGES = {
    "temperature": [0, 5e-324, 1e-40, 1e-5, 1, 100],
    "top_p": [0, 5e-324, 0.5, 1],
    "top_k": [-1, 0, 1, 2**31 - 1],
    "min_p": [0, 5e-324, 1],
    "repetition_penalty": [0.01, 100],
    "frequency_penalty": [-2, 2],
    "presence_penalty": [-2, 2],
    "logit_bias": [{"2": 100}, {"0": 100, "258": -100}, {str(token): -100 for token in range(259)}],
    "stop": ["a", ["\ufffd"], [*"bcdefghij"]],
    "stop_token_ids": [[0], list(range(100)), list(range(259))],
    "min_tokens": [1, 5],
    "ignore_eos": [True],
    "n": [2, 3],
    "priority": [-1000, 1000],
    "prompt_logprobs": [0, 20],
    "prediction": [{"content": ""}, {"content": "aaaa" * 50}],
    "response_format": [{"type": "json_object"}, SKY_FORMAT],
    "skip_special_tokens": [False],
    "include_stop_str_in_output": [True],
    "cache_salt": ["\x00"],
}
ROUTES = {
    "/v1/completions": {
        "prompt": ["a", [0], [258] * 767, ["a", "🦜"]],
        "echo": [False, True],
        "logprobs": [None, 0, 20],
    },
    "/v1/chat/completions": {"messages": [[{"role": "user", "content": ""}]], "logprobs": [False, True]},
}


def text_of(choice):
    part = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or part.get("content") or ""


def test_an_answer_is_the_same_streamed_or_not_and_the_engine_survives(tiny):
    rng, answered = random.Random(0), 0
    for _ in range(120):
        path = rng.choice(list(ROUTES))
        edges = dict(rng.sample(list(EDGES.items()), 6)) | ROUTES[path] | {"max_tokens": [0, 1, 6, 6, 12, 12]}
        body = {name: rng.choice(values) for name, values in edges.items()} | {"seed": rng.randrange(-(2**63), 2**63)}
        reply = tiny.http.post(path, json=body)
        assert reply.status_code in (200, 400), (body, reply.text)
        if reply.status_code == 200:
            *frames, last = tiny.frames(path, **body, stream_options={"include_usage": True})
            pieces = [choice for frame in frames for choice in frame["choices"]]
            for choice in reply.json()["choices"]:
                own = [piece for piece in pieces if piece["index"] == choice["index"]]
                assert "".join(map(text_of, own)) == text_of(choice), body
                assert [piece["finish_reason"] for piece in own if piece["finish_reason"]] == [choice["finish_reason"]]
            assert last["usage"]["completion_tokens"] == reply.json()["usage"]["completion_tokens"]
            answered += 1
    assert answered > 60
    assert tiny.metric("draftwood:engine_restarts_total") == 0


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [("required", {"look", "paint"}), ({"type": "function", "function": {"name": "paint"}}, {"paint"})],
)
def test_tool_choice_is_enforced_on_a_model_that_knows_no_tools(tiny, tool_choice, names):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "tool_choice": tool_choice, "seed": 1}
    body |= {"parallel_tool_calls": False, "reasoning_effort": "none"}
    [choice] = validate(tiny.http.post("/v1/chat/completions", json=body).json())["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"] in names) == ("tool_calls", True)
    jsonschema.validate(json.loads(call["function"]["arguments"]), SKY)
