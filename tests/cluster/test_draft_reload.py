import shutil
from pathlib import Path

from tests.adapters import adapt
from tests.cluster.fleets import body, processes, stream, stream_all
from tests.server.running import serve, wait_until


def test_a_reload_reaches_every_replica_and_says_which_failed(engine_flags, single, tmp_path):
    def reload():
        reply = server.http.post("/draft/reload")
        return reply.status_code, reply.json()

    def drafts():
        return server.http.get("/draft").json()["replicas"]

    model, _, head, *flags = engine_flags
    weights = Path(shutil.copytree(head, tmp_path / "draft"), "head.safetensors")
    good, requests = weights.read_bytes(), [body(n, max_tokens=100) for n in range(4)]
    adapt(model, tmp_path / "adapter")
    flags += ["--replicas", 2, "--log-level", "debug", "--lora-modules", f"tuned={tmp_path / 'adapter'}"]
    with serve(model, "--draft", weights.parent, *flags) as server:
        tuned = stream(server, body(0) | {"model": "tuned"})
        assert tuned != stream(server, body(0))
        weights.write_bytes(good[:100])
        status, reply = reload()
        assert (status, reply["error"]["code"]) == (409, "draft_not_replaced") and "head.safetensors" in str(reply)
        assert ["reloaded" in words for words in drafts().values()] == [False, False]

        # A replica that starts now serves without the draft.
        (victim, _), first = processes(server, ":decode"), drafts().keys()
        victim.kill()
        new = server.wait_for_log(r"replica (\w+) is ready \(draft: lookup, since .*head.safetensors")[1]
        assert new not in first
        wait_until(lambda: len(drafts()) == 2)

        # One that does not answer is named, and catches up when it is back.
        weights.write_bytes(good)
        frozen = min(processes(server, ":decode"), key=lambda process: process.create_time())
        frozen.suspend()
        status, reply = reload()
        frozen.resume()
        assert (status, reply["error"]["code"]) == (409, "draft_partly_replaced")
        assert reply["error"]["message"].startswith("1 of 2 replicas took") and new not in reply["error"]["message"]
        wait_until(lambda: ["reloaded" in (words or "") for words in drafts().values()] == [True, True])

        statuses = []
        assert stream_all(server, requests, lambda: statuses.append(reload()[0])) == stream_all(single, requests)
        assert statuses == [200] and "reloaded" in server.http.get("/draft").json()["draft"]
        assert stream_all(server, [body(0) | {"model": "tuned"}] * 4) == [tuned] * 4
        assert "DEBUG the engine's process" in server.log()
