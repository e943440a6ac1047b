import json
import re

import pytest

from draftwood.server.protocol.neutral import DEFAULTS, HINTS
from tests.server.openai_schema import validate
from tests.server.protocol.test_any_request import SKY
from tests.server.scripted import MAX_MODEL_LEN, say

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
ROUTES = {CHAT: {"messages": HI}, COMPLETIONS: {"prompt": "Hi"}, "/generate": {"prompt": "Hi"}}
FUNCTIONS = [{"name": "look", "parameters": SKY}]
SKIES = r'\{\s*"sky"\s*:\s*"(clear|grey)"\s*\}'


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", ["yes", 'say "no"', "né\n"], 'yes|say "no"|né\n'),
        ("regex", r"[a-c]{2}/\.[0-9]", r"[a-c]{2}/\.[0-9]"),
        ("json", SKY, SKIES),
        ("json", json.dumps(SKY), SKIES),
        ("grammar", 'root ::= "x=" digit digit\ndigit ::= [0-9]', "x=[0-9]{2}"),
        ("grammar", 'start: "[stop=" /[0-9]stop=/  # stop=', r"\[stop=[0-9]stop="),
    ],
)
def test_structured_outputs_and_guided_fields_hold_a_random_model_to_them(tiny, kind, value, pattern):
    for seed, fields in enumerate([{"structured_outputs": {kind: value}}, {f"guided_{kind}": value}]):
        options = {"seed": seed, "max_tokens": 300, **fields}
        assert re.fullmatch(pattern, tiny.complete("Hi", **options).choices[0].text)
        assert re.fullmatch(pattern, tiny.chat("Hi", reasoning_effort="none", **options).choices[0].message.content)


def test_white_space_in_json_can_be_ruled_out(tiny):
    fields = {"json": SKY, "disable_any_whitespace": True}
    choices = tiny.complete("Hi", n=4, seed=0, max_tokens=50, structured_outputs=fields).choices
    assert {choice.text for choice in choices} <= {'{"sky": "clear"}', '{"sky": "grey"}'}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"guided_regex": "(a"}, "guided_regex", "unclosed group"),
        ({"guided_json": "{"}, "guided_json", "not valid JSON"),
        ({"guided_json": "[]"}, "guided_json", "JSON object"),
        ({"guided_json": '{"items":' * 900 + "{}" + "}" * 900}, "guided_json", "levels deep"),
        ({"guided_grammar": "root ::= absent"}, "guided_grammar", "GBNF"),
        ({"guided_grammar": 'start: name "b"\nname[lazy, stop = "x"]: /a*/'}, "guided_grammar", "suffix="),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "length"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex", "cannot be used with"),
        ({"bad_words": [""]}, "bad_words", "empty"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ({"length_penalty": 2}, "length_penalty", "except as 1"),
        ({"echo": True}, "echo", "except as false"),
        ({"use_beam_search": 0}, "use_beam_search", "not supported"),
        ({"allowed_token_ids": [1]}, "allowed_token_ids", "not supported"),
        ({"function_call": {"name": "look"}}, "function_call", "needs functions"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(scripted, fields, param, words):
    reply = scripted.http.post(CHAT, json={"messages": HI, **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", ROUTES)
def test_hints_and_fields_at_their_defaults_change_nothing(scripted, path):
    fields = DEFAULTS | dict.fromkeys(HINTS, "low") | {"length_penalty": 1.0, "cache_prompt": True}
    if path == COMPLETIONS:
        del fields["logprobs"]  # a count there
    reply = scripted.http.post(path, json=ROUTES[path] | fields)
    assert reply.status_code == 200 and '"Hello there."' in reply.text, reply.text


def test_a_bad_word_is_banned_with_and_without_a_space_before_it(tiny):
    [x], [y] = (tiny.http.post("/tokenize", json={"prompt": text}).json()["tokens"] for text in "xy")
    options = {"logit_bias": {x: 100, y: 50}, "temperature": 0, "max_tokens": 4}
    assert tiny.complete("a ", bad_words=[" xx"], **options).choices[0].text == "xyxy"


def test_a_prompt_can_be_cut_from_either_side_or_to_what_fits(scripted):
    def echo(**options):
        return scripted.complete("one two three", echo=True, truncate_prompt_tokens=2, **say("!"), **options)

    assert echo().choices[0].text == " two three!"
    assert echo(truncation_side="right").choices[0].text == "one two!"
    usage = scripted.chat(" a" * 20_000, truncate_prompt_tokens=-1, max_tokens=10).usage
    assert usage.prompt_tokens == MAX_MODEL_LEN - 10


def test_the_older_functions_are_called_streamed_and_sent_back(scripted):
    script = say('<tool_call>{"name": "look", "arguments": {"sky": "grey"}}</tool_call>', functions=FUNCTIONS)
    [choice] = validate(scripted.http.post(CHAT, json={"messages": HI, **script}).json())["choices"]
    call = {"name": "look", "arguments": '{"sky": "grey"}'}
    assert (choice["message"]["function_call"], choice["finish_reason"]) == (call, "function_call")
    with scripted.openai.chat.completions.stream(model="alias", messages=HI, extra_body=script) as stream:
        assert stream.get_final_completion().choices[0].message.function_call.to_dict() == call
    history = [*HI, choice["message"], {"role": "function", "name": "look", "content": "Done."}]
    tokens = scripted.http.post("/tokenize", json={"messages": history}).json()["tokens"]
    prompt = scripted.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert '{"sky": "grey"}}\n</tool_call><|im_end|>\n<|im_start|>tool\nDone.' in prompt


def test_a_named_function_is_enforced(tiny):
    options = {"functions": FUNCTIONS, "function_call": {"name": "look"}, "reasoning_effort": "none", "seed": 1}
    assert re.fullmatch(SKIES, tiny.chat("Hi", **options).choices[0].message.function_call.arguments)
