"""The routes that generate. Each is a body and a format around the same path."""

from typing import Any

from litestar import post
from litestar.types import ASGIApp

from draftwood.server.http.responses import Answer
from draftwood.server.http.routes.reading import HttpRequest, prepare, read_json, service_of
from draftwood.server.protocol.base import Format
from draftwood.server.protocol.bodies import ChatBody, CompletionBody, GenerateBody, Generation
from draftwood.server.protocol.chat import ChatFormat
from draftwood.server.protocol.completions import CompletionFormat
from draftwood.server.protocol.generate import GenerateFormat


@post("/v1/chat/completions", summary="Answer a chat", opt={"body": ChatBody})
async def chat(request: HttpRequest) -> ASGIApp:
    return await answer(request, ChatBody, ChatFormat)


@post("/v1/completions", summary="Continue or score one or more prompts", opt={"body": CompletionBody})
async def completions(request: HttpRequest) -> ASGIApp:
    return await answer(request, CompletionBody, CompletionFormat)


@post("/generate", summary="Generate, with one JSON line a token when streamed", opt={"body": GenerateBody})
async def generate(request: HttpRequest) -> ASGIApp:
    return await answer(request, GenerateBody, GenerateFormat)


async def answer(request: HttpRequest, kind: type[Generation], format: type[Format[Any]]) -> Answer:
    service = service_of(request)
    body = await read_json(request, kind)
    service.check_room()  # before the work of tokenizing: under overload, a refusal must be cheap
    name = service.name_for(body.model)
    return Answer(service, await prepare(request, lambda: format(body, service.processor, name)))


HANDLERS = [chat, completions, generate]
