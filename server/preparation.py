"""Threads for the work that grows with a request, which on the event loop would stall every stream."""

import asyncio
import threading
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# Bodies queue only with others of their size, so that a short prompt never waits for long ones to be tokenized.
SIZE_CLASSES_BYTES = (64 << 10, 1 << 20)
SLOTS = (4, 2, 1)  # how many jobs of each class compute at once


class Workers:
    """Daemon threads, so that work which nobody awaits any longer cannot hold up the exit."""

    def __init__(self) -> None:
        self.jobs = 0  # queued or running; an abandoned job counts until its thread ends
        self._slots = [asyncio.Semaphore(count) for count in SLOTS]

    async def run(self, work: Callable[[], T], size_bytes: int = 0) -> T:
        """If this is cancelled while it queues, the work is never done."""
        loop, slots = asyncio.get_running_loop(), self._slots[bisect_left(SIZE_CLASSES_BYTES, size_bytes)]

        def finish() -> None:
            self.jobs -= 1
            slots.release()

        def run_in_slot() -> T:
            try:
                return work()
            finally:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(finish)

        self.jobs += 1
        try:
            await slots.acquire()
        except asyncio.CancelledError:
            self.jobs -= 1
            raise
        return await in_daemon_thread(run_in_slot)


async def in_daemon_thread(work: Callable[[], T]) -> T:
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
