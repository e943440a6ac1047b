import pytest

from tests.cluster.fleets import body, gone, processes, stream_all
from tests.server.running import serve, wait_until

FOLLOWER, LEADER = "draftwood.spec.parallel.follower", "draftwood.server.engine_client.worker"


@pytest.fixture(scope="module")
def server(engine_flags):
    with serve(*engine_flags, "--tensor-parallel-size", 2) as server:
        yield server


@pytest.mark.parametrize("victim", [FOLLOWER, LEADER])
def test_killing_a_rank_restarts_them_all_and_streams_finish_unchanged(server, victim):
    requests, ranks = (
        [body(n, max_tokens=200) for n in range(3)],
        processes(server, FOLLOWER) + processes(server, LEADER),
    )
    tokens, restarts = (
        server.metric(f"{name}_total") for name in ("vllm:generation_tokens", "draftwood:engine_restarts")
    )

    def kill():
        server.wait_for_load(3)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > tokens + 15)
        processes(server, victim)[0].kill()

    assert stream_all(server, requests, kill) == stream_all(server, requests)
    assert server.metric("draftwood:engine_restarts_total") == restarts + 1
    assert gone(ranks)


def test_no_rank_outlives_the_server_or_listens_beyond_loopback(server):
    members = processes(server, "")
    assert {link.laddr.ip for member in members for link in member.net_connections()} == {"127.0.0.1"}
    server.process.kill()
    wait_until(lambda: gone(members))
