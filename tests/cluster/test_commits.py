from tests.cluster.fleets import processes
from tests.server.moving_hub import NAME, NEW, MovingHub, fingerprint
from tests.server.running import serve, wait_until


def test_a_new_replica_loads_the_commit_that_the_first_did(tmp_path, monkeypatch):
    hub = MovingHub(tmp_path, monkeypatch)
    with serve(NAME, "--draft", "off", "--max-replicas", 2) as server:
        before = fingerprint(server)
        hub.point("main", NEW)
        [replica] = processes(server, ":decode")
        replica.kill()
        server.wait_for_log(r"replica \w+ is ready")
        wait_until(lambda: server.http.get("/health").is_success)
        assert fingerprint(server) == before
