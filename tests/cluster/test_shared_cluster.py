import os
from contextlib import ExitStack

import pytest

from draftwood.server.cluster.launch import start_local_ray
from tests.cluster.fleets import body, stream_all
from tests.server.running import serve, wait_until


@pytest.fixture(scope="module")
def address():
    """A cluster that the server does not own. Servers inherit the environment that keeps Ray on loopback."""
    environment = dict(os.environ)
    yield start_local_ray(cpus=2)
    import ray

    ray.shutdown()
    os.environ.clear()
    os.environ.update(environment)


def test_a_queue_earns_a_replica_and_the_server_tidies_up_after_itself(address, engine_flags, single):
    import ray

    flags = ["--ray-address", address, "--max-replicas", 2, "--requests-per-replica", 2, "--max-num-seqs", 1]
    with serve(*engine_flags, *flags) as server:
        assert ray.available_resources()["CPU"] == 1
        with ExitStack() as clients:
            for number in range(40):
                clients.enter_context(server.post_and_hold("/v1/completions", **body(number, max_tokens=4000)))
            server.wait_for_load(running=1, waiting=39)
            server.wait_for_log(r"replica \w+ is ready")
        server.wait_for_load(0)
        requests = [body(n) for n in range(4)]
        assert stream_all(server, requests) == stream_all(single, requests)
        server.process.terminate()
        assert server.process.wait() == 0
        wait_until(lambda: ray.available_resources().get("CPU") == 2)
