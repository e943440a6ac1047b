"""Stages, replicas and a prefill pool on two hosts, with a network between them."""

import secrets
import shutil
import socket
import time
from functools import partial

import pytest

from tests.cluster.fleets import body, stream_all
from tests.cluster.hosts import network
from tests.server.running import serve, wait_until

DELAY_MS = 2
LONG = [body(n, max_tokens=400) for n in range(3)]
MIXED = [body(n, prompt_tokens=length) for n, length in enumerate([20, 100, 333, 700])]


@pytest.fixture(scope="module")
def expected(single):
    return {"long": stream_all(single, LONG), "mixed": stream_all(single, MIXED)}


@pytest.fixture(scope="module")
def net(expected, request):
    """Its parameter is how many of its health checks Ray lets a host fail."""
    with network(2) as net, net.hosts[0].entered(), pytest.MonkeyPatch.context() as patch:
        if shutil.which("wirefilter"):
            net.delay(net.hosts[1], DELAY_MS)
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        if checks := getattr(request, "param", None):
            patch.setenv("RAY_health_check_failure_threshold", str(checks))
        net.address = net.start_ray(cpus=2)
        yield net


def cut(net):
    with net.cut(net.hosts[1]):
        time.sleep(30)


def in_mid_stream(server, act):
    tokens = server.metric("vllm:generation_tokens_total")

    def meanwhile():
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > tokens + 15)
        act()
        assert server.metric("vllm:generation_tokens_total") < tokens + 1200, "the streams had ended"

    return stream_all(server, LONG, meanwhile)


def stop(server):
    server.process.terminate()
    assert server.process.wait() == 0


@pytest.mark.skipif(not shutil.which("wirefilter"), reason="needs vde-switch and vde-wirefilter")
def test_the_link_between_the_hosts_has_its_delay(net):
    start_s = time.perf_counter()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((net.hosts[1].address, 9))
    assert time.perf_counter() - start_s >= 2 * DELAY_MS / 1000


def test_a_prefill_pool_of_stages_hands_over_every_stages_pages(net, engine_flags, expected):
    flags = ["-pp", 2, "--prefill-replicas", 1, "--prefill-min-tokens", 100, "--ray-address", net.address]
    with serve(*engine_flags, *flags) as server:
        assert stream_all(server, MIXED) == expected["mixed"]
        assert server.metric("draftwood:transferred_tokens_total") == 96 + 320 + 688
        stop(server)


def test_streams_of_a_replica_on_another_host_carry_on_when_it_dies(net, engine_flags, expected):
    with serve(*engine_flags, "--replicas", 2, "--threads", 2, "--ray-address", net.address) as server:
        wait_until(lambda: len(server.http.get("/draft").json()["replicas"]) == 2)
        [replica] = net.hosts[1].processes(":decode")
        assert in_mid_stream(server, replica.kill) == expected["long"]
        stop(server)


def test_stages_outlive_a_kill_and_a_cut_link(net, engine_flags, expected):
    """It is the last on these hosts, since Ray gives the far one up for good."""
    far = net.hosts[1]
    with serve(*engine_flags, "-pp", 2, "--ray-address", net.address) as server:
        assert stream_all(server, MIXED) == expected["mixed"]
        [stage] = [process for host in net.hosts for process in host.processes("StageActor")]
        assert len(far.processes("StageActor") + far.processes("engine_client.worker")) == 1  # one stage on each
        assert in_mid_stream(server, stage.kill) == expected["long"]
        assert server.metric("draftwood:engine_restarts_total") == 1
        assert in_mid_stream(server, partial(cut, net)) == expected["long"]
        stop(server)
    wait_until(lambda: not any(host.processes("StageActor") for host in net.hosts))


@pytest.mark.parametrize("net", [20], indirect=True)
def test_a_more_patient_ray_keeps_its_host_through_a_cut(net, engine_flags, expected):
    with serve(*engine_flags, "-pp", 2, "--ray-address", net.address) as server:
        assert in_mid_stream(server, partial(cut, net)) == expected["long"]
        assert server.metric("draftwood:engine_restarts_total") == 0
        stop(server)
