"""The Responses API's output, through OpenAI's SDK and against its types."""

import json
from itertools import groupby

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.protocol.agents import RESPONSES_TOOL, call, events
from tests.server.scripted import say

PATH = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
BUSY = f"<think>Two cities.</think>Let me look 🌦\u2028.{call(city='Oslo')}{call(city='São Paulo')} Done."


def checked_events(server, **body):
    found = events(server, PATH, input="Hi", **body)
    for event in found:
        EVENT.validate_json(json.dumps(event), strict=True)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return found


def kinds(found):
    return [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in found)]


def without_ids(output):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in output]


def test_a_plain_reply_has_its_text_its_usage_and_the_requests_settings(scripted):
    asked = {"input": "Hi", "instructions": "Be brief.", "metadata": {"run": "7"}, "temperature": 0.5, "model": "alias"}
    reply = Response.model_validate_json(scripted.http.post(PATH, json=asked).content, strict=True)
    assert (reply.status, reply.output_text, reply.model) == ("completed", "Hello there.", "alias")
    assert (reply.instructions, reply.metadata, reply.temperature) == ("Be brief.", {"run": "7"}, 0.5)
    chat = scripted.chat([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]).usage
    usage = reply.usage
    assert (usage.input_tokens, usage.output_tokens) == (chat.prompt_tokens, chat.completion_tokens)
    assert usage.total_tokens == chat.total_tokens


def test_events_come_in_openais_order(scripted):
    message = ["output_item.added", "content_part.added", "output_text.delta", "output_text.done"]
    message += ["content_part.done", "output_item.done"]
    reasoning = [kind.replace("output_text", "reasoning_text") for kind in message]
    function = [
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
    ]
    found = checked_events(scripted, tools=[RESPONSES_TOOL], **say(BUSY))
    assert kinds(found) == ["created", "in_progress", *reasoning, *message, *function, *function, *message, "completed"]
    assert found[0]["response"]["output"] == [] and found[0]["response"]["status"] == "in_progress"
    output = found[-1]["response"]["output"]
    assert [event["item"] for event in found if event["type"] == "response.output_item.done"] == output
    for index, text in enumerate(["Two cities.", "Let me look 🌦\u2028.", '{"city": "Oslo"}', '{"city": "São Paulo"}']):
        deltas = [event for event in found if "delta" in event and event["output_index"] == index]
        assert "".join(event["delta"] for event in deltas) == text
        assert {event["item_id"] for event in deltas} == {output[index]["id"]}
    usage = found[-1]["response"]["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"] / 4


@pytest.mark.parametrize("step", [1, 2, 7, 200])
def test_the_output_is_the_same_streamed_or_not_whatever_a_step_yields(scripted, step):
    plain = scripted.http.post(PATH, json={"input": "Hi", "tools": [RESPONSES_TOOL], **say(BUSY)}).json()
    streamed = checked_events(scripted, tools=[RESPONSES_TOOL], **say(BUSY, step))[-1]["response"]
    assert without_ids(streamed["output"]) == without_ids(plain["output"])
    assert streamed["usage"] == plain["usage"]


def test_the_sdk_finishes_a_streamed_tool_loop(scripted):
    def turn(script, **asked):
        with scripted.openai.responses.stream(
            model="alias", tools=[RESPONSES_TOOL], extra_body=say(script), **asked
        ) as s:
            return s.get_final_response()

    history = [{"role": "user", "content": "Weather in Oslo?"}]
    first = turn(f"<think>Ask.</think>{call(city='Oslo')}", input=history)
    reasoning, asked = first.output
    assert (reasoning.content[0].text, asked.name, asked.arguments) == ("Ask.", "weather", '{"city": "Oslo"}')
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": "Rain"}
    resent = turn("It rains.", input=[*history, *first.output, result])
    chained = turn("It rains.", input=[result], previous_response_id=first.id)
    assert resent.output_text == chained.output_text == "It rains."
    assert resent.usage.input_tokens == chained.usage.input_tokens > first.usage.total_tokens - 10


def test_asking_for_a_summary_gives_the_reasoning_as_one(scripted):
    found = checked_events(scripted, reasoning={"summary": "auto"}, **say("<think>Hm, so.</think>Yes"))
    summary = [f"reasoning_summary_{kind}" for kind in ("part.added", "text.delta", "text.done", "part.done")]
    assert kinds(found)[2:8] == ["output_item.added", *summary, "output_item.done"]
    assert found[-1]["response"]["output"][0]["summary"] == [{"type": "summary_text", "text": "Hm, so."}]


def test_custom_tools_and_namespaces_are_called_as_they_were_declared(scripted):
    tools = [{"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": ".+"}}]
    tools += [{"type": "namespace", "name": "sky", "description": "", "tools": [RESPONSES_TOOL]}]
    script = call("patch", input='*** Begin\n"a"') + call("sky.weather", city="Oslo")
    found = checked_events(scripted, tools=tools, **say(script))
    patch, weather = output = found[-1]["response"]["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", '*** Begin\n"a"')
    assert (weather["type"], weather["namespace"], weather["name"]) == ("function_call", "sky", "weather")
    assert kinds(found)[3:5] == ["custom_tool_call_input.delta", "custom_tool_call_input.done"]
    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in output]
    assert scripted.openai.responses.create(input=[*output, *results], tools=tools).output_text == "Hello there."


def test_the_token_limit_leaves_the_response_and_its_last_item_incomplete(scripted):
    found = checked_events(scripted, max_output_tokens=2, **say("One two three four"))
    response = found[-1]["response"]
    assert (found[-1]["type"], response["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    [item] = response["output"]
    assert (item["status"], item["content"][0]["text"]) == ("incomplete", "One two")


def test_logprobs_cover_the_text(scripted):
    found = checked_events(scripted, include=["message.output_text.logprobs"], top_logprobs=1, **say("One 🌦 two"))
    logprobs = found[-1]["response"]["output"][0]["content"][0]["logprobs"]
    assert b"".join(bytes(entry["bytes"]) for entry in logprobs).decode() == "One 🌦 two"
    assert [entry for event in found if "delta" in event for entry in event["logprobs"]] == logprobs
    assert all(len(entry["top_logprobs"]) == 1 for entry in logprobs)


def test_a_failure_in_mid_stream_is_an_error_event_and_a_failed_response(scripted):
    failing = say("One two three four five", cache_salt="fail")
    *_, error, failed = checked_events(scripted, **failing)
    assert (error["type"], error["message"]) == ("error", "the logits were not finite")
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert scripted.http.get(f"{PATH}/{failed['response']['id']}").status_code == 404
    with pytest.raises(openai.APIError, match="not finite"):
        list(scripted.openai.responses.create(input="Hi", stream=True, extra_body=failing))


def test_a_failure_before_the_first_token_still_opens_the_stream(scripted):
    assert kinds(checked_events(scripted, cache_salt="refuse")) == ["created", "in_progress", "error", "failed"]
