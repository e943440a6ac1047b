"""One replica: a Ray Serve actor that keeps an engine process alive, as a single server does."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from ray import serve
from ray.serve.handle import DeploymentHandle

from draftwood.server.cluster.placement import Prefixes, block_names
from draftwood.server.cluster.reports import Address, BatchQueue, Reloaded, Report, ReportClient, ReportItem
from draftwood.server.cluster.settings import ClusterConfig
from draftwood.server.engine_client.supervisor import Supervisor
from draftwood.server.engine_client.wire import ReplaceDraft
from draftwood.server.engine_client.worker import load_engine, load_late
from draftwood.server.logs import configure_logging, set_log_level
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.outputs import Output
from draftwood.spec.parallel.kv_transfer import Export, Exported, Import, KVPayload
from draftwood.spec.scheduling.request import ModelInfo, Request
from draftwood.spec.utils import hub

log = logging.getLogger(__name__)

ACCEPT_S = 3.0  # for a prefill replica to take a prompt; Serve would hold the call until a dead pool was back
TRANSFER_S = 120.0
EXIT_DELAY_S = 5.0  # for the front end to report a failure to load in one line, before Serve does so at length


def load_connector(config: EngineConfig) -> object:
    from draftwood.spec.parallel.kv_connector import KVConnector  # imports torch, which only the engine's process needs

    return KVConnector(load_engine(config))


def keep_grpc_on_loopback() -> None:
    """Serve opens a gRPC port on every interface just after a replica's constructor, and has no setting for that.

    So in this process gRPC's two public ways to add a port are wrapped, to take loopback for any address.
    """

    def on_loopback(add_port: Callable[..., int]) -> Callable[..., int]:
        return lambda server, address, *rest: add_port(server, f"127.0.0.1:{address.rpartition(':')[2]}", *rest)

    server_class = type(grpc.aio.server())
    for name in ("add_insecure_port", "add_secure_port"):
        setattr(server_class, name, on_loopback(getattr(server_class, name)))


class Replica:
    async def __init__(  # type: ignore[misc]
        self,
        cluster: ClusterConfig,
        engine: EngineConfig,
        commits: dict[str, str],
        log_level: str,
        address: Address,
        decodes: bool,
        pool: DeploymentHandle | None,
    ) -> None:
        """Serve routes nothing here until this returns. `pool` is the prefill pool, for a replica that uses one."""
        if not cluster.ray_address:
            keep_grpc_on_loopback()
        hub.commits.update(commits)
        configure_logging(None)
        set_log_level(log_level)
        self._cluster, self._decodes, self._pool = cluster, decodes, pool
        self._client = await ReportClient.connect(address)
        self._name = serve.get_replica_context().replica_id.unique_id
        # Asked before the draft is read, so that a reload which comes during the load is not missed.
        self._state = await self._client.send(Report(self._name, decodes, None, []))
        self._reloaded, self._reported = Reloaded(self._state.reloads), asyncio.Event()
        load = load_connector if cluster.prefill_replicas else load_engine
        self._engine = Supervisor(partial(load_late, load) if self._state.has_served else load, engine)
        self._outbox = BatchQueue[ReportItem]()
        self._sent = asyncio.Event()  # set once what is in the outbox now has reached the front end
        self._loaded = asyncio.Event()
        self._tasks = [
            asyncio.create_task(run()) for run in (self._run_engine, self._send_reports, self._follow_reloads)
        ]
        for task in self._tasks:
            task.add_done_callback(lambda _: os._exit(1))  # its requests go elsewhere, and Serve starts another
        await self._loaded.wait()

    async def generate(self, request: Request) -> None:
        """Return only when the front end has the last output. So if any token is lost, this call fails."""
        start_s = time.monotonic()
        imported, sent = await self._prefill_elsewhere(request), self._sent
        pool_s = time.monotonic() - start_s

        def report(output: Output | Exception) -> None:
            nonlocal sent
            if imported and isinstance(output, Output):  # tokens that the pool computed do not count as cached
                cached = max(output.cached_tokens - imported, 0)
                output = replace(output, cached_tokens=cached, running_s=output.running_s + pool_s)
            self._outbox.put((request.id, output))
            sent = self._sent

        await self._run(request, report)
        await sent.wait()

    async def prefill(self, request: Export) -> AsyncIterator[Output | Exception | None]:
        yield None  # tells the caller that a replica has taken the prompt
        yield await self._run(request)

    async def _run(self, request: Request, each: Callable[[Any], None] = lambda output: None) -> Output | Exception:
        """Returns the last output. Cancelling it aborts the request."""
        last: asyncio.Future[Output | Exception] = asyncio.get_running_loop().create_future()

        def deliver(output: Output | Exception) -> None:
            each(output)
            if (isinstance(output, Exception) or output.finish) and not last.done():
                last.set_result(output)

        self._engine.submit(request, deliver)
        try:
            return await last
        finally:
            self._engine.abort(request.id)

    async def _prefill_elsewhere(self, request: Request) -> int:
        """Fill this engine's prefix cache from the pool. Returns how many tokens the pool computed for it."""
        if self._pool is None or request.prompt_logprobs is not None:
            return 0
        names = block_names(request)
        if len(request.prompt) - self._prefixes.known_tokens(names) < self._cluster.prefill_min_tokens:
            self._prefixes.add(names)
            return 0
        fields = "id", "prompt", "priority", "cache_salt", "lora"
        prompt: dict[str, Any] = {name: getattr(request, name) for name in fields}
        try:
            payload, cached = await fetch(self._pool, Export(**prompt))
            receipt = await self._run(Import(**prompt, payload=payload))
            if isinstance(receipt, Exception):
                raise receipt
        except Exception as error:  # whatever went wrong, this engine can do the work itself
            log.warning("a transfer from the prefill pool failed (%s); prefilling here", type(error).__name__)
            return 0
        finally:
            self._prefixes.add(names)
        return min(receipt.cached_tokens, len(request.prompt) - cached)

    def _use(self, info: ModelInfo) -> None:
        """A new engine or a new draft starts with an empty prefix cache."""
        self._info, self._prefixes = info, Prefixes(info.kv_pages * info.page_tokens)

    def _on_ready(self, info: ModelInfo) -> None:
        self._use(info)
        self._outbox.put(info)
        self._loaded.set()

    async def _run_engine(self) -> None:
        try:
            await self._engine.run(self._on_ready, self._outbox.put)
        except UserError as error:
            self._outbox.put(error)
            await self._sent.wait()
            await asyncio.sleep(0 if self._loaded.is_set() else EXIT_DELAY_S)

    async def _follow_reloads(self) -> None:
        """Each is tried once, so that a draft which kills the engine is not read again and again."""
        while await self._reported.wait():
            self._reported.clear()
            if self._engine.ready and (reloads := self._state.reloads) > self._reloaded.reloads:
                try:
                    self._use(await self._engine.replace_draft(ReplaceDraft(None, None)))
                    self._reloaded = Reloaded(reloads)
                except UserError as error:
                    self._reloaded = Reloaded(reloads, str(error))

    async def _send_reports(self) -> None:
        """Send one report at a time, which keeps them in order."""
        with suppress(OSError, EOFError):
            while True:
                items = await self._outbox.take()
                sent, self._sent = self._sent, asyncio.Event()
                info = self._info if self._engine.ready else None
                self._state = await self._client.send(Report(self._name, self._decodes, info, items, self._reloaded))
                sent.set()
                self._reported.set()
        await asyncio.sleep(EXIT_DELAY_S)  # the front end is leaving, and Ray would report this exit as a crash


async def fetch(pool: DeploymentHandle, request: Export) -> tuple[KVPayload, int]:
    """A prompt's pages, and how many of its tokens the pool had cached."""
    replies: Any = pool.options(stream=True).prefill.remote(request)
    try:
        await asyncio.wait_for(anext(replies), ACCEPT_S)
        reply = await asyncio.wait_for(anext(replies), TRANSFER_S)
    except BaseException:
        replies.cancel()
        raise
    if not isinstance(reply, Exported) or reply.payload is None:
        raise LookupError("the pool sent no pages")
    return reply.payload, reply.cached_tokens
