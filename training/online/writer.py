"""The thread that takes finished recordings to the buffer, so that no step waits for the disk."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from draftwood.training.data.capture import Recording
from draftwood.training.online.buffer import Buffer, is_held_out


class Writer:
    def __init__(self, buffer: Buffer, on_error: Callable[[Exception], None]) -> None:
        self._buffer, self._on_error = buffer, on_error
        self._thread = ThreadPoolExecutor(1, "recorder")
        self._queued_bytes = self._written_bytes = 0  # one thread adds to each

    @property
    def unwritten_bytes(self) -> int:
        return self._queued_bytes - self._written_bytes

    def put(self, prompt: list[int], recording: Recording) -> None:
        assert recording.features is not None
        size_bytes = recording.features.untyped_storage().nbytes()
        self._queued_bytes += size_bytes
        self._thread.submit(self._write, prompt, recording, size_bytes)

    def _write(self, prompt: list[int], recording: Recording, size_bytes: int) -> None:
        try:
            if example := recording.example():
                self._buffer.add(example, is_held_out(prompt))
        except Exception as error:
            self._on_error(error)
        self._written_bytes += size_bytes
