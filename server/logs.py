"""Logging, as the command and the engine's process set it up."""

import logging
from typing import TextIO

FORMAT = "%(asctime)s %(levelname)s %(message)s"

progress = logging.getLogger("draftwood.progress")  # the stages of a slow start


def configure_logging(progress_stream: TextIO | None) -> None:
    """The log goes to standard error. Progress has a stream of its own, so that a failed start is one line there."""
    logging.basicConfig(format=FORMAT)
    logging.getLogger("draftwood").setLevel(logging.INFO)
    handler = logging.StreamHandler(progress_stream) if progress_stream else logging.NullHandler()
    handler.setFormatter(logging.Formatter(FORMAT))
    progress.handlers, progress.propagate = [handler], False
