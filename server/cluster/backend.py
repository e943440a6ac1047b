"""The front end's side of the cluster. It remembers every stream's tokens, so a replica holds nothing that matters."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import ray
from ray import serve
from ray.exceptions import RayError

from draftwood.server.cluster.application import deploy
from draftwood.server.cluster.fleet import Fleet
from draftwood.server.cluster.reports import FleetState, Reloaded, Report, ReportServer
from draftwood.server.cluster.settings import ClusterConfig
from draftwood.server.engine_client.backend import Deliver
from draftwood.server.engine_client.resumption import ResumableRequest
from draftwood.server.engine_client.wire import ReplaceDraft
from draftwood.server.protocol.errors import ApiError
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.outputs import Output, StepStats
from draftwood.spec.scheduling.request import ModelInfo, Request

log = logging.getLogger(__name__)

MAX_STRIKES = 6  # replicas that may be lost under one request before it gets any further
RELOAD_S, RELOAD_POLL_S = 300.0, 0.05


class Cluster:
    """A `Backend`."""

    on_problem: Callable[[str], None]  # replicas have no tap

    def __init__(self, cluster: ClusterConfig, engine: EngineConfig, resources: dict[str, int], name: str) -> None:
        self._report_server = ReportServer(ray.util.get_node_ip_address())
        self._handle = deploy(cluster, engine, resources, name, self._report_server.address)
        self._name, self._shared = name, cluster.ray_address is not None
        self._fleet = Fleet()
        self._info: ModelInfo | None = None  # once every replica has first come up
        self._open: dict[str, tuple[ResumableRequest, asyncio.Task[None]]] = {}  # by request id
        self._attempts: dict[str, ResumableRequest] = {}  # by attempt id
        self._replacing = asyncio.Lock()
        self.ready = False

    async def run(self, on_ready: Callable[[ModelInfo], None], on_step: Callable[[StepStats], None]) -> NoReturn:
        self._on_ready, self._on_step = on_ready, on_step
        async with self._report_server.open() as reports:
            try:
                while True:
                    for report in await reports.take():
                        self._read(report)
                    await self._update_readiness()
            except RayError as error:
                raise UserError(f"lost the Ray cluster: {type(error).__name__}") from None
            finally:
                if self._shared:  # a private Ray ends with this process
                    with suppress(RayError, TimeoutError):
                        await asyncio.to_thread(serve.delete, self._name)

    def submit(self, request: Request, deliver: Deliver) -> None:
        entry = ResumableRequest(request, deliver)
        self._open[request.id] = entry, asyncio.create_task(self._dispatch(entry))

    def abort(self, request_id: str) -> None:
        if request_id in self._open:
            self._close(request_id).cancel()

    async def replace_draft(self, order: ReplaceDraft) -> ModelInfo:
        """Each replica reads the folder for itself. No text depends on the draft, so they may safely differ."""
        async with self._replacing:
            self._report_server.state = state = FleetState(self._report_server.state.reloads + 1, True)
            names = [name for name, replica in self._fleet.replicas.items() if replica.info]
            outcomes: dict[str, Reloaded | None] = dict.fromkeys(names)
            end_s = time.monotonic() + RELOAD_S
            while not all(outcomes.values()) and time.monotonic() < end_s:
                await asyncio.sleep(RELOAD_POLL_S)
                outcomes = {name: outcomes[name] or self._fleet.reload_outcome(name, state.reloads) for name in names}
        errors = {name: each.error if each else "it is still reading the draft" for name, each in outcomes.items()}
        failures = {name: error for name, error in errors.items() if error}
        if failures.keys() == errors.keys() and len(set(failures.values())) <= 1:
            raise UserError(next(iter(failures.values()), "every replica is restarting"))
        if failures:
            reasons = "; ".join(f"{name}: {error}" for name, error in failures.items())
            message = f"{len(names) - len(failures)} of {len(names)} replicas took the new draft. Not {reasons}."
            log.warning("%s", message)
            raise ApiError(
                409, message, code="draft_partly_replaced" if len(failures) < len(names) else "draft_not_replaced"
            )
        assert self._info
        self._info = replace(self._info, draft=next(filter(None, map(self.replica_drafts().get, names)), ""))
        return self._info

    def replica_drafts(self) -> dict[str, str | None]:
        return {name: replica.info.draft if replica.info else None for name, replica in self._fleet.replicas.items()}

    def _close(self, request_id: str) -> asyncio.Task[None]:
        entry, task = self._open.pop(request_id)
        self._attempts.pop(entry.attempt_id, None)
        return task

    async def _dispatch(self, entry: ResumableRequest) -> None:
        """Hand a request to one replica after another, until one has reported its last output."""
        while entry.strikes < MAX_STRIKES:
            call = self._handle.generate.remote(entry.next_attempt())
            self._attempts[entry.attempt_id] = entry
            try:
                await call
                return
            except asyncio.CancelledError:
                call.cancel()
                raise
            except Exception as error:
                if self._attempts.pop(entry.attempt_id, None) is None:
                    return  # it had finished
                log.warning("a replica was lost (%s); its request carries on elsewhere", type(error).__name__)
            entry.blame()
            await asyncio.sleep(0.05 * 2**entry.strikes)
        self._close(entry.request.id)
        entry.deliver(ApiError(503, "Every replica that took this request was lost.", code="replicas_lost"))

    async def _update_readiness(self) -> None:
        if self._fleet.forget_silent(time.monotonic()):
            self._publish_stats(StepStats())
        if self._info is None and await self._deployed() and self._fleet.engines:
            self._info = self._fleet.info()
            self._report_server.state = FleetState(has_served=True)
            self._on_ready(self._info)
        self.ready = bool(self._info and self._fleet.engines)
        if self._info and not self._fleet.replicas:
            await asyncio.to_thread(serve.status)  # raises if Ray itself has gone

    async def _deployed(self) -> bool:
        application = (await asyncio.to_thread(serve.status)).applications[self._name]
        if application.status == "DEPLOY_FAILED":
            reasons = [application.message, *(pool.message for pool in application.deployments.values())]
            raise UserError(f"the replicas did not start: {max(reasons, key=len).strip().splitlines()[-1]}")
        return bool(application.status == "RUNNING")

    def _read(self, report: Report) -> None:
        replica = self._fleet.update(report, time.monotonic())
        for item in report.items:
            if isinstance(item, StepStats):
                replica.last = item
                self._publish_stats(item)
            elif isinstance(item, ModelInfo):
                replica.starts += 1
                if self._info:
                    log.info("replica %s is ready (draft: %s)", report.sender, item.draft)
                    if replica.starts > 1:
                        self._on_ready(self._info)
            elif isinstance(item, UserError):
                if self._info is None:
                    raise item
                log.error("replica %s has no engine: %s", report.sender, item)
            else:
                self._deliver(*item)

    def _publish_stats(self, stats: StepStats) -> None:
        if self._info:
            self._on_step(self._fleet.total(stats, self._info.kv_pages))

    def _deliver(self, attempt_id: str, output: Output | Exception) -> None:
        if (entry := self._attempts.get(attempt_id)) is None:
            return  # aborted, or already carrying on elsewhere from an earlier token
        if isinstance(output, Exception) or output.finish:
            self._close(entry.request.id)
        else:
            entry.advance(output)
        entry.deliver(output)
