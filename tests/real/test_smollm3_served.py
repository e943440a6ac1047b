"""SmolLM3-3B behind `draftwood serve`, through the OpenAI SDK. `make test-real` runs this."""

import json
import os

import pytest

from tests.server.running import serve
from tests.server.tools.families import tool

pytestmark = pytest.mark.skipif(not os.environ.get("REAL_MODEL_TESTS"), reason="needs REAL_MODEL_TESTS=1")

MODEL = "HuggingFaceTB/SmolLM3-3B"
FLAGS = ["--quantize", "int8", "--threads", 2, "--kv-cache-gb", 0.3]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [tool("get_temperature", CITY, description="The temperature in a city now, in Celsius.")]


def converse(server):
    def ask(messages, **options):
        with server.openai.chat.completions.stream(
            model=MODEL, messages=messages, temperature=0, max_tokens=600, **options
        ) as stream:
            return stream.get_final_completion().choices[0]

    history = [{"role": "user", "content": "How warm is it in Oslo now?"}]
    asked = ask(history, tools=TOOLS, reasoning_effort="none")
    assert asked.message.tool_calls, asked.message
    result = {"role": "tool", "tool_call_id": asked.message.tool_calls[0].id, "content": '{"celsius": 17.5}'}
    told = ask([*history, asked.message.to_dict(), result], tools=TOOLS, reasoning_effort="none")
    question = [{"role": "system", "content": "Think briefly."}, {"role": "user", "content": "What is 6 times 7?"}]
    return {"asked": asked, "told": told, "reasoned": ask(question)}


def text_of(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning_content", None), choice.message.content, calls, choice.finish_reason


@pytest.fixture(scope="module")
def drafted():
    with serve(MODEL, *FLAGS) as server:
        replies = converse(server)
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    print(*map(text_of, replies.values()), sep="\n")
    return replies


def test_it_calls_a_tool_and_uses_the_result(drafted):
    reasoning, _, [(name, arguments)], finish = text_of(drafted["asked"])
    assert (reasoning, name, json.loads(arguments), finish) == (None, "get_temperature", {"city": "Oslo"}, "tool_calls")
    _, content, calls, finish = text_of(drafted["told"])
    assert "17.5" in content and (calls, finish) == ([], "stop")


def test_its_reasoning_comes_apart_from_its_answer(drafted):
    reasoning, content, _, finish = text_of(drafted["reasoned"])
    assert reasoning and "42" in content and finish == "stop"
    assert "think>" not in reasoning + content


def test_the_text_is_the_same_with_the_draft_off(drafted):
    with serve(MODEL, *FLAGS, "--draft", "off") as server:
        plain = converse(server)
    assert list(map(text_of, plain.values())) == list(map(text_of, drafted.values()))
