"""The way back from replicas to the front end.

Each request is one call through Serve, which so knows every queue and every death. Tokens do not return through those
calls, as Ray spends about as long on a small message as on a large one. A replica posts one letter for a whole step.
"""

import asyncio
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from draftwood.spec.errors import UserError
from draftwood.spec.report import Output, StepStats
from draftwood.spec.request import ModelInfo

T = TypeVar("T")

HEARTBEAT_S = 1.0  # neither side is silent for longer

# An attempt's id with its news, a step's figures, a newly started engine, or why none could start.
Item = tuple[str, Output | Exception] | StepStats | ModelInfo | UserError


class Letter(NamedTuple):
    sender: str
    decodes: bool  # False in the prefill pool
    info: ModelInfo | None  # None while its engine is down
    items: list[Item]


class Tray(Generic[T]):
    """Things pile up here until they are all taken at once."""

    def __init__(self) -> None:
        self._things: list[T] = []
        self._full = asyncio.Event()

    def put(self, thing: T) -> None:
        self._things.append(thing)
        self._full.set()

    async def take(self) -> list[T]:
        """Empty if nothing comes within a heartbeat."""
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                await self._full.wait()
        self._full.clear()
        things, self._things = self._things, []
        return things


class Mailbox:
    """A Ray actor. Letters stay pickled here."""

    def __init__(self) -> None:
        self._letters = Tray[bytes]()

    async def post(self, letter: bytes) -> None:
        self._letters.put(letter)

    async def take(self) -> list[bytes]:
        return await self._letters.take()
