"""The API dialects that the server speaks."""

from draftwood.server.protocol import anthropic, responses
from draftwood.server.protocol.api_dialect import ApiDialect, BodyRoute, Route
from draftwood.server.protocol.bodies import ChatBody, CompletionBody, GenerateBody
from draftwood.server.protocol.chat import ChatFormat
from draftwood.server.protocol.completions import CompletionFormat
from draftwood.server.protocol.generate import GenerateFormat


class Native(ApiDialect):
    """OpenAI's chat and completions, and `/generate`. Other dialects translate onto this one's chat."""

    prefix = ""

    def routes(self) -> list[Route]:
        return [
            BodyRoute("/v1/chat/completions", "Answer a chat", ChatBody, ChatFormat),
            BodyRoute("/v1/completions", "Continue or score one or more prompts", CompletionBody, CompletionFormat),
            BodyRoute("/generate", "Generate, with one JSON line a token when streamed", GenerateBody, GenerateFormat),
        ]


DIALECTS: list[type[ApiDialect]] = [
    Native,
    responses.Responses,
    anthropic.Anthropic,
]


def dialect_at(path: str) -> type[ApiDialect]:
    """The one with the longest prefix that holds this path."""
    holding = (dialect for dialect in DIALECTS if f"{path}/".startswith(f"{dialect.prefix}/"))
    return max(holding, key=lambda dialect: len(dialect.prefix), default=Native)
