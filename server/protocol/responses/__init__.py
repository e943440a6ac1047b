"""OpenAI's Responses API."""

from draftwood.server.protocol.api_dialect import ApiDialect, BodyRoute, ResourceRoute, Route
from draftwood.server.protocol.base import Json
from draftwood.server.protocol.input_processor import InputProcessor
from draftwood.server.protocol.responses.bodies import ResponsesBody
from draftwood.server.protocol.responses.reply import ResponsesFormat
from draftwood.server.protocol.responses.request import ResponsesRequest
from draftwood.server.protocol.responses.store import ResponseStore
from draftwood.server.settings import ServerConfig


class Responses(ApiDialect):
    prefix = "/v1/responses"

    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config)
        self._store = ResponseStore(int(config.response_store_mb * 2**20))

    def routes(self) -> list[Route]:
        stored, counting = self.prefix + "/{response_id}", "Count the tokens of a Responses request"
        return [
            BodyRoute(self.prefix, "Answer a chat, as OpenAI's Responses API", ResponsesBody, self._create),
            BodyRoute(f"{self.prefix}/input_tokens", counting, ResponsesBody, self._count_tokens, generates=False),
            ResourceRoute("GET", stored, "A stored response", self._store.response),
            ResourceRoute("DELETE", stored, "Forget a stored response", self._delete),
        ]

    def _create(self, body: ResponsesBody, processor: InputProcessor, model: str) -> ResponsesFormat:
        return ResponsesFormat(ResponsesRequest(body, self._store), processor, model, self._store)

    def _count_tokens(self, body: ResponsesBody, processor: InputProcessor, model: str) -> Json:
        count = ResponsesRequest(body, self._store).count_tokens(processor)
        return {"object": "response.input_tokens", "input_tokens": count}

    def _delete(self, response_id: str) -> Json:
        self._store.delete(response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}
