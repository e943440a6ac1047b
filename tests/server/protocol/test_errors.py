import json

import openai
import pytest

from draftwood.server.protocol import limits
from tests.server.openai_schema import validate
from tests.server.scripted import say

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PRIVATE = "my-private-words"
GOOD = {CHAT: {"messages": [{"role": "user", "content": PRIVATE}]}, "/detokenize": {}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_FIELDS = [
    (CHAT, {"temperature": "nan"}, "temperature"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"top_p": 1.5}, "top_p"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_tokens": True}, "max_tokens"),
    (CHAT, {"max_tokens": 10**30}, "max_tokens"),
    (CHAT, {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    (CHAT, {"n": limits.MAX_N + 1}, "n"),
    (CHAT, {"stream": "true"}, "stream"),
    (CHAT, {"stop": ["x"] * (limits.MAX_STOPS + 1)}, "stop"),
    (CHAT, {"stop": "x" * (limits.MAX_STOP_CHARS + 1)}, "stop"),
    (CHAT, {"logit_bias": {PRIVATE: 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"5": 101}}, "logit_bias"),
    (CHAT, {"logit_bias": {"99999999": 1}}, "logit_bias"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": PRIVATE, "content": "x"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "user", "content": "forbidden"}]}, "messages"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"functions": [{"name": "f"}], "tool_choice": "none"}, "functions"),
    (CHAT, {"modalities": ["audio"]}, "modalities[0]"),
    (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    (CHAT, {"cache_salt": "refuse"}, "cache_salt"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": [[1], []]}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt"),
    (COMPLETIONS, {"prompt": [10**30]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * (limits.MAX_CHOICES + 1)}, "prompt"),
    (COMPLETIONS, {"suffix": PRIVATE}, "suffix"),
    (COMPLETIONS, {"best_of": 3}, "best_of"),
    ("/generate", {"prompt": None}, "prompt"),
    ("/generate", {"n": 2}, "n"),
    ("/tokenize", {"prompt": 5}, "prompt"),
    ("/detokenize", {"tokens": [10**9]}, "tokens"),
]


def error_of(reply, status):
    assert reply.status_code == status, reply.text
    assert reply.headers["x-request-id"]
    assert PRIVATE not in reply.text
    return validate(reply.json())["error"]


@pytest.mark.parametrize(("path", "fields", "param"), BAD_FIELDS)
def test_a_bad_field_is_named(scripted, path, fields, param):
    error = error_of(scripted.http.post(path, json=GOOD.get(path, {"prompt": PRIVATE}) | fields), 400)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}",
        b'{"prompt": "a", "metadata": ' + b"[" * limits.MAX_NESTING + b"]" * limits.MAX_NESTING + b"}",
        b"[" * 100_000,
    ],
    ids=lambda raw: str(raw[:40]),
)
def test_a_broken_body_is_a_400(scripted, raw):
    assert error_of(scripted.http.post(COMPLETIONS, content=raw), 400)["type"] == "invalid_request_error"


@pytest.mark.parametrize("words", [9000, 1_000_000])
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_gets_the_words_that_gateways_match(scripted, words, stream):
    body = {"messages": [{"role": "user", "content": PRIVATE + " a" * words}], "stream": stream}
    error = error_of(scripted.http.post(CHAT, json=body), 400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    assert "This model's maximum context length is 8192 tokens" in error["message"]


def test_a_body_that_is_too_large_is_told_the_limit_with_or_without_a_length(scripted):
    raw = json.dumps({"prompt": "a" * limits.MAX_BODY_BYTES}).encode()
    for content in (raw, iter([raw])):
        assert str(limits.MAX_BODY_BYTES) in error_of(scripted.http.post(COMPLETIONS, content=content), 413)["message"]


def test_an_unknown_model_is_told_the_names_served(scripted):
    with pytest.raises(openai.NotFoundError, match="org/name, alias") as caught:
        scripted.openai.chat.completions.create(model="gpt-4", **GOOD[CHAT])
    assert (caught.value.type, caught.value.code) == ("invalid_request_error", "model_not_found")


def test_a_wrong_route_or_method_gets_openais_error_shape(scripted):
    assert "/docs" in error_of(scripted.http.post("/v1/embeddings"), 404)["message"]
    assert "/docs" in error_of(scripted.http.get(CHAT), 405)["message"]


def test_bad_requests_disturb_no_other(scripted):
    text = " word" * 100
    stream = scripted.chat("Hi", stream=True, **say(text, step=1, pause_ms=3))
    for path, fields, _ in BAD_FIELDS:
        assert scripted.http.post(path, json=GOOD.get(path, {"prompt": "a"}) | fields).status_code == 400
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == text
    assert PRIVATE not in scripted.log()
    assert "Traceback" not in scripted.log()
