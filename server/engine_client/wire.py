"""Messages between the front end and its own engine process, on a private socket pair.

To the engine goes a `Start`, then lists of `Request`s, `Abort`s and `ReplaceDraft`s. Back come `ModelInfo` or a
`UserError`, then one `Step` a step, a `Refusal` for each request that it would not add, a `DraftReplaced` for each
`ReplaceDraft`, and any `Problem` of its tap. An `Errand` may go before the `Start`, and gets its result or a
`UserError`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from draftwood.spec.errors import RequestError
from draftwood.spec.outputs import Step
from draftwood.spec.scheduling.request import ModelInfo, Request


class Tap(Protocol):
    """Follows the traffic in the engine's process, for `--learn`. No method raises, or changes what a client gets."""

    def admit(self, request: Request) -> Request:
        """The request to give to the engine."""

    def after_step(self, step: Step) -> None:
        """Called before the step is sent to the front end."""

    def use_idle_time(self, message_arrives: Callable[[float], bool]) -> None:
        """It may use the engine until a message arrives, and leaves it idle. The argument waits that many seconds."""

    def take_problems(self) -> list[str]: ...


class Errand(NamedTuple):
    commits: dict[Any, Any]
    run: Callable[[], bytes]


class Start(NamedTuple):
    commits: dict[Any, Any]  # the hub's, as the front end has pinned them
    build: Callable[[], Any]  # returns the engine
    open_tap: Callable[[Any], Tap] | None  # takes the engine
    restart: bool  # a tap that cannot be opened stops only a first start


class Abort(NamedTuple):
    request_id: str


class Refusal(NamedTuple):
    request_id: str
    error: RequestError


class ReplaceDraft(NamedTuple):
    source: str | None  # a head that was trained on from the serving one; None reads the configured draft again
    words: str | None  # that describe it


class DraftReplaced(NamedTuple):
    info: ModelInfo
    error: str | None  # why the old draft stays


class Problem(NamedTuple):
    text: str
