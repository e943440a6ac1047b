"""The server's state, which the probes, admission and the dashboard all read from here."""

import time
from collections.abc import Callable

from draftwood.server.engine_client.backend import Backend
from draftwood.server.protocol.errors import ApiError

STALLED_S = 60.0  # with requests in the engine and no step finished
REFUSALS = {  # by state: the error's code and message
    "loading": ("loading", "The model is loading."),
    "restarting": ("engine_restarting", "The engine is restarting."),
    "stalled": ("engine_stalled", "The engine has stopped finishing steps."),
    "draining": ("draining", "The server is shutting down."),
}


class Health:
    def __init__(self, backend: Backend, count_admitted: Callable[[], int]) -> None:
        self.loaded = self.draining = False
        self._backend, self._count_admitted = backend, count_admitted
        self._progress_s = time.monotonic()

    def note_progress(self) -> None:
        """A step has ended, or the engine has just started or been woken."""
        self._progress_s = time.monotonic()

    @property
    def silent_s(self) -> float:
        """How long admitted requests have waited for a step."""
        return time.monotonic() - self._progress_s if self._count_admitted() else 0.0

    @property
    def state(self) -> str:
        if self.draining:
            return "draining"
        if not self.loaded:
            return "loading"
        if not self._backend.ready:
            return "restarting"
        return "stalled" if self.silent_s > STALLED_S else "ready"

    def check(self) -> None:
        if (state := self.state) != "ready":
            raise unavailable(state)


def unavailable(state: str) -> ApiError:
    code, message = REFUSALS[state]
    return ApiError(503, message, code=code)
