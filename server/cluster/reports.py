"""The way back from replicas to the front end.

Each request is one call through Serve, so that Serve sees each replica's load and death. Tokens do not return through
those calls, since a message through Ray costs milliseconds. A replica sends one report a step, on a socket of its own.
The answer to each report says how often the draft has been reloaded, so a reload finds every replica, however late.
"""

import asyncio
import secrets
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Generic, NamedTuple, TypeVar

from draftwood.spec.errors import UserError
from draftwood.spec.outputs import Output, StepStats
from draftwood.spec.scheduling.request import ModelInfo
from draftwood.spec.utils.channel import Unpacker, pack

T = TypeVar("T")

HEARTBEAT_S = 1.0  # a replica is never silent for longer
HANDSHAKE_S = 10.0  # for a caller to give the key
ACK = struct.Struct("!Q?")  # a `FleetState`

# An attempt's id with its output, a step's figures, a newly started engine, or why none could start.
ReportItem = tuple[str, Output | Exception] | StepStats | ModelInfo | UserError


class FleetState(NamedTuple):
    reloads: int = 0  # of the draft, that have been asked for
    has_served: bool = False


class Reloaded(NamedTuple):
    reloads: int = 0  # the `FleetState`'s, when this replica last began to read the draft
    error: str | None = None  # why it kept its old one


class Report(NamedTuple):
    sender: str
    decodes: bool  # False in the prefill pool
    info: ModelInfo | None  # None while its engine is down
    items: list[ReportItem]
    reloaded: Reloaded = Reloaded()


class BatchQueue(Generic[T]):
    """A queue whose items are all taken at once."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._full = asyncio.Event()

    def put(self, item: T) -> None:
        self._items.append(item)
        self._full.set()

    async def take(self) -> list[T]:
        """Wait for items, and return them all. After a heartbeat with none, return an empty list."""
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                await self._full.wait()
        self._full.clear()
        items, self._items = self._items, []
        return items


class Address(NamedTuple):
    host: str
    port: int
    key: bytes  # replicas get it through Ray, and nothing is unpickled from a caller without it


class ReportServer:
    """The front end's side."""

    def __init__(self, host: str) -> None:
        self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = Address(host, self._socket.getsockname()[1], secrets.token_bytes(32))
        self.state = FleetState()
        self._reports = BatchQueue[Report]()
        self._callers: set[asyncio.StreamWriter] = set()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[BatchQueue[Report]]:
        server = await asyncio.start_server(self._receive, sock=self._socket)
        try:
            yield self._reports
        finally:
            server.close()
            for caller in self._callers:
                caller.close()

    async def _receive(self, reader: asyncio.StreamReader, caller: asyncio.StreamWriter) -> None:
        self._callers.add(caller)
        try:
            with suppress(OSError, EOFError):
                key = await asyncio.wait_for(reader.readexactly(len(self.address.key)), HANDSHAKE_S)
                if not secrets.compare_digest(key, self.address.key):
                    return
                unpacker = Unpacker()
                while data := await reader.read(1 << 16):
                    for report in unpacker.feed(data):
                        self._reports.put(report)
                        caller.write(ACK.pack(*self.state))
        finally:
            self._callers.remove(caller)
            caller.close()


class ReportClient:
    """A replica's side."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def connect(cls, address: Address) -> "ReportClient":
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(address.key)
        return cls(reader, writer)

    async def send(self, report: Report) -> FleetState:
        """Returns once the front end has it."""
        self._writer.write(pack(report))
        return FleetState(*ACK.unpack(await self._reader.readexactly(ACK.size)))
