"""Keeps an engine process alive, and carries unfinished requests over from one to the next."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from draftwood.server.engine_client.backend import Deliver
from draftwood.server.engine_client.process import Link, Spawned, died_loading, ending, engine_process, spawn
from draftwood.server.engine_client.resumption import ResumableRequest
from draftwood.server.engine_client.wire import Abort, DraftReplaced, Problem, Refusal, ReplaceDraft, Start, Tap
from draftwood.server.engine_client.worker import load_without_draft
from draftwood.server.protocol.errors import ApiError
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.outputs import LoraInfo, Output, Step, StepStats
from draftwood.spec.scheduling.request import ModelInfo, Request
from draftwood.spec.utils import hub

log = logging.getLogger(__name__)

RESTART_WAITS_S = (0, 1, 2, 4, 8)  # before each try; when all have failed in a row, the server exits
WATCH_S, MAX_SILENT_WATCHES = 10.0, 30  # long enough for a first step that compiles kernels


class Supervisor:
    """A `Backend`. A request that may have killed engines runs alone. Otherwise every request is in the engine."""

    def __init__(
        self,
        load: Callable[[EngineConfig], object],
        config: EngineConfig,
        open_tap: Callable[[Any], Tap] | None = None,
        first: Spawned | None = None,
    ) -> None:
        """`load` and `open_tap` are pickled, and called in each new process: one for its engine, and one with it."""
        self.ready, self._spawned, self._preloaded = False, first, first.preloaded if first else ()
        self.on_problem: Callable[[str], None] = log.warning
        self._load, self._config, self._open_tap, self._has_served = load, config, open_tap, False
        self._replacing = asyncio.Lock()
        self._replaced: asyncio.Future[DraftReplaced | None] | None = None
        self._unfinished: dict[str, ResumableRequest] = {}  # by request id, oldest first
        self._in_engine: dict[str, ResumableRequest] = {}  # by attempt id
        self._alone: ResumableRequest | None = None
        self._outbox: list[Request | Abort | ReplaceDraft] = []
        self._loras: dict[str, LoraInfo] = {}  # the last engine's
        self._link: Link

    async def run(self, on_ready: Callable[[ModelInfo], None], on_step: Callable[[StepStats], None]) -> NoReturn:
        self._on_ready, self._on_step = on_ready, on_step
        build, has_draft = partial(self._load, self._config), self._config.draft not in ("off", "lookup")
        failure = await self._live_once(build)
        while failure is None:
            for tries, wait_s in enumerate(RESTART_WAITS_S):
                await asyncio.sleep(wait_s)
                failure = await self._live_once(build)
                # One death with no reason given may be a kill from outside, and no fault of the draft's.
                if failure and has_draft and (self._failure or tries):
                    log.error("the engine did not restart: %s; trying without the draft", failure)
                    failure = await self._live_once(partial(load_without_draft, self._load, self._config, str(failure)))
                if failure is None:
                    break
                log.error("the engine did not restart: %s", failure)
        raise failure

    def submit(self, request: Request, deliver: Deliver) -> None:
        entry = self._unfinished[request.id] = ResumableRequest(request, deliver)
        if self.ready and self._alone is None:
            self._send(entry)

    def abort(self, request_id: str) -> None:
        if (entry := self._unfinished.pop(request_id, None)) is not None:
            self._withdraw(entry)

    async def replace_draft(self, order: ReplaceDraft) -> ModelInfo:
        async with self._replacing:
            reply = None
            if self.ready:
                self._replaced = asyncio.get_running_loop().create_future()
                self._post(order)
                reply = await self._replaced
        if reply is None or reply.error:
            raise UserError(reply.error if reply else "the engine is restarting")
        return reply.info

    def replica_drafts(self) -> dict[str, str | None]:
        return {}

    async def _live_once(self, build: Callable[[], object]) -> UserError | None:
        """Run one process until it dies. Return why, if it never got as far as serving."""
        self._failure: UserError | None = None
        spawned, self._spawned = self._spawned or spawn(*self._preloaded, config=self._config), None
        async with engine_process(self._on_message, spawned) as (process, self._link):
            self._link.send(Start(hub.commits, build, self._open_tap, restart=self._has_served))
            await self._wait_for_death()
            served, self.ready = self.ready, False
            self._blame()
            self._on_replaced(None)
        if not served:
            return self._failure or died_loading(process.returncode)
        how, count = ending(process.returncode), len(self._unfinished)
        log.error("the engine ended with %s; restarting it for %d unfinished requests", how, count)
        self._on_step(StepStats())
        return None

    async def _wait_for_death(self) -> None:
        """Wait until the engine ends or hangs. Waits are counted, not seconds, so a suspended machine is no hang."""
        self._silent_watches = 0
        while self._silent_watches < MAX_SILENT_WATCHES:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._link.closed.wait(), WATCH_S)
                return
            self._silent_watches += bool(self._in_engine)
        log.error("the engine has not finished a step for %g s", WATCH_S * MAX_SILENT_WATCHES)

    def _on_message(self, message: Step | Refusal | ModelInfo | DraftReplaced | Problem | UserError) -> None:
        if isinstance(message, Step):
            self._silent_watches = 0
            self._on_step(message.stats)
            for output in message.outputs:
                self._on_output(output.request_id, output)
        elif isinstance(message, Refusal):
            self._on_output(message.request_id, message.error)
        elif isinstance(message, ModelInfo):
            self.ready = self._has_served = True
            self._follow_loras(message.loras)
            self._resume()
            self._on_ready(message)
        elif isinstance(message, DraftReplaced):
            self._on_replaced(message)
        elif isinstance(message, Problem):
            self.on_problem(message.text)
        else:
            self._failure = message

    def _follow_loras(self, loras: dict[str, LoraInfo]) -> None:
        """Trainers write over an adapter's folder. No answer may begin with the old weights and end with the new."""
        changed = {name for name, own in self._loras.items() if own.digest != loras[name].digest}
        for name in changed:
            log.warning("the files of the adapter %s have changed, and the engine now serves the new ones", name)
        for entry in [own for own in self._unfinished.values() if own.tokens and own.request.lora in changed]:
            if self._unfinished.pop(entry.request.id, None):
                entry.deliver(ApiError(503, "The adapter changed while the engine restarted.", code="adapter_changed"))
        self._loras = loras

    def _on_replaced(self, reply: DraftReplaced | None) -> None:
        if self._replaced and not self._replaced.done():
            self._replaced.set_result(reply)

    def _on_output(self, attempt_id: str, output: Output | Exception) -> None:
        if (entry := self._in_engine.get(attempt_id)) is None:
            return  # it was aborted while this step ran
        if isinstance(output, Exception) or output.finish:
            del self._in_engine[attempt_id], self._unfinished[entry.request.id]
        else:
            entry.advance(output)
        entry.deliver(output)
        if entry is self._alone and not (entry.suspect and attempt_id in self._in_engine):
            self._withdraw(entry)

    def _send(self, entry: ResumableRequest) -> None:
        self._post(entry.next_attempt())
        self._in_engine[entry.attempt_id] = entry

    def _post(self, message: Request | Abort | ReplaceDraft) -> None:
        """Messages of one turn of the event loop go in one pickle, so a prompt that choices share is sent once."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        batch, self._outbox = self._outbox, []
        self._link.send(batch)

    def _withdraw(self, entry: ResumableRequest) -> None:
        if self._in_engine.pop(entry.attempt_id, None) is not None:
            self._post(Abort(entry.attempt_id))
        if entry is self._alone:
            self._resume()

    def _resume(self) -> None:
        """Send an empty engine the first suspect alone, or else every unfinished request."""
        self._alone = next((entry for entry in self._unfinished.values() if entry.suspect), None)
        for entry in [self._alone] if self._alone else self._unfinished.values():
            self._send(entry)

    def _blame(self) -> None:
        for entry in self._in_engine.values():
            entry.blame()
        culprit, self._alone, self._in_engine = self._alone, None, {}
        if culprit is not None:
            del self._unfinished[culprit.request.id]
            message = "The engine died each time it ran this request, even alone."
            culprit.deliver(ApiError(500, message, code="engine_crashed"))
