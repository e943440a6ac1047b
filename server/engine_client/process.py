"""One engine process, as the front end holds it."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, NamedTuple, cast

from draftwood.server.engine_client.warm_memory import needed_bytes
from draftwood.server.engine_client.wire import Errand
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.utils import hub
from draftwood.spec.utils.channel import Channel, Unpacker, pack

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


class Spawned(NamedTuple):
    process: subprocess.Popen[bytes]
    socket: socket.socket
    preloaded: tuple[str, ...]

    def run(self, errand: Callable[[], bytes]) -> bytes:
        """Block until the process has called `errand`, and return the result. Only before it is started."""
        channel = Channel(self.socket)
        try:
            channel.send(Errand(hub.commits, errand))
            reply = channel.receive()
        except (EOFError, OSError):
            raise died_loading(self.process.wait()) from None
        if isinstance(reply, UserError):
            raise reply
        return cast(bytes, reply)


def ending(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"status {status}"


def died_loading(status: int) -> UserError:
    return UserError(f"the engine ended with {ending(status)} while loading; is there enough memory?")


def spawn(*preloaded: str, config: EngineConfig | None = None) -> Spawned:
    """It imports those modules, and then waits to be told what to build. `config` says what that is likely to be."""
    warm_bytes = needed_bytes(config) if config and preloaded else 0
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno()), str(warm_bytes)]
        process = subprocess.Popen([*command, *preloaded], stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        return Spawned(process, ours, preloaded)


@contextmanager
def head_start(*preloaded: str, config: EngineConfig | None = None) -> Iterator[Spawned]:
    """A process that does its slow imports while the front end does its own."""
    spawned = spawn(*preloaded, config=config)
    with spawned.socket, spawned.process:
        try:
            yield spawned
        finally:
            spawned.process.kill()


@asynccontextmanager
async def engine_process(
    on_message: Callable[[Any], None], spawned: Spawned
) -> AsyncIterator[tuple[subprocess.Popen[bytes], Link]]:
    """On leaving, the process is gone and its memory is free."""
    process, ours, _ = spawned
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
