"""How something in the engine's process can follow the traffic, as `--learn` does."""

from collections.abc import Callable
from typing import Protocol

from draftwood.spec.outputs import Step
from draftwood.spec.scheduling.request import Request


class Tap(Protocol):
    """No method raises, and none changes what a client gets."""

    def admit(self, request: Request) -> Request:
        """The request to give to the engine."""

    def after_step(self, step: Step) -> None:
        """Before the step is sent on."""

    def use_idle_time(self, message_arrives: Callable[[float], bool]) -> None:
        """It may use the engine until a message arrives, and leaves it idle. The argument waits that many seconds."""

    def take_problems(self) -> list[str]: ...
