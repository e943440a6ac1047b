"""Record served requests, for `draftwood distill --prompts DIR`. Importing this does not import torch."""

import json
import logging
import os
import queue
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from draftwood.spec.errors import UserError
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.spec.utils.folders import require_empty

FORMAT_VERSION = 1
FILES = "traffic-????????-??????-????????.jsonl"
BACKLOG = 1024  # requests that may wait for a slow disk; later ones go unrecorded
RECOUNT_S = 1.0

log = logging.getLogger("draftwood")


class TrafficWriter:
    """Appends token ids to a file of its own, until the folder's captures reach `max_bytes`.

    A slow or full disk never delays or fails a request.
    """

    def __init__(self, folder: str | Path, model: str, max_bytes: int = 2**30) -> None:
        model = str(Path(model).resolve()) if model and Path(model).is_dir() else model  # to be found from anywhere
        self.folder, self.model, self.max_bytes = Path(folder).expanduser(), model, max_bytes
        self.path = self.folder / f"traffic-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}.jsonl"
        if not any(self.folder.glob(FILES)):
            require_empty(self.folder, "--capture")
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
        except OSError as error:
            raise UserError(f"cannot capture traffic in {folder}: {error.strerror}") from None
        self._rows: queue.SimpleQueue[dict[str, object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="capture", daemon=True)
        self._thread.start()

    def record(self, prompt: Sequence[int], answer: Sequence[int], lora: str | None = None) -> None:
        if answer and self._thread.is_alive() and self._rows.qsize() < BACKLOG:
            self._rows.put(
                ({"lora": lora} if lora else {}) | {"prompt_tokens": list(prompt), "answer_tokens": list(answer)}
            )

    def close(self) -> None:
        """Write what is waiting."""
        self._rows.put(None)
        self._thread.join(timeout=5)

    def _run(self) -> None:
        try:
            with self._file:
                self._write_until_full()
            if not self.path.stat().st_size:
                self.path.unlink()
        except OSError as error:
            log.warning("capture stopped: cannot write %s: %s", self.path, error.strerror)

    def _write_until_full(self) -> None:
        used_bytes, counted_at = 0, -RECOUNT_S
        while row := self._rows.get():
            if time.monotonic() - counted_at >= RECOUNT_S:  # earlier runs and other replicas share the cap
                used_bytes = sum(path.stat().st_size for path in self.folder.glob(FILES))
                counted_at = time.monotonic()
            line = json.dumps({"format_version": FORMAT_VERSION, "model": self.model, **row}, separators=(",", ":"))
            used_bytes += len(line) + 1
            if used_bytes > self.max_bytes:
                log.warning("capture stopped: %s has reached its cap of %d bytes", self.folder, self.max_bytes)
                return
            self._file.write(line.encode() + b"\n")
            self._file.flush()


def check_capture_version(row: Any, place: str) -> None:
    version = row.get("format_version", FORMAT_VERSION) if isinstance(row, dict) and "prompt_tokens" in row else 1
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(f"{place}: the capture has format version {version}, and the newest known is {FORMAT_VERSION}")


def check_same_tokenizer(source: str, model: str, tokenizer: Tokenizer) -> None:
    """Refuse a capture of the model `source` unless its ids mean the same to `model`, whose tokenizer is given."""
    if source == model or (not Path(source).expanduser().is_dir() and Path(source).name == Path(model).resolve().name):
        return  # the same model, perhaps copied to this machine
    fault = f"the capture holds token ids of {source}"
    try:
        vocabulary = Tokenizer.load(source).hf.get_vocab()
    except UserError:
        advice = 'if it has only moved, change "model" in the rows'
        raise UserError(f"{fault}, which cannot be found to compare with {model}; {advice}") from None
    if not vocabulary.items() <= tokenizer.hf.get_vocab().items():
        raise UserError(f"{fault}, and {model} has another tokenizer")
