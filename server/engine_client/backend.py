"""All that the front end knows of whatever generates tokens: one process, tensor ranks or replicas."""

from collections.abc import Callable
from typing import NoReturn, Protocol

from draftwood.server.engine_client.wire import ReplaceDraft
from draftwood.spec.outputs import Output, StepStats
from draftwood.spec.scheduling.request import ModelInfo, Request

# Gets a request's outputs in order, on the event loop, until one has `finish`. An exception ends the request too:
# a `RequestError` if the engine refused it, or an `ApiError`.
Deliver = Callable[[Output | Exception], None]


class Backend(Protocol):
    ready: bool  # loaded and warm, so that new requests may be admitted
    on_problem: Callable[[str], None]  # the front end sets it, to hear from the engine's tap

    async def run(self, on_ready: Callable[[ModelInfo], None], on_step: Callable[[StepStats], None]) -> NoReturn:
        """Start, and stay up until cancelled. Raise `UserError` if that cannot be done."""

    def submit(self, request: Request, deliver: Deliver) -> None:
        """Never blocks."""

    def abort(self, request_id: str) -> None:
        """Never blocks, and nothing is delivered afterwards. `deliver` may call it. An unknown id is ignored."""

    async def replace_draft(self, order: ReplaceDraft) -> ModelInfo:
        """Raise `UserError` if the old draft stays."""

    def replica_drafts(self) -> dict[str, str | None]:
        """Each replica's draft in words, or None while it loads. One engine has no replicas."""
