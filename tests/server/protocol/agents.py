"""What the tests of the Responses and Messages APIs share."""

import json

import anthropic

from tests.server.running import PATIENCE_S

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": PARAMETERS}
CHAT_TOOL = {"type": "function", "function": WEATHER}
RESPONSES_TOOL = {"type": "function", **WEATHER}
ANTHROPIC_TOOL = {"name": "weather", "description": "Today's weather.", "input_schema": PARAMETERS}


def call(name="weather", **arguments):
    """As the model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def anthropic_client(server, **options):
    return anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0, timeout=PATIENCE_S, **options)


def events(server, path, **body):
    """A stream's events, checked byte for byte against the framing that clients rely on."""
    reply = server.http.post(path, json=body | {"stream": True})
    assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream"), reply.text
    *frames, rest = reply.text.split("\n\n")
    assert rest == ""
    found = []
    for frame in frames:
        if not frame.startswith(":"):
            name, data = frame.splitlines()
            found.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {found[-1]['type']}"
    return found


def chat_prompt_tokens(server, messages, **fields):
    return server.http.post("/tokenize", json={"messages": messages, **fields}).json()["count"]
