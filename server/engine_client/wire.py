"""Messages between the front end and its own engine process: a length, then a pickle, on a private socket pair.

To the engine go its builder, then `Request`s and `Abort`s. Back come `ModelInfo` or a `UserError`, then one `Step` a
step, and a `Refusal` for each request that it would not add.
"""

import pickle
import struct
from typing import Any, NamedTuple

from draftwood.spec.errors import RequestError

LENGTH = struct.Struct("<Q")


class Abort(NamedTuple):
    request_id: str


class Refusal(NamedTuple):
    request_id: str
    error: RequestError


def pack(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(payload)) + payload


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """The messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= LENGTH.size and len(buffer) >= (end := LENGTH.size + LENGTH.unpack_from(buffer)[0]):
            messages.append(pickle.loads(buffer[LENGTH.size : end]))
            del buffer[:end]
        return messages
