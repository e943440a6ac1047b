"""One engine process, as the front end holds it."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

from draftwood.spec.channel import Unpacker, pack

EXIT_WAIT_S = 1.0


class Link(asyncio.BufferedProtocol):
    """Hands on each message straight from the socket's callback: on a CPU, the front end's time is the engine's."""

    def __init__(self, on_message: Callable[[Any], None]) -> None:
        self.closed = asyncio.Event()
        self._on_message, self._unpacker, self._buffer = on_message, Unpacker(), memoryview(bytearray(1 << 16))

    def send(self, message: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(pack(message))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        for message in self._unpacker.feed(self._buffer[:nbytes]):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


@asynccontextmanager
async def engine_process(on_message: Callable[[Any], None]) -> AsyncIterator[tuple[subprocess.Popen[bytes], Link]]:
    """On leaving, the process is gone and its memory is free."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", "draftwood.server.engine_client.worker", str(theirs.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    transport, link = await asyncio.get_running_loop().create_connection(lambda: Link(on_message), sock=ours)
    try:
        yield process, link
    finally:
        transport.abort()
        try:
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, EXIT_WAIT_S)
        finally:
            process.kill()
            await asyncio.to_thread(process.wait)
