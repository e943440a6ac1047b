"""Keeps the last few minutes of the server's work. Recording only adds; figures are worked out when someone asks."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from draftwood.server.telemetry.advice import INT8_NOTE, Advisor, DraftWatch
from draftwood.server.telemetry.dashboard.charts import SECTIONS
from draftwood.server.telemetry.dashboard.tally import Point, Tally, gauges, outcome
from draftwood.server.telemetry.dashboard.wandb_feed import WandbFeed
from draftwood.server.telemetry.metrics import Load
from draftwood.spec.outputs import StepStats
from draftwood.spec.scheduling.request import ModelInfo

log = logging.getLogger(__name__)

WINDOW_S = 2
KEPT_WINDOWS = 150
RECENT_WINDOWS = 30  # the headline figures cover these
KEPT_EVENTS = 5


class Monitor:
    def __init__(
        self,
        model: str,
        wandb_project: str | None = None,
        clock: Callable[[], float] = time.monotonic,
        advisor: Advisor | None = None,
    ) -> None:
        self._advisor, self._watch = advisor or Advisor(), DraftWatch(None)
        self.learning: Callable[[], dict[str, Any]] | None = None  # with --learn, gives learning's report
        self._clock = clock
        self._about: dict[str, Any] = {"model": model}
        self._starts = 0
        self._events: deque[tuple[float, str]] = deque(maxlen=KEPT_EVENTS)
        self._load, self._load_counted_at = Load(), clock()
        self._lock = threading.Lock()  # never held while waiting for anything
        self._open, self._opened_at = Tally(), clock()
        self._recent: deque[Tally] = deque(maxlen=RECENT_WINDOWS)
        self._points: deque[Point] = deque(maxlen=KEPT_WINDOWS)
        self._wandb = WandbFeed(wandb_project, self._take_unlogged) if wandb_project else None
        self._unlogged, self._logged_at = Tally(), clock()

    def start(self, info: ModelInfo) -> None:
        """The engine is ready, for the first time or again."""
        with self._lock:
            if self._starts:
                change = "" if info.draft == self._about["draft"] else f" Its draft is {info.draft}."
                text = f"The engine died, and restarted (restart {self._starts}).{change}"
                self._events.append((self._clock(), text))
            else:  # start the curves now, or loading would show as idle time
                self._opened_at = self._logged_at = self._load_counted_at = self._clock()
                self._points.clear()
                self._recent.clear()
                self._open.outcomes.clear()
                if info.weight_bits and self._advisor.suggests_int8:
                    log.info(INT8_NOTE, info.weight_bits)
            if info.draft != self._about.get("draft"):
                self._watch = DraftWatch(self._advisor.remedies.get(info.remedy or ""))
            self._starts += 1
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
            self._watch.on_step(stats)
            for name in stats.dropped:
                self._events.append((self._clock(), f"The drafter {name} failed and was dropped. The log says why."))

    def on_draft(self, words: str) -> None:
        self._about["draft"], self._watch = words, DraftWatch(self._watch.remedy)

    def on_event(self, text: str) -> None:
        with self._lock:
            self._events.append((self._clock(), text))

    def on_load(self, load: Load) -> None:
        """This load is taken to last until the next call."""
        with self._lock:
            if load != self._load:
                self._close_windows()
                self._count_load(self._clock())
                self._load = load

    def on_request(self, first_token_s: float, token_s: float | None, queued_s: float) -> None:
        """`token_s` is the mean time for each token after the first, if there were any."""
        self._watch.on_request()
        with self._lock:
            for tally in self._tallies():
                for name, seconds in (("first_token", first_token_s), ("per_token", token_s), ("queued", queued_s)):
                    if seconds is not None:
                        tally.latencies_s[name].append(seconds)

    def on_response(self, status: int) -> None:
        with self._lock:
            for tally in self._tallies():
                tally.outcomes[outcome(status)] += 1

    def curves(self) -> dict[str, Any]:
        """Everything that the page draws. Points are oldest first, one a window."""
        with self._lock:
            self._close_windows()
            points, windows, events = list(self._points), list(self._recent), list(self._events)
        recent = Tally()
        for window in windows:
            recent.add(window)
        return {
            "about": self._about,
            "charts": [chart._asdict() for charts in SECTIONS.values() for chart in charts],
            "window_s": WINDOW_S,
            "points": points,
            "recent": recent.point(len(windows) * WINDOW_S),
            "outcomes": recent.outcomes,
            "recent_s": len(windows) * WINDOW_S,
            "learning": self.learning() if self.learning else None,
            "advice": advice._asdict() if (advice := self._watch.advice) else None,
            "now": gauges(self._load),
            "events": [{"ago_s": self._clock() - at_s, "text": text} for at_s, text in reversed(events)],
        }

    def _tallies(self) -> list[Tally]:
        self._close_windows()
        return [self._open, self._unlogged] if self._wandb else [self._open]

    def _close_windows(self) -> None:
        ended = int((self._clock() - self._opened_at) / WINDOW_S)
        first_end_s, self._opened_at = self._opened_at + WINDOW_S, self._opened_at + ended * WINDOW_S
        for index in range(min(ended, KEPT_WINDOWS + 1)):
            self._count_load(first_end_s + index * WINDOW_S)
            self._points.append(self._open.point(WINDOW_S))
            self._recent.append(self._open)
            self._open = Tally()
        self._load_counted_at = max(self._load_counted_at, self._opened_at)

    def _count_load(self, until_s: float) -> None:
        held_s, self._load_counted_at = until_s - self._load_counted_at, until_s
        for tally in (self._open, self._unlogged):
            tally.add_load(self._load, held_s)

    def _take_unlogged(self) -> Point:
        with self._lock:
            self._close_windows()
            self._count_load(self._clock())
            tally, since = self._unlogged, self._logged_at
            self._unlogged, self._logged_at = Tally(), self._clock()
        return tally.point(self._logged_at - since) | (learning_point(self.learning()) if self.learning else {})


def learning_point(report: dict[str, Any]) -> Point:
    newest = report["versions"][-1] if report["versions"] else {"gain": 1.0}
    return {"learning/version": report["version"], "learning/gain": newest["gain"]}
