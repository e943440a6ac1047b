"""Writing to the client, in plain ASGI: a step costs one write, and a client that leaves is noticed at once."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from litestar.types import Receive, Scope, Send

from draftwood.server.call import Call
from draftwood.server.protocol import limits
from draftwood.server.protocol.base import Format, Json, encode
from draftwood.server.protocol.dialects import dialect_at
from draftwood.server.protocol.errors import CLIENT_LEFT, ApiError
from draftwood.server.service import Service

STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
KEEP_ALIVE_S = 10.0  # a long queue or prompt is silent for longer than proxies and agents wait


class Answer:
    """Admits a request, and writes its answer."""

    def __init__(self, service: Service, format: Format[Any]) -> None:
        self._service, self._format = service, format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        format = self._format
        with self._service.admit(format.choices, format.body, scope["state"]["context"]) as call:
            watcher = asyncio.create_task(fail_on_hang_up(call, receive))
            try:
                await (self._stream(call, send) if format.body.stream else self._reply(call, scope, send))
            except TimeoutError:
                call.fail(ApiError(CLIENT_LEFT, "The client stopped reading."))
            finally:
                watcher.cancel()

    async def _reply(self, call: Call, scope: Scope, send: Send) -> None:
        async for _ in call.progress():
            pass
        if call.error:
            await send_error(scope, send, call.error)
        else:
            await send_json(send, 200, await self._service.off_loop(lambda: encode(self._format.whole())))

    async def _stream(self, call: Call, send: Send) -> None:
        format = self._format
        await send_head(send, 200, {"content-type": format.media_type, **STREAM_HEADERS})
        written_s = time.monotonic()
        async for news in call.progress(wake_s=KEEP_ALIVE_S):
            try:
                data = b"".join([format.frame(frame) for progress in news for frame in format.frames(progress)])
            except Exception as error:  # a stream that is merely cut would pass for a whole answer
                call.error = ApiError.of(error)
                break
            if not data and call.unfinished and time.monotonic() - written_s >= KEEP_ALIVE_S:
                data = format.keep_alive()
            if data:
                written_s = time.monotonic()
                await send_body(send, data, more=True)
        await send_body(send, format.ending(call.error))


class JsonAnswer:
    """An answer that needs no engine."""

    def __init__(self, service: Service, value: Json) -> None:
        self._service, self._value = service, value

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        data = await self._service.off_loop(lambda: encode(self._value))
        with suppress(TimeoutError):  # the client stopped reading
            await send_json(send, 200, data)


async def fail_on_hang_up(call: Call, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    call.fail(ApiError(CLIENT_LEFT, "The client left."))


async def send_head(send: Send, status: int, headers: Mapping[str, str]) -> None:
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": pairs})


async def send_body(send: Send, data: bytes, more: bool = False) -> None:
    async with asyncio.timeout(limits.CLIENT_STALL_S):
        await send({"type": "http.response.body", "body": data, "more_body": more})


async def send_json(send: Send, status: int, data: bytes, headers: Mapping[str, str] = {}) -> None:
    await send_head(send, status, {"content-type": "application/json", "content-length": str(len(data)), **headers})
    await send_body(send, data)


async def send_error(scope: Scope, send: Send, error: ApiError) -> None:
    await send_json(send, error.status, encode(dialect_at(scope["path"]).error_body(error)), error.headers)
