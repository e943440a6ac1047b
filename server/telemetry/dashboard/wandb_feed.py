"""The server's end of W&B logging.

W&B's client can block in any call, takes seconds to import and signals its own process, so it runs in another
(`wandb_logger`). Points reach it through a pipe that never waits: if W&B is stuck until it fills, they are lost.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from draftwood.server.telemetry.dashboard.tally import Point

INTERVAL_S = 10.0
CLOSE_S = 10.0
log = logging.getLogger("draftwood.wandb")


class WandbFeed:
    def __init__(self, project: str, take_point: Callable[[], Point]) -> None:
        self._project, self._take_point = project, take_point
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, config: dict[str, Any]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, args=(dict(config),), name="wandb", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Log a last point and finish the run, or give up after `CLOSE_S`."""
        self._closing.set()
        if self._thread:
            self._thread.join()

    def _run(self, config: dict[str, Any]) -> None:
        logger = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.wandb_logger", json.dumps([self._project, config])],
            stdin=subprocess.PIPE,
            env={"WANDB_ERROR_REPORTING": "false", **os.environ},
            start_new_session=True,  # Ctrl-C is the server's to handle, and W&B's helpers can be ended as a group
        )
        assert logger.stdin
        with logger.stdin as pipe:
            os.set_blocking(pipe.fileno(), False)
            self._feed(pipe.fileno())
        try:
            logger.wait(CLOSE_S)
        except subprocess.TimeoutExpired:
            log.warning("W&B did not finish within %g s; `wandb sync` uploads what it had saved", CLOSE_S)
            os.killpg(logger.pid, signal.SIGKILL)
            logger.wait()

    def _feed(self, pipe: int) -> None:
        started, closing, losing = time.monotonic(), False, False
        while not closing:
            closing = self._closing.wait(INTERVAL_S)
            point = self._take_point() | {"uptime_s": time.monotonic() - started}
            try:
                os.write(pipe, json.dumps(point).encode() + b"\n")  # under 4 KiB, so written whole or not at all
                losing = False
            except OSError:
                if not losing:
                    log.warning("W&B is not taking points; serving goes on without them")
                losing = True
