import json

import pytest

from tests.server.openai_schema import validate
from tests.server.scripted import say

COMPLETIONS = "/v1/completions"


def test_replies_and_frames_have_openais_shape(scripted):
    body = validate(scripted.http.post(COMPLETIONS, json={"prompt": "Hi", "logprobs": 1}).json())
    assert body["choices"][0]["logprobs"] == {
        "tokens": ["Hello", " there", ".", "<|im_end|>"],
        "token_logprobs": [-0.5] * 4,
        "top_logprobs": [{"Hello": -0.5}, {" there": -0.5}, {".": -0.5}, {"<|im_end|>": -0.5}],
        "text_offset": [0, 5, 11, 12],
    }
    frames = scripted.frames(COMPLETIONS, prompt="Hi", logprobs=1, top_k=1, stream_options={"include_usage": True})
    assert [c["logprobs"]["text_offset"] for f in frames for c in validate(f)["choices"]] == [[0], [5], [11], [12]]
    assert frames[-1]["usage"] == body["usage"]


@pytest.mark.parametrize(
    ("prompt", "echoes"),
    [("Hi", ["Hi"]), (["a", "b"], ["a", "b"]), ([19556, 30], ["Hello."]), ([[19556], [665, 30]], ["Hello", " there."])],
)
def test_a_prompt_is_text_or_ids_alone_or_in_a_batch(scripted, prompt, echoes):
    choices = scripted.complete(prompt, echo=True, n=2, **say("!")).choices
    assert [(c.index, c.text) for c in choices] == list(enumerate(f"{echo}!" for echo in echoes for _ in range(2)))


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_of_the_prompt_even_when_the_answer_is_eos(scripted, max_tokens):
    [choice] = scripted.complete(
        [19556, 665], echo=True, logprobs=1, max_tokens=max_tokens, **say("<|im_end|>")
    ).choices
    assert choice.text == "Hello there"
    assert choice.logprobs.token_logprobs == [None, -2.0, -0.5][: 2 + max_tokens]
    assert choice.logprobs.top_logprobs[:2] == [None, {"<|endoftext|>": -1.0, " there": -2.0}]
    assert choice.logprobs.text_offset == [0, 5, 11][: 2 + max_tokens]


def test_prompt_logprobs_come_in_vllms_shape(scripted):
    [choice] = scripted.complete([19556, 665], prompt_logprobs=1).choices
    own = {"logprob": -2.0, "rank": None, "decoded_token": " there"}
    best = {"logprob": -1.0, "rank": 1, "decoded_token": "<|endoftext|>"}
    assert choice.prompt_logprobs == [None, {"665": own, "0": best}]
    chat = scripted.chat("Hi", prompt_logprobs=0)
    assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens


@pytest.mark.parametrize("step", [1, 2, 3, 4, 50])
@pytest.mark.parametrize(
    ("script", "options", "text", "finish", "billed"),
    [
        (" c d e f", {"stop": " d", "max_tokens": 3}, " c", "stop", 2),
        (" c d e f", {"stop": " d", "max_tokens": 2}, " c", "stop", 2),
        ("Hello wonderful world", {"stop": "derful wo"}, "Hello won", "stop", 3),
        ("Hello wonderful world", {"stop": "worlds"}, "Hello wonderful world", "stop", 4),
        ("Hello wonderful world", {"stop": "ful war", "max_tokens": 2}, "Hello wonderful", "length", 2),
        ("one two three", {"stop": [*"ABCDE", "", "hre", "th"]}, "one two ", "stop", 3),
        ("one two three", {"stop": "tw", "include_stop_str_in_output": True}, "one tw", "stop", 2),
        ("a b a b a", {"stop": " b", "min_tokens": 2}, "a b a", "stop", 4),
        ("Hello there.", {"stop_token_ids": [665]}, "Hello", "stop", 2),
        ("a<|im_start|>b", {}, "ab", "stop", 4),
        ("a<|im_start|>b", {"skip_special_tokens": False}, "a<|im_start|>b", "stop", 4),
    ],
)
def test_stops_give_the_same_answer_streamed_or_not(scripted, step, script, options, text, finish, billed):
    body = {"prompt": "a b c d e f a b", **say(script, step), **options}
    whole = scripted.http.post(COMPLETIONS, json=body).json()
    *frames, last = scripted.frames(COMPLETIONS, **body, stream_options={"include_usage": True})
    assert whole["choices"][0]["text"] == "".join(frame["choices"][0]["text"] for frame in frames) == text
    assert whole["choices"][0]["finish_reason"] == frames[-1]["choices"][0]["finish_reason"] == finish
    assert whole["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == billed


@pytest.mark.parametrize("step", [1, 2, 3, 5])
def test_a_character_is_never_split_across_frames(scripted, step):
    text = "🦜🧑‍🚀龘鱻齉" * 3
    pieces = [
        chunk.choices[0].text for chunk in scripted.complete("Hi", stream=True, max_tokens=200, **say(text, step))
    ]
    assert "".join(pieces) == text
    assert len(pieces) > 5


def test_generate_streams_one_line_a_token(scripted):
    reply = scripted.http.post("/generate", json={"prompt": "Hi", "max_tokens": 9, "stream": True, "trace": True})
    lines = [json.loads(line) for line in reply.iter_lines()]
    assert [(line["text"], line["source"], "tree" in line) for line in lines] == [
        ("Hello", "prediction", True),
        (" there", "prediction", False),
        (".", "target", False),
        ("", "target", True),
    ]
    whole = scripted.http.post("/generate", json={"prompt": "Hi"}).json()
    assert (whole["text"], whole["token_ids"]) == ("Hello there.", [line["token_id"] for line in lines])
    assert (whole["finish_reason"], whole["usage"]) == (lines[-1]["finish_reason"], lines[-1]["usage"])


def test_the_tokenizer_routes_round_trip_without_a_model_field(scripted):
    text = "Héllo 🦜<|im_end|>"
    tokenized = scripted.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()
    assert tokenized["count"] == len(tokenized["tokens"]) == scripted.complete(text).usage.prompt_tokens
    assert scripted.http.post("/detokenize", json={"tokens": tokenized["tokens"]}).json() == {"prompt": text}
    assert scripted.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
