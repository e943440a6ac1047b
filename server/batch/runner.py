"""Answers rows as the server's routes would, and keeps the engine's batch full."""

import asyncio
import json
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import msgspec

from draftwood.server.batch.results import ResultFile
from draftwood.server.batch.rows import Row
from draftwood.server.http.body import decode_body, shed_media
from draftwood.server.http.context import RequestContext
from draftwood.server.protocol.api_dialect import BodyRoute
from draftwood.server.protocol.base import Format
from draftwood.server.protocol.dialects import DIALECTS, dialect_at
from draftwood.server.protocol.errors import ApiError
from draftwood.server.protocol.expansion import may_be_slow
from draftwood.server.service import Service

log = logging.getLogger(__name__)

PROGRESS_S = 5.0
ROOM_POLL_S = 0.02
INLINE_BYTES = 16 << 10  # a thread would triple the cost of a short row, and here no stream waits for the loop


class BatchRunner:
    def __init__(self, service: Service, results: ResultFile) -> None:
        self.service, self._results = service, results
        routes = (route for dialect in DIALECTS for route in dialect(service.config).routes())
        self._routes = {route.path: route for route in routes if isinstance(route, BodyRoute) and route.generates}
        self._entrance = asyncio.Lock()  # it is fair, so a row of many choices is not overtaken for ever
        self.done, self.failed, self._tokens = results.total - results.missing, 0, 0
        self.first_failure = (results.total, "")  # its row's number, and its place with the cause

    async def run(self) -> None:
        """Call it once the service is open."""
        self._start_s, self._earlier, rows = time.monotonic(), self.done, self._results.unanswered()
        async with asyncio.TaskGroup() as group:
            reporting = group.create_task(self._report())
            await asyncio.wait([group.create_task(self._work(rows)) for _ in range(self.service.config.places)])
            reporting.cancel()
        log.info("%s", self._progress())

    async def _work(self, rows: Iterator[tuple[str, Row]]) -> None:
        for result_id, row in rows:
            await asyncio.sleep(0)  # so that outputs and signals are read between two rows
            try:
                body: Any = msgspec.Raw(await self._answer(row))
                error = None
            except Exception as cause:
                error = ApiError.of(cause)
                body = dialect_at(row.url).error_body(error)
                self.failed += 1
                self.first_failure = min(self.first_failure, (row.number, f"{row.place}: {error.message}"))
                if self.failed == 1:
                    log.warning("%s failed, and the batch goes on: %s", row.place, error.message)
            self._results.add(result_id, row, body, error)
            self.done += 1

    async def _answer(self, row: Row) -> bytes:
        if row.error:
            raise row.error
        service, path = self.service, row.url.partition("?")[0].rstrip("/")
        if not (route := self._routes.get(path) or self._routes.get(f"/v1{path}")):  # Azure's batches leave out /v1
            raise ApiError(404, f"url must be one of {', '.join(self._routes)}", "url", "invalid_url")
        raw = json.dumps(row.body, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
        body: Any = decode_body(shed_media(raw, route.body), route.body)
        if body.stream:
            raise ApiError(400, "stream is not supported in a batch", "stream")
        work, slow = service.bind(route, body), may_be_slow(body)
        reply = await service.prepare(work, len(raw), slow) if slow or len(raw) > INLINE_BYTES else work()
        assert isinstance(reply, Format)
        await self._wait_for_room(len(reply.choices))
        with service.admit(reply.choices, reply.body, RequestContext.begin("POST", path, "")) as call:
            async for _ in call.outputs():
                pass
        if call.error:
            raise call.error
        self._tokens += sum(len(choice.tokens) for choice in reply.choices)
        return reply.encoded()

    async def _wait_for_room(self, choices: int) -> None:
        """Where a client would get a 429 or a 503, a row waits."""
        async with self._entrance:
            while True:
                with suppress(ApiError):
                    return self.service.check_room(choices)
                await asyncio.sleep(ROOM_POLL_S)

    async def _report(self) -> NoReturn:
        while True:
            await asyncio.sleep(PROGRESS_S)
            await asyncio.to_thread(self._results.sync)
            log.info("%s", self._progress())

    def _progress(self) -> str:
        total, ran, elapsed_s = self._results.total, self.done - self._earlier, time.monotonic() - self._start_s
        text = f"{self.done} of {total} rows ({self.done * 100 // total}%), {self.failed} failed"
        text += f"; {ran / elapsed_s:.1f} rows and {self._tokens / elapsed_s:.0f} output tokens a second"
        if self.done == total:
            return f"{text}, in {elapsed_s:.1f} s"
        left = timedelta(seconds=round((total - self.done) * elapsed_s / max(ran - self.failed, 1)))
        return f"{text}; about {left} left" if ran > self.failed else text
