"""Keeps the last few minutes of the server's work. Recording only adds; figures are worked out when someone asks."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from draftwood.server.telemetry.dashboard.charts import SECTIONS
from draftwood.server.telemetry.dashboard.tally import Point, Tally
from draftwood.server.telemetry.dashboard.wandb_feed import WandbFeed
from draftwood.spec.outputs import StepStats
from draftwood.spec.scheduling.request import ModelInfo

WINDOW_S = 2
KEPT_WINDOWS = 150
RECENT_WINDOWS = 30  # the headline figures cover these


class Monitor:
    def __init__(
        self, model: str, wandb_project: str | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock = clock
        self._about: dict[str, Any] = {"model": model}
        self._kv_pages = 0
        self._lock = threading.Lock()  # never held while waiting for anything
        self._open, self._opened_at = Tally(), clock()
        self._recent: deque[Tally] = deque(maxlen=RECENT_WINDOWS)
        self._points: deque[Point] = deque(maxlen=KEPT_WINDOWS)
        self._wandb = WandbFeed(wandb_project, self._take_unlogged) if wandb_project else None
        self._unlogged, self._logged_at = Tally(), clock()

    def start(self, info: ModelInfo) -> None:
        """The engine is ready, for the first time or again."""
        if not self._kv_pages:  # loading was not idleness
            self._opened_at = self._logged_at = self._clock()
        self._kv_pages = info.kv_pages
        self._about |= {"draft": info.draft, "backend": info.backend, "max_model_len": info.max_model_len}
        if self._wandb:
            self._wandb.start(self._about)

    def close(self) -> None:
        if self._wandb:
            self._wandb.close()

    def on_step(self, stats: StepStats) -> None:
        with self._lock:
            for tally in self._tallies():
                tally.add_step(stats)

    def on_request(self, first_token_s: float, token_s: float | None, queued_s: float) -> None:
        """`token_s` is the mean time for each token after the first, if there were any."""
        with self._lock:
            for tally in self._tallies():
                for name, seconds in (("first_token", first_token_s), ("per_token", token_s), ("queued", queued_s)):
                    if seconds is not None:
                        tally.latencies_s[name].append(seconds)

    def curves(self) -> dict[str, Any]:
        """Everything that the page draws. Points are oldest first, one a window."""
        with self._lock:
            self._close_windows()
            points, windows = list(self._points), list(self._recent)
        recent = Tally()
        for window in windows:
            recent.add(window)
        return {
            "about": self._about,
            "charts": [chart._asdict() for charts in SECTIONS.values() for chart in charts],
            "window_s": WINDOW_S,
            "points": points,
            "recent": recent.point(len(windows) * WINDOW_S, self._kv_pages),
        }

    def _tallies(self) -> list[Tally]:
        self._close_windows()
        return [self._open, self._unlogged] if self._wandb else [self._open]

    def _close_windows(self) -> None:
        ended = int((self._clock() - self._opened_at) / WINDOW_S)
        self._opened_at += ended * WINDOW_S
        for _ in range(min(ended, KEPT_WINDOWS + 1)):
            self._points.append(self._open.point(WINDOW_S, self._kv_pages))
            self._recent.append(self._open)
            self._open = Tally()

    def _take_unlogged(self) -> Point:
        with self._lock:
            tally, since = self._unlogged, self._logged_at
            self._unlogged, self._logged_at = Tally(), self._clock()
        return tally.point(self._logged_at - since, self._kv_pages)
