"""What registering a dialect brings: routes, documents, errors in its own shape, keep-alives, limits and metrics."""

import socket
from contextlib import ExitStack, suppress

import httpx
import jsonschema
import pytest
from anthropic.types import ErrorResponse

from draftwood.server.protocol.limits import MAX_BODY_BYTES
from tests.server import scripted as scripted_engine
from tests.server.conftest import TEMPLATE
from tests.server.protocol import toy_dialect
from tests.server.protocol.agents import anthropic_client, events
from tests.server.running import serve, wait_until
from tests.server.scripted import say

ASKED = {
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8000},
    "/toy/ask": {"question": "Hi"},
}
ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    405: "invalid_request_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
ENDLESS = {"ignore_eos": True, **say("a", step=1, pause_ms=10)}


def is_live(server):
    assert server.process.poll() is None, server.log()
    with suppress(httpx.TransportError):
        return server.http.get("/health/live").is_success


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With one place, no store, and what each route said while the model loaded."""
    gate = tmp_path_factory.mktemp("gate") / "gate"
    gate.write_text("wait")
    flags = ["--chat-template", TEMPLATE, "--max-num-seqs", 1, "--max-queue", 0, "--response-store-mb", 0]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv(scripted_engine.GATE_VARIABLE, str(gate))
        running = serve(
            scripted_engine.MODEL, *flags, "--port", port, key="secret", command=toy_dialect.COMMAND, wait=False
        )
        server = stack.enter_context(running)
        patch.undo()
        server.connect(f"http://127.0.0.1:{port}")
        wait_until(lambda: is_live(server))
        server.while_loading = {path: server.http.post(path, json=body) for path, body in ASKED.items()}
        gate.write_text("go")
        wait_until(lambda: server.http.get("/health").is_success)
        yield server


@pytest.mark.parametrize("path", ASKED)
def test_every_error_under_a_dialects_path_has_its_shape(server, path):
    post, body = server.http.post, ASKED[path]
    with server.post_and_hold(path, **body, **ENDLESS):
        server.wait_for_load(running=1)
        replies = [(429, post(path, json=body))]
    server.wait_for_load(running=0)
    replies += [
        (400, post(path, content=b"{")),
        (400, post(path, json=body | {"temperature": "hot"})),
        (401, post(path, json=body, headers={"authorization": "", "x-api-key": "wrong"})),
        (404, post(path, json=body | {"model": "other"})),
        (404, post(f"{path}/no/such/route")),
        (405, server.http.put(path)),
        (408, post(path, json=body | ENDLESS | {"timeout": 0.05})),
        (413, post(path, content=b" " * (MAX_BODY_BYTES + 1))),
        (503, server.while_loading[path]),
    ]
    documented = server.http.get("/openapi.json").json()["paths"][path]["post"]["responses"]["default"]
    for status, reply in replies:
        assert reply.status_code == status, reply.text
        jsonschema.validate(reply.json(), documented["content"]["application/json"]["schema"])
        if path == "/v1/messages":
            assert reply.json()["error"]["type"] == ANTHROPIC_TYPES[status] and reply.headers["request-id"]
            if status != 413:  # which the API sends, though its SDK has no type for it
                ErrorResponse.model_validate(reply.json(), strict=True)
        else:
            assert set(reply.json()) == ({"type", "why"} if path == "/toy/ask" else {"error"})


def test_a_path_that_only_begins_like_a_dialects_is_not_its_own(server):
    assert set(server.http.get("/v1/messages2").json()) == {"error"}


@pytest.mark.parametrize("path", ASKED)
def test_a_dialect_is_counted_in_the_metrics_and_shown_on_the_docs_page(server, path):
    names = ("vllm:request_success_total", "vllm:generation_tokens_total")
    before = [server.metric(name) for name in names]
    assert "Hello there." in server.http.post(path, json=ASKED[path]).text
    wait_until(lambda: [server.metric(name) for name in names] == [before[0] + 1, before[1] + 4])
    assert f"POST {path}</h2>" in server.http.get("/docs").text


def test_a_new_dialect_streams(server):
    found = events(server, "/toy/ask", question="Hi", **say("<think>Hm</think>Yes", pause_ms=100))
    assert {kind: "".join(e["text"] for e in found if e["type"] == kind) for kind in ("reasoning", "text")} == {
        "reasoning": "Hm",
        "text": "Yes",
    }


def test_silent_streams_are_kept_alive_in_ways_that_the_sdks_take(server):
    slow = say("One two three four", step=2, pause_ms=100)
    assert events(server, "/v1/messages", **ASKED["/v1/messages"], **slow)[0] == {"type": "ping"}
    with anthropic_client(server).messages.stream(model="", **ASKED["/v1/messages"], extra_body=slow) as stream:
        assert stream.get_final_text() == "One two three four"

    text = server.http.post("/v1/responses", json={"input": "Hi", "stream": True, **slow}).text
    waiting, _, answering = text.partition("response.output_item.added")
    assert waiting.count("event: response.created") == 1 and waiting.count("event: response.in_progress") > 1
    assert ": keep-alive\n\n" in answering and "response.in_progress" not in answering
    with server.openai.responses.stream(model="", input="Hi", extra_body=slow) as stream:
        assert stream.get_final_response().output_text == "One two three four"

    assert len(server.frames("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], **slow)) == 3


def test_a_server_with_no_store_says_that_it_kept_nothing(server):
    reply = server.http.post("/v1/responses", json={"input": "Hi"}).json()
    assert reply["store"] is False
    assert server.http.get(f"/v1/responses/{reply['id']}").status_code == 404
