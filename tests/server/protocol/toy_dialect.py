"""A whole API dialect in one file, as docs/extending.md describes, and a server that registers it."""

import sys

from draftwood.server.protocol.api_dialect import TEXT, ApiDialect, BodyRoute, object_schema
from draftwood.server.protocol.bodies import Generation
from draftwood.server.protocol.translation import ChatRequest, Translation

COMMAND = [sys.executable, "-c", "from tests.server.protocol.toy_dialect import main; main()"]


class Question(Generation, kw_only=True):
    question: str


class Answer(Translation):
    def __init__(self, body, processor, model):
        request = ChatRequest(body, messages="question")
        request.messages.append({"role": "user", "content": body.question})
        super().__init__(request, processor, model)

    def on_text(self, part, text, logprobs):
        return [{"type": part.kind, "text": text}]

    def on_error(self, error):
        return [Toy.error_body(error)]

    def reply(self):
        return {"answer": "".join(part.text for part in self.parts)}


class Toy(ApiDialect):
    prefix = "/toy"
    error_schema = object_schema(type=TEXT, why=TEXT)

    def routes(self):
        return [BodyRoute("/toy/ask", "Answer a question", Question, Answer)]

    @staticmethod
    def error_body(error):
        return {"type": "trouble", "why": error.message}


def main():
    """Over the scripted engine, with keep-alives that a test can wait for."""
    from draftwood.server.http import responses
    from draftwood.server.protocol.dialects import DIALECTS
    from tests.server import scripted

    DIALECTS.append(Toy)
    responses.KEEP_ALIVE_S = 0.01
    scripted.main()
