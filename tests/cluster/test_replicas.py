import ipaddress
from pathlib import Path

import pytest

from tests.cluster.fleets import body, gone, processes, stream_all
from tests.server.running import serve, wait_until

DECODE, ENGINE = ":decode", "engine_client.worker"


@pytest.fixture(scope="module")
def server(engine_flags):
    with serve(*engine_flags, "--replicas", 2) as server:
        yield server


def test_replicas_give_a_single_servers_text_and_their_metrics_are_summed(server, single):
    requests = [body(n) for n in range(8)]
    before = server.metric("vllm:generation_tokens_total")
    assert stream_all(server, requests) == stream_all(single, requests)
    assert server.metric("vllm:generation_tokens_total") == before + 8 * 16
    assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0
    server.wait_for_load(0)


def test_a_shared_prefix_finds_its_replica(server):
    for number in range(20, 26):
        first = body(number, prompt_tokens=300, max_tokens=1)
        server.complete(first["prompt"], max_tokens=1)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
        assert server.complete([*first["prompt"], 5], max_tokens=1).usage.prompt_tokens_details.cached_tokens > 256


def test_a_client_that_leaves_frees_its_replica(server):
    tokens = server.metric("vllm:spec_decode_num_drafts_total")
    with server.post_and_hold("/v1/completions", **body(1, max_tokens=4000), stream=True):
        server.wait_for_load(1)
    server.wait_for_load(0)
    assert server.metric("vllm:spec_decode_num_drafts_total") < tokens + 2000
    assert server.metric("vllm:kv_cache_usage_perc") == 0


def test_an_engines_refusal_reaches_the_client(server):
    broken = {"type": "string", "pattern": "("}
    schema = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": broken}}
    messages = [{"role": "user", "content": "Hi"}]
    reply = server.http.post("/v1/chat/completions", json={"messages": messages, "response_format": schema})
    assert reply.status_code == 400


def test_a_local_ray_keeps_to_loopback(server):
    assert not processes(server, "dashboard.py")
    homes = {word: Path(processes(server, word)[0].environ()["HOME"]) for word in ("gcs_server", ENGINE)}
    assert (homes["gcs_server"] / "ray_bootstrap_config.yaml").exists()  # or Ray would ask cloud metadata addresses
    assert homes[ENGINE] == Path.home()  # where the hub's cache is
    for member in processes(server, ""):
        for link in member.net_connections():
            for end in filter(None, (link.laddr, link.raddr)):
                assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, member.cmdline()


def test_killing_a_replica_under_load_loses_no_request(server, single):
    requests = [body(n, max_tokens=400) for n in range(6)]
    tokens, (victim, _) = server.metric("vllm:generation_tokens_total"), processes(server, DECODE)
    engines = victim.children()

    def kill():
        server.wait_for_load(6)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > tokens + 60)
        victim.kill()

    assert stream_all(server, requests, kill) == stream_all(single, requests)
    assert 1 <= server.log().count("carries on elsewhere") <= 5  # each replica held some
    server.wait_for_log(r"replica \w+ is ready")
    assert gone(engines)
    server.wait_for_load(0)


def test_sigterm_drains_and_leaves_no_process(server):
    members = processes(server, "")

    def stop():
        server.wait_for_load(2)
        server.process.terminate()

    answers = stream_all(server, [body(n, max_tokens=200) for n in range(2)], stop)
    assert [len(logprobs) for _, logprobs in answers] == [200, 200]
    assert server.process.wait() == 0
    wait_until(lambda: gone(members))


def test_a_wrong_model_is_one_line(tmp_path, engine_flags):
    with serve(engine_flags[0], "--draft", tmp_path, "--replicas", 2, wait=False) as server:
        assert server.process.wait() == 1
        assert server.log().splitlines()[-1].startswith("draftwood: ")
        assert "Traceback" not in server.log()
