"""Check a body against OpenAI's definitions: the SDK's types, and the OpenAPI file if $OPENAI_OPENAPI names it."""

import json
import os
from functools import cache
from pathlib import Path

import jsonschema
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

KINDS = {
    "chat.completion": (ChatCompletion, "CreateChatCompletionResponse"),
    "chat.completion.chunk": (ChatCompletionChunk, "CreateChatCompletionStreamResponse"),
    "text_completion": (Completion, "CreateCompletionResponse"),
    "model": (Model, "Model"),
    "error": (ErrorObject, "Error"),
}


def validate(body):
    value = body.get("error", body)
    sdk_type, name = KINDS["error" if "error" in body else body["object"]]
    if sdk_type is Completion:
        # OpenAI's own streams send null until the last frame, though its definitions have no room for that.
        value = value | {"choices": [c | {"finish_reason": c["finish_reason"] or "stop"} for c in value["choices"]]}
    sdk_type.model_validate_json(json.dumps(value), strict=True)
    if components := load_components():
        jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", **components}).validate(value)
    return body


@cache
def load_components():
    def allow_null(node):
        """The file mixes OpenAPI 3.0's `nullable` into 3.1."""
        return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node

    path = os.environ.get("OPENAI_OPENAPI")
    return path and {"components": json.loads(Path(path).read_bytes(), object_hook=allow_null)["components"]}
