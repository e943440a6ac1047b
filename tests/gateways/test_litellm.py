import json

import openai
import pytest

from tests.gateways import programs
from tests.gateways.programs import QUESTION, plain_and_streamed
from tests.server.running import wait_until


@pytest.fixture(scope="module")
def spare():
    with programs.draftwood() as running:
        yield running


@pytest.fixture(scope="module")
def proxy(server, spare, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("litellm"), programs.free_address()
    config = programs.shipped_config("litellm.yaml", folder, {8000: server.url, 8001: spare.url})
    flags = ["--config", config, "--host", "127.0.0.1", "--port", address.split(":")[1]]
    with programs.daemon(folder, f"http://{address}/health/liveliness", "litellm", *flags):
        key = programs.ENVIRONMENT["LITELLM_MASTER_KEY"]
        yield openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, max_retries=0)


def test_usage_logprobs_and_schemas_pass_through(proxy, server):
    schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"maxProperties": 1}}}
    asked = QUESTION | {"max_tokens": 60, "logprobs": True, "response_format": response_format}
    direct, proxied = (client.chat.completions.create(**asked) for client in (server.openai, proxy))
    assert isinstance(json.loads(proxied.choices[0].message.content)["wet"], bool)
    assert proxied.choices[0].logprobs.content == direct.choices[0].logprobs.content
    *_, last = proxy.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert last.usage.total_tokens == proxied.usage.total_tokens == direct.usage.total_tokens


def test_a_long_prompt_is_recognised_as_such_and_takes_no_server_out_of_rotation(proxy):
    for _ in range(4):
        with pytest.raises(openai.BadRequestError, match="ContextWindowExceededError"):
            proxy.chat.completions.create(**QUESTION | {"messages": [{"role": "user", "content": "word " * 600}]})
    assert proxy.chat.completions.create(**QUESTION).choices[0].message.content


def test_no_request_fails_when_one_of_two_servers_is_lost(proxy, server, spare):
    expected, used = plain_and_streamed(server.openai), set()

    def both_were_used():
        used.add(proxy.chat.completions.with_raw_response.create(**QUESTION).headers["x-litellm-model-api-base"])
        return len(used) == 2

    wait_until(both_were_used)
    spare.process.kill()
    for _ in range(5):
        assert plain_and_streamed(proxy) == expected
