"""What every handler needs from a request."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from litestar import Request

from draftwood.server.http.body import decode_body, too_large
from draftwood.server.http.context import RequestContext
from draftwood.server.protocol import limits
from draftwood.server.protocol.bodies import Body
from draftwood.server.protocol.errors import CLIENT_LEFT, ApiError
from draftwood.server.protocol.expansion import may_be_slow
from draftwood.server.protocol.json_body import has_conversation
from draftwood.server.protocol.media import drop_encoded
from draftwood.server.service import Service

HttpRequest = Request[Any, Any, Any]
B = TypeVar("B", bound=Body)
T = TypeVar("T")

BODY_S = 60.0  # for the whole body, from the end of the headers
INLINE_BYTES = 8 << 10  # such a body decodes in less time than a thread takes to start


def service_of(request: HttpRequest) -> Service:
    return request.app.state.service


def context_of(request: HttpRequest) -> RequestContext:
    return request.scope["state"]["context"]


async def read_json(request: HttpRequest, kind: type[B], stored_bytes: Callable[[B], int] | None = None) -> B:
    """The decoded body. Its `timeout`, if it has one, holds from here on, and its size includes `stored_bytes`."""
    service, context = service_of(request), context_of(request)
    raw = await read_body(request, may_hold_media=has_conversation(kind))

    def read() -> tuple[B, int]:
        body = decode_body(raw, kind)
        return body, stored_bytes(body) if stored_bytes else 0

    if len(raw) <= INLINE_BYTES:
        body, named_bytes = read()
    else:
        async with service.before_admission(context):
            body, named_bytes = await service.off_loop(read, len(raw))
    context.timeout_s = getattr(body, "timeout", None)
    context.body_bytes += named_bytes
    service.bodies.update(context)
    return body


async def prepare(request: HttpRequest, body: Body, work: Callable[[], T]) -> T:
    """Run `work` on a thread. A deadline, a hang-up or a drain ends it."""
    service, context = service_of(request), context_of(request)
    async with service.before_admission(context):
        return await service.prepare(work, context.body_bytes, may_be_slow(body))


async def read_body(request: HttpRequest, may_hold_media: bool = False) -> bytes:
    """An agent sends its screenshots again at every turn. They are never read, so a body past the limit sheds them."""
    service, context, body = service_of(request), context_of(request), bytearray()
    most_bytes = limits.MAX_SENT_BYTES if may_hold_media else limits.MAX_BODY_BYTES
    sent_bytes = searched_bytes = 0
    if (request.content_length or 0) > most_bytes:
        raise too_large(most_bytes)
    try:
        async with service.before_admission(context), asyncio.timeout(BODY_S):
            while not context.received:
                async with asyncio.timeout(limits.CLIENT_STALL_S):
                    message: Any = await request.receive()
                context.check()
                if message["type"] == "http.disconnect":
                    raise ApiError(CLIENT_LEFT, "The client left.")
                body += message["body"]
                if (sent_bytes := sent_bytes + len(message["body"])) > most_bytes:
                    raise too_large(most_bytes)
                if sent_bytes > limits.MAX_BODY_BYTES:
                    drop_encoded(body, searched_bytes)
                    if (searched_bytes := len(body)) > limits.MAX_BODY_BYTES:
                        raise too_large(limits.MAX_BODY_BYTES)
                context.body_bytes = len(body)
                service.bodies.update(context)
                context.check()
                context.received = not message["more_body"]
        return bytes(body)
    except TimeoutError:
        pauses = f"with no pause of {limits.CLIENT_STALL_S:g} s"
        raise ApiError(408, f"The body stopped arriving. It must come within {BODY_S:g} s, {pauses}.") from None
    finally:
        body.clear()  # an error's traceback holds this frame until the next collection
