"""The limit on a body's size, which a conversation's images and files do not count towards."""

from typing import TypeVar

import msgspec

from draftwood.server.protocol import limits
from draftwood.server.protocol.bodies import Body
from draftwood.server.protocol.errors import ApiError
from draftwood.server.protocol.json_body import decode, has_conversation
from draftwood.server.protocol.media import STAND_IN, drop_encoded

B = TypeVar("B", bound=Body)


def shed_media(raw: bytes, kind: type[Body]) -> bytes:
    """For a body that is already whole."""
    if len(raw) > limits.MAX_BODY_BYTES and has_conversation(kind):
        drop_encoded(shed := bytearray(raw), 0)
        raw = bytes(shed)
    if len(raw) > limits.MAX_BODY_BYTES:
        raise too_large(limits.MAX_BODY_BYTES)
    return raw


def decode_body(raw: bytes, kind: type[B]) -> B:
    body = decode(raw, kind)
    if STAND_IN in raw and STAND_IN in msgspec.json.encode(body):  # what looked like media is text that is read
        raise too_large(limits.MAX_BODY_BYTES)
    return body


def too_large(limit_bytes: int) -> ApiError:
    return ApiError(413, f"The body is over the limit of {limit_bytes} bytes.", code="body_too_large")
