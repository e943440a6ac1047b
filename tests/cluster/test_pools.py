import pytest

from tests.cluster.fleets import body, processes, stream, stream_all
from tests.server.running import serve

FAILED = "a transfer from the prefill pool failed"


@pytest.fixture(scope="module")
def server(engine_flags):
    with serve(*engine_flags, "--prefill-replicas", 1, "--prefill-min-tokens", 100) as server:
        yield server


def test_pools_give_a_single_servers_text(server, single):
    requests = [body(n, prompt_tokens=length) for n, length in enumerate([20, 100, 128, 333, 1500])]
    assert stream_all(server, requests) == stream_all(single, requests)
    assert server.metric("draftwood:transferred_tokens_total") == 96 + 128 + 320 + 1488
    assert FAILED not in server.log()


def test_a_transfer_is_not_billed_as_a_cache_hit_or_made_twice(server):
    prompt, before = body(9, prompt_tokens=400)["prompt"], server.metric("draftwood:transferred_tokens_total")
    first, second = (server.complete(prompt, max_tokens=1).usage.prompt_tokens_details for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 399)
    assert server.metric("draftwood:transferred_tokens_total") == before + 400


def test_a_reload_reaches_both_pools_and_transfers_go_on(server, single):
    drafts = server.http.post("/draft/reload").json()["replicas"]
    assert ["reloaded" in words for words in drafts.values()] == [True, True]
    request, before = body(10, prompt_tokens=400), server.metric("draftwood:transferred_tokens_total")
    assert stream(server, request) == stream(single, request)
    assert server.metric("draftwood:transferred_tokens_total") == before + 400 and FAILED not in server.log()


def test_an_adapters_prompt_is_transferred_apart_from_the_bases(server, single):
    before = server.metric("draftwood:transferred_tokens_total")
    requests = [body(12, prompt_tokens=160) | {"model": model} for model in (None, "sql")]
    answers = [stream(server, request) for request in requests]
    assert answers == stream_all(single, requests) and answers[0] != answers[1]
    assert server.metric("draftwood:transferred_tokens_total") == before + 2 * 160


def test_a_dead_pool_leaves_prompts_to_be_prefilled_locally(server, single):
    (actor,) = processes(server, ":prefill")
    actor.kill()
    request = body(11, prompt_tokens=300)
    assert stream(server, request) == stream(single, request)
    server.wait_for_log(FAILED)
