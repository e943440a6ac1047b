"""A Responses request, as a chat request."""

from collections.abc import Iterator

import msgspec

from draftwood.server.protocol.base import Json
from draftwood.server.protocol.json_body import convert
from draftwood.server.protocol.responses.bodies import ResponsesBody, TextFormat
from draftwood.server.protocol.responses.items import Placed, chat_messages, conversation
from draftwood.server.protocol.responses.store import ResponseStore
from draftwood.server.protocol.responses.tools import Function, chat_name, chat_tool_choice, functions
from draftwood.server.protocol.translation import ChatRequest, required
from draftwood.spec.errors import RequestError

LOGPROBS = "message.output_text.logprobs"  # the one value of `include` that there is anything to give for


class ResponsesRequest(ChatRequest):
    def __init__(self, body: ResponsesBody, store: ResponseStore) -> None:
        super().__init__(body, messages="input", response_format="text.format", reasoning_effort="reasoning.effort")
        if body.background:
            raise RequestError("background is not supported", "background", "unsupported_parameter")
        self.body, self.items = body, conversation(body, store)
        if body.instructions:
            self.messages.append({"role": "system", "content": body.instructions})
        self.messages += chat_messages(self.items)
        if not self.messages:
            raise RequestError("input must hold at least one message", "input", "missing_required_parameter")

        self.functions: dict[str, Function] = {}  # by the name that the model sees
        for index, tool in enumerate(body.tools):
            for function in functions(tool, f"tools[{index}]"):
                self._offer(function)
        added = {chat_name(function.namespace, function.name): function for function in added_functions(self.items)}
        for name, function in added.items():
            if name not in self.functions:
                self._offer(function)

        self.set(
            max_tokens=body.max_output_tokens,
            tool_choice=chat_tool_choice(body.tool_choice, only_hosted=bool(body.tools) and not self.tools),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning and body.reasoning.effort,
            response_format=body.text and body.text.format and response_format(body.text.format),
            logprobs=LOGPROBS in body.include or body.top_logprobs > 0,
            top_logprobs=body.top_logprobs,
            chat_template_kwargs=body.chat_template_kwargs,
        )

    def _offer(self, function: Function) -> None:
        name = chat_name(function.namespace, function.name)
        self.functions[name] = function
        self.add_tool(function.place, name, function.description, function.parameters, function.tool.strict)


def added_functions(items: list[Placed]) -> Iterator[Function]:
    for place, item in items:
        if item.type == "additional_tools":
            try:
                tools = convert({"tools": item.tools}, ResponsesBody).tools
            except RequestError as error:
                raise RequestError(f"{place}.{error}", f"{place}.{error.field}", error.code) from None
            for index, tool in enumerate(tools):
                yield from functions(tool, f"{place}.tools[{index}]")


def response_format(format: TextFormat) -> Json:
    if format.type != "json_schema":
        return {"type": format.type}
    required(format.schema, "text.format.schema")
    wrapper = msgspec.to_builtins(format)
    return {"type": wrapper.pop("type"), "json_schema": wrapper}
