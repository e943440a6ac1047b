"""The process that talks to W&B. It logs each line of its input as a point, until the input ends."""

import json
import sys
import threading
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

import wandb

POINTS_PER_RUN = 60_000  # about a week; W&B advises under 100,000 a curve
X_AXIS = "uptime_s"


def log_points(project: str, config: dict[str, Any], points: Iterable[dict[str, float]]) -> None:
    """`project` may be ENTITY/PROJECT."""
    points = iter(points)
    stopped = threading.Event()  # by the button on W&B's page, which ends the logging and not the server
    while not stopped.is_set() and (first := next(points, None)) is not None:
        with _open_run(project, config, stopped) as run:
            run.define_metric("*", step_metric=X_AXIS)
            for point in chain([first], islice(points, POINTS_PER_RUN - 1)):
                if stopped.is_set():
                    break
                run.log(point)


def _open_run(project: str, config: dict[str, Any], stopped: threading.Event) -> wandb.Run:
    entity, _, project = project.rpartition("/")
    settings = wandb.Settings(
        console="off",
        disable_git=True,
        x_disable_meta=True,  # metadata holds the command line and the host's name
        x_save_requirements=False,
        quiet=True,
        stop_fn=stopped.set,
        init_timeout=30,
        finish_timeout=7,  # inside the time that the server waits for this process
    )
    options: dict[str, Any] = {"entity": entity or None, "project": project, "job_type": "serve", "config": config}
    try:
        return wandb.init(**options, settings=settings)
    except wandb.Error as error:  # no account, or no answer
        print(f"draftwood: logging to W&B offline: {str(error).splitlines()[0]}", file=sys.stderr)
        return wandb.init(**options, settings=settings, mode="offline")


if __name__ == "__main__":
    project, config = json.loads(sys.argv[1])
    try:
        log_points(project, config, map(json.loads, sys.stdin))
    except (wandb.Error, ValueError, OSError) as error:
        sys.exit(f"draftwood: not logging to W&B: {str(error).splitlines()[0]}")
