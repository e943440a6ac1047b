"""A real model that has never learnt to call tools is made to, through the server and with speculation on."""

import json

import jsonschema

from tests.models import SMALL
from tests.server.running import serve
from tests.server.tools.families import CALLS, template, tool

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "São Paulo"]}, "celsius": {"type": "boolean"}},
    "required": ["city", "celsius"],
    "additionalProperties": False,
}


def test_the_sdk_assembles_the_same_enforced_call_from_a_stream_as_from_a_plain_reply(tmp_path):
    (tmp_path / "hermes.jinja").write_text(template(CALLS["hermes"]))
    flags = ["--chat-template", tmp_path / "hermes.jinja", "--quantize", "int8", "--draft", "lookup", "--tree-rows", 4]
    asked = {
        "model": SMALL,
        "messages": [{"role": "user", "content": "Write a poem about Oslo."}],
        "tools": [tool("time", strict=True), tool("weather", PARAMETERS, strict=True)],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "temperature": 0,
    }
    with serve(SMALL, *flags) as server:
        (plain,) = server.openai.chat.completions.create(**asked).choices
        with server.openai.chat.completions.stream(**asked) as stream:
            (streamed,) = stream.get_final_completion().choices
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    (call,), (streamed_call,) = plain.message.tool_calls, streamed.message.tool_calls
    assert plain.finish_reason == streamed.finish_reason == "tool_calls"
    assert (call.function.name, call.function.arguments) == ("weather", streamed_call.function.arguments)
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
