"""What every handler needs from a request."""

import asyncio
from typing import Any

from litestar import Request

from draftwood.server.protocol import limits
from draftwood.server.protocol.errors import CLIENT_LEFT, ApiError
from draftwood.server.service import Service

HttpRequest = Request[Any, Any, Any]


def service_of(request: HttpRequest) -> Service:
    return request.app.state.service


async def read_body(request: HttpRequest) -> bytes:
    too_large = ApiError(413, f"The body is over the limit of {limits.MAX_BODY_BYTES} bytes.", code="body_too_large")
    if (request.content_length or 0) > limits.MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    while True:
        try:
            async with asyncio.timeout(limits.CLIENT_STALL_S):
                message: Any = await request.receive()
        except TimeoutError:
            raise ApiError(408, "The body stopped arriving.") from None
        if message["type"] == "http.disconnect":
            raise ApiError(CLIENT_LEFT, "The client left.")
        body += message["body"]
        if len(body) > limits.MAX_BODY_BYTES:
            raise too_large
        if not message["more_body"]:
            return bytes(body)
