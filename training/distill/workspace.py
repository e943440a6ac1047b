"""The folder of a run that has not finished: its settings, the time that it has used, and its last checkpoint.

The record says where a killed run stood: its `round`, whether that was `captured`, and the share of the run that is
done `until` its end. A record with none of these but `captured` is of a run with one round.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from draftwood.drafts.files.card import CARD_FILE, DRAFT_FILES
from draftwood.drafts.files.trained_prompts import PROMPTS_FILE
from draftwood.spec.errors import UserError
from draftwood.spec.utils.files import check_version, read_json
from draftwood.spec.utils.folders import remove_own, replacing, require_empty
from draftwood.training.data.shards import SHARD_FILES, SOURCE_FILE

FORMAT_VERSION = 2  # 1 had no rounds
MAY_CHANGE = ("disk_gb", "minutes", "update_mb")  # settings that a resumed run need not repeat
FRESH = {"wall_s": 0.0, "cpu_s": 0.0}
RESTART_AT = 3  # times the minutes: a start that was fitted to so little of the data is not worth keeping


class Workspace:
    def __init__(self, out: Path, started: float) -> None:
        """`started` is this attempt's start, by `time.monotonic`."""
        self.out, self.folder = out, out / "unfinished"
        self._run_file, self.checkpoint = self.folder / "run.json", self.folder / "checkpoint.pt"
        self.data, self.result, self.graft = self.folder / "data", self.folder / "result", self.folder / "start/graft"
        self.statistics = self.folder / "start/statistics.pt"  # of the first round's shards, which later rounds delete
        self._lock = FileLock(self.folder / "lock", timeout=0)
        self._started, self._started_cpu_s = started, time.process_time()
        self.record: dict[str, Any] = dict(FRESH)
        if self._run_file.exists():
            self.record = read_json(self._run_file)
            check_version(self.record, FORMAT_VERSION, self._run_file)
        elif any((out / name).exists() for name in (CARD_FILE, "config.json")):
            raise UserError(f"{out} already holds a draft or a model; choose another --out (--init continues a draft)")
        elif not (self.folder / "lock").exists():
            require_empty(out, "--out")
        self._earlier, self._writes = dict(self.record), False

    @contextmanager
    def held(self, settings: dict[str, Any], main_process: bool) -> Iterator[None]:
        """Start a run here, or check that this is the run that was started."""
        try:
            if main_process:
                self._writes = True
                self._claim(json.loads(json.dumps(settings)))
            yield
        finally:
            self._lock.release()

    def _claim(self, settings: dict[str, Any]) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"another distillation is running in {self.out}") from None
        if not self.has_work:
            # An attempt that made nothing here, such as one with a mistake in it, does not bind the next.
            remove_own(self.data, SOURCE_FILE)
            if self.record.get("settings") != settings:
                self.record, self._earlier = dict(FRESH), dict(FRESH)
                self._forget_training()
        for name, value in (earlier := self.record.get("settings", settings)).items():
            if settings.get(name) != value and name not in MAY_CHANGE:
                raise UserError(
                    f"the unfinished run in {self.out} has {name}={value}, not {settings.get(name)}; "
                    f"repeat its command to resume it, or delete {self.folder} to start again"
                )
        before, now = earlier["minutes"], settings["minutes"]
        if self.record.get("captured") and now != before and not 0 < now < before:
            self.reopen_capture(extended=True)
            if now >= RESTART_AT * before > 0 and self.record.get("round", 1) == 1:
                self._forget_training()
        self.note(settings=settings)

    def _forget_training(self) -> None:
        remove_own(self.folder, self.checkpoint.name)
        remove_own(self.graft, *DRAFT_FILES)
        remove_own(self.statistics.parent, self.statistics.name)
        self.record.pop("held_out", None)

    @property
    def has_work(self) -> bool:
        return self.checkpoint.exists() or any(self.data.glob(SHARD_FILES))

    @property
    def wall_s(self) -> float:
        """The seconds of all attempts so far. A killed attempt counts up to its last note."""
        return self._earlier["wall_s"] + time.monotonic() - self._started

    @property
    def cpu_s(self) -> float:
        return self._earlier["cpu_s"] + time.process_time() - self._started_cpu_s

    def note(self, **facts: Any) -> None:
        """Every process keeps the record, and the main one writes it."""
        self.record |= {"format_version": FORMAT_VERSION, "wall_s": self.wall_s, "cpu_s": self.cpu_s, **facts}
        if self._writes:
            with replacing(self._run_file) as partial:
                partial.write_text(json.dumps(self.record, indent=2))

    def reopen_capture(self, **facts: Any) -> None:
        training_s = self.wall_s - self.record.get("capture_s", 0)
        self.note(
            captured=False, training_s=training_s, training_cpu_s=self.cpu_s - self.record["capture_cpu_s"], **facts
        )

    def reload(self) -> None:
        """Take up the main process's record, which claiming may have changed."""
        self.record = read_json(self._run_file)

    def save(self, path: Path, value: Any, **facts: Any) -> None:
        if self._writes:
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as partial, partial.open("wb") as file:
                torch.save(value, file)  # given a path, torch would not say why it failed
        self.note(**facts)

    def load(self, path: Path) -> Any:
        return torch.load(path, "cpu", weights_only=True) if path.exists() else None

    def cleared(self, folder: Path) -> Path:
        """A folder to save a draft in."""
        remove_own(folder, *DRAFT_FILES, PROMPTS_FILE)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def finish(self) -> None:
        """Move the result into place. The card marks a draft as whole, so it goes last."""
        names = [path.name for pattern in (PROMPTS_FILE, *DRAFT_FILES) for path in self.result.glob(pattern)]
        if taken := [
            name for name in names if (self.out / name).exists() and name not in self.record.get("moving", ())
        ]:
            raise UserError(f"{self.out / taken[0]} is in the way of the draft; move it, and repeat the command")
        self.note(moving=names)
        for name in sorted(names, key=lambda name: name == CARD_FILE):
            (self.result / name).replace(self.out / name)
        self._run_file.unlink()
        self._lock.release()
        self._forget_training()
        remove_own(self.result)
        remove_own(self.data, SHARD_FILES, SOURCE_FILE)
        remove_own(self.folder, "lock")
