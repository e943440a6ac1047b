"""Logging, as the command, the engine's process and replicas set it up. No level logs a prompt."""

import logging
import os
import traceback
from typing import Any, TextIO

from draftwood.spec.errors import UserError

FORMAT = "%(asctime)s %(levelname)s %(message)s"
LEVELS = ("debug", "info", "warning", "error", "critical")
LEVEL_VARIABLE = "DRAFTWOOD_LOG_LEVEL"

progress = logging.getLogger("draftwood.progress")  # the stages of a slow start


class PrivateFormatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        """The stack and the error's type. Its message is left out, since a library's may quote a request."""
        kind, _, stack = ei
        return "".join(["Traceback (most recent call last):\n", *traceback.format_tb(stack), kind.__qualname__])


def log_level() -> str:
    if (level := os.environ.get(LEVEL_VARIABLE, "").lower() or "info") not in LEVELS:
        raise UserError(f"{LEVEL_VARIABLE} must be one of {', '.join(LEVELS)}")
    return level


def set_log_level(level: str | None = None) -> None:
    """A level that is given goes into the environment, where the processes that this one starts find it."""
    if level:
        os.environ[LEVEL_VARIABLE] = level
    ours = logging.getLogger("draftwood")
    ours.setLevel(log_level().upper())
    logging.getLogger().setLevel(max(ours.level, logging.WARNING))  # below that, libraries log bodies and headers


def configure_logging(progress_stream: TextIO | None) -> None:
    """The log goes to standard error. Progress has a stream of its own, so that a failed start is one line there."""
    errors = logging.StreamHandler()
    stages = logging.StreamHandler(progress_stream) if progress_stream else logging.NullHandler()
    for handler in (errors, stages):
        handler.setFormatter(PrivateFormatter(FORMAT))
    logging.basicConfig(handlers=[errors])
    progress.handlers, progress.propagate = [stages], False
    set_log_level()
