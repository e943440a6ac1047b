from contextlib import ExitStack

import openai
import pytest

from tests.server.scripted import say

ENDLESS = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, **say("a", step=1, pause_ms=10)}


def hold(server, stack, count, **body):
    for _ in range(count):
        stack.enter_context(server.post_and_hold("/v1/completions", **ENDLESS, **body))


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_429_and_empties_when_clients_hang_up(scripted, stream):
    with ExitStack() as clients:
        hold(scripted, clients, 8, stream=stream)
        scripted.wait_for_load(running=4, waiting=4)
        assert scripted.metric("vllm:kv_cache_usage_perc") == 0.04
        with pytest.raises(openai.RateLimitError) as caught:
            scripted.chat("Hi", stream=stream)
        assert (caught.value.type, caught.value.response.headers["retry-after"]) == ("rate_limit_error", "1")
        assert scripted.http.get("/health").status_code == 200
    scripted.wait_for_load(running=0)
    assert scripted.chat("Hi").choices[0].finish_reason == "stop"


def test_each_choice_takes_a_place_but_an_idle_server_takes_any_batch(scripted):
    with ExitStack() as clients:
        hold(scripted, clients, 1)
        scripted.wait_for_load(running=1)
        with pytest.raises(openai.RateLimitError):
            scripted.complete(["a", "b"], n=4)
    scripted.wait_for_load(running=0)
    assert len(scripted.complete(["a", "b"], n=20).choices) == 40


def test_a_deadline_ends_a_request_that_runs_or_waits(scripted):
    with pytest.raises(openai.APIError, match="deadline"):
        list(scripted.complete(**ENDLESS, timeout=0.1, stream=True))
    with ExitStack() as clients:
        hold(scripted, clients, 4)
        scripted.wait_for_load(running=4)
        with pytest.raises(openai.APIStatusError) as caught:
            scripted.complete("Hi", timeout=0.1)
        assert (caught.value.status_code, caught.value.code) == (408, "deadline_exceeded")
        scripted.wait_for_load(running=4, waiting=0)
    scripted.wait_for_load(running=0)


def test_a_stop_string_ends_the_request_in_the_engine(scripted):
    assert scripted.complete(**ENDLESS, stop="aa").choices[0].finish_reason == "stop"
    before = scripted.metric("vllm:spec_decode_num_drafts_total")
    scripted.wait_for_load(running=0)
    assert scripted.metric("vllm:spec_decode_num_drafts_total") - before < 4000
