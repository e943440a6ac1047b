"""Finished responses, in memory only, for `previous_response_id`, item references and GET."""

import threading
from typing import NamedTuple

import msgspec
from cachetools import TTLCache

from draftwood.server.protocol.base import Json
from draftwood.server.protocol.errors import ApiError
from draftwood.server.protocol.responses.bodies import Item

KEEP_S = 24 * 3600
ENTRY_BYTES = 512  # what the cache and Python spend on an entry beside its JSON
HINT = "It may have expired, or been made with store set to false."


class Stored(NamedTuple):
    """As JSON, so that its size is known. Each holds its whole conversation, and so outlives the earlier ones."""

    input: bytes
    response: bytes

    @property
    def size_bytes(self) -> int:
        return len(self.input) + len(self.response) + ENTRY_BYTES


class Outputs(msgspec.Struct):
    output: list[Item]


def item_id(kind: str, response_id: str, index: int) -> str:
    """It names its response, so that a reference needs no index of its own."""
    return f"{kind}_{response_id.removeprefix('resp_')}_{index}"


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponseStore:
    """When it is full, the response that was used longest ago goes. Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self._cache: TTLCache[str, Stored] = TTLCache(max_bytes, KEEP_S, getsizeof=lambda stored: stored.size_bytes)
        self._lock = threading.Lock()

    def put(self, response_id: str, stored: Stored) -> bool:
        """False if it is larger than the whole store."""
        if fits := stored.size_bytes <= self._cache.maxsize:
            with self._lock:
                self._cache[response_id] = stored
        return fits

    def response(self, response_id: str) -> Json:
        if not (stored := self._get(response_id)):
            raise ApiError(404, f"No response with that id was found. {HINT}", "response_id", "response_not_found")
        return msgspec.json.decode(stored.response)

    def delete(self, response_id: str) -> None:
        self.response(response_id)
        with self._lock:
            self._cache.pop(response_id, None)

    def conversation(self, response_id: str) -> list[Item]:
        """Everything up to the end of that response."""
        if not (stored := self._get(response_id)):
            message = f"Previous response not found. {HINT}"
            raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
        return msgspec.json.decode(stored.input, type=list[Item]) + outputs(stored)

    def items(self, response_id: str) -> dict[str | None, Item]:
        """That response's output by id, or nothing."""
        stored = self._get(response_id)
        return {item.id: item for item in outputs(stored)} if stored else {}

    def _get(self, response_id: str) -> Stored | None:
        with self._lock:
            self._cache.expire()
            return self._cache.get(response_id)


def outputs(stored: Stored) -> list[Item]:
    return msgspec.json.decode(stored.response, type=Outputs).output
