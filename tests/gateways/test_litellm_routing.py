import signal
from contextlib import ExitStack

import openai
import pytest

from tests.gateways import programs
from tests.models import tiny_model
from tests.server.running import serve

EASY = "Hello! What is the capital of France?"
HARD = "Think step by step: implement and debug a distributed database in Python, and explain your reasoning."
CONTEXTS = {"small": 256, "large": 1024}


@pytest.fixture
def servers(tmp_path):
    model = tiny_model(tmp_path / "model", max_position_embeddings=1024)
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(
                serve(model, "--served-model-name", name, "--max-model-len", context, key=programs.KEY)
            )
            for name, context in CONTEXTS.items()
        }


@pytest.fixture
def route(servers, tmp_path):
    """Asks the proxy, and returns the name of the server that answered."""
    address, ports = programs.free_address(), {8000: servers["small"].url, 8001: servers["large"].url}
    config = programs.shipped_config("litellm-routing.yaml", tmp_path, ports)
    flags = ["--config", config, "--host", "127.0.0.1", "--port", address.split(":")[1]]
    key = programs.ENVIRONMENT["LITELLM_MASTER_KEY"]
    proxy = openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, max_retries=0)

    def ask(text, **options):
        messages = [{"role": "user", "content": text}]
        reply = proxy.chat.completions.with_raw_response.create(
            model="auto", messages=messages, max_tokens=4, **options
        )
        base = reply.headers["x-litellm-model-api-base"]
        return next(name for name, server in servers.items() if base.startswith(f"{server.url}/"))

    with programs.daemon(tmp_path, f"http://{address}/health/liveliness", "litellm", *flags):
        yield ask


@pytest.mark.parametrize(("lost", "left"), [("small", "large"), ("large", "small")])
def test_easy_requests_go_to_the_small_model_unless_they_are_long_and_either_model_stands_in(
    route, servers, lost, left
):
    for stream in (False, True):
        assert route(EASY, stream=stream) == "small"
        assert route(HARD, stream=stream) == "large"
        refused = servers["small"].log().count("status=400")
        assert route(EASY + " Hi." * 100, stream=stream) == "large"
        assert servers["small"].log().count("status=400") == refused + 1
    servers[lost].process.send_signal(signal.SIGTERM)
    servers[lost].process.wait(60)
    for stream in (False, True):
        assert [route(EASY, stream=stream), route(HARD, stream=stream)] == [left, left]
