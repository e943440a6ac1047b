"""One request must not hurt another, whatever it holds."""

import json
import pickle
import random

import pytest

from draftwood.server.protocol import limits
from draftwood.server.protocol.json_body import check_counts
from draftwood.spec.errors import RequestError
from draftwood.spec.text.tokenizer import Tokenizer
from tests.models import byte_tokenizer
from tests.server.protocol.in_process import processor_for, translate

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


def history(*calls):
    return {"messages": [*HI, {"role": "assistant", "tool_calls": list(calls)}]}


CROWDED = {
    "lists": (lambda: {"metadata": [[[[[]]]]] * 760_000}, limits.MAX_CONTAINERS),
    "calls": (lambda: history(*[{"function": {}}] * 330_000), limits.MAX_CONTAINERS),
    "strings": (lambda: {"metadata": [""] * 600_000}, limits.MAX_STRINGS),
    "numbers": (lambda: {"metadata": [0] * 2_100_000}, limits.MAX_VALUES),
    "arguments": (lambda: history({"function": {"name": "f", "arguments": "[]," * 200_000}}), limits.MAX_CONTAINERS),
}


@pytest.mark.parametrize("kind", CROWDED)
def test_a_body_of_too_many_values_is_told_the_limit(scripted, kind):
    fields, limit = CROWDED[kind]
    reply = scripted.http.post(CHAT, content=json.dumps({"messages": HI} | fields(), separators=(",", ":")))
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, "too_many_values")
    assert f"limit of {limit} " in error["message"]


def test_only_brackets_outside_strings_count_as_values():
    rng = random.Random(0)
    for _ in range(20):
        texts = ["".join(rng.choices('[{,\\"a', k=6)) for _ in range(50)]
        at_the_limit = json.dumps([*texts, *[[]] * (limits.MAX_CONTAINERS - 1)]).encode()
        check_counts([at_the_limit])
        with pytest.raises(RequestError, match="arrays and objects"):
            check_counts([at_the_limit, b"{}"])


def test_a_prediction_is_cut_to_the_context_and_sent_once_for_all_choices():
    processor = processor_for(Tokenizer(byte_tokenizer()), max_model_len=8192)
    reply = translate(processor, prompt="a", n=128, prediction={"content": "1234567890" * 60_000})
    requests = [choice.request for choice in reply.choices]
    assert requests[0].prediction == processor.tokenizer.encode("1234567890" * 820)[:8192]
    assert len(pickle.dumps(requests)) < 4 * len(pickle.dumps(requests[:1]))


def test_a_prompt_is_scored_once_for_all_of_its_choices(tiny):
    body = {"prompt": "Scored only once. " * 20, "echo": True, "logprobs": 1, "max_tokens": 2}
    before = tiny.metric("vllm:iteration_tokens_total_sum")
    choices = tiny.complete(**body, n=8, seed=3).choices
    tiny.wait_for_load(0)
    assert 1 <= (tiny.metric("vllm:iteration_tokens_total_sum") - before) / len(body["prompt"]) < 2
    [alone] = tiny.complete(**body, seed=3 + 7).choices
    assert (choices[7].text, choices[7].logprobs) == (alone.text, alone.logprobs)
