"""Messages between the front end and its own engine process, on a private socket pair.

To the engine go the hub's commits with its builder, then lists of `Request`s and `Abort`s. Back come `ModelInfo` or a
`UserError`, then one `Step` a step, and a `Refusal` for each request that it would not add.
"""

from typing import NamedTuple

from draftwood.spec.errors import RequestError


class Abort(NamedTuple):
    request_id: str


class Refusal(NamedTuple):
    request_id: str
    error: RequestError
