"""Anthropic's Messages API."""

from draftwood.server.protocol.anthropic import errors
from draftwood.server.protocol.anthropic.bodies import MessagesBody
from draftwood.server.protocol.anthropic.reply import MessagesFormat
from draftwood.server.protocol.anthropic.request import chat_request
from draftwood.server.protocol.api_dialect import ApiDialect, BodyRoute, Route
from draftwood.server.protocol.base import Json
from draftwood.server.protocol.input_processor import InputProcessor


class Anthropic(ApiDialect):
    prefix = "/v1/messages"
    request_id_header = "request-id"
    error_schema = errors.SCHEMA
    error_body = staticmethod(errors.error_body)

    def routes(self) -> list[Route]:
        counting = "Count the tokens of a Messages request"
        return [
            BodyRoute(self.prefix, "Answer a chat, as Anthropic's Messages API", MessagesBody, MessagesFormat),
            BodyRoute(f"{self.prefix}/count_tokens", counting, MessagesBody, count_tokens, generates=False),
        ]


def count_tokens(body: MessagesBody, processor: InputProcessor, model: str) -> Json:
    return {"input_tokens": chat_request(body).count_tokens(processor)}
