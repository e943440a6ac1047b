"""Which draft is serving, and the two things that replace it: an operator, and learning."""

import logging
from typing import Any

from draftwood.server.engine_client.backend import Backend
from draftwood.server.engine_client.wire import ReplaceDraft
from draftwood.server.telemetry.dashboard.monitor import Monitor
from draftwood.server.telemetry.metrics import Metrics
from draftwood.spec.scheduling.request import ModelInfo
from draftwood.training.learning.host import LearningHost

log = logging.getLogger(__name__)


class DraftControl:
    def __init__(self, backend: Backend, metrics: Metrics, monitor: Monitor, learning: LearningHost | None) -> None:
        self._backend, self._metrics, self._monitor, self.learning = backend, metrics, monitor, learning
        self._words = ""
        if learning:
            learning.connect(self._install, self.on_problem)
            metrics.learning = monitor.learning = learning.report

    def on_ready(self, info: ModelInfo) -> None:
        self._words = info.draft
        if self.learning:
            self.learning.on_engine_ready()

    def on_problem(self, text: str) -> None:
        log.warning("learning: %s", text)
        self._metrics.learning_problems += 1
        self._monitor.on_event(f"Learning: {text}. Serving goes on.")

    def set_busy(self, busy: bool) -> None:
        if self.learning:
            self.learning.set_busy(busy)

    def describe(self) -> dict[str, Any]:
        about = {"draft": self._words, "learning": self.learning.report() if self.learning else None}
        return about | ({"replicas": drafts} if (drafts := self._backend.replica_drafts()) else {})

    async def settle(self) -> str:
        """Serve what was learned before a restart. Returns the serving draft, in words."""
        if self.learning:
            await self.learning.refresh()
        return self._words

    async def reload(self) -> None:
        await (self.learning.reload() if self.learning else self._install(None, None))

    async def _install(self, source: str | None, words: str | None) -> None:
        self._words = (await self._backend.replace_draft(ReplaceDraft(source, words))).draft
        log.info("the draft is now %s", self._words)
        self._metrics.draft_swaps += 1
        self._monitor.on_draft(self._words)
