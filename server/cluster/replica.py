"""One replica: a Ray Serve actor that keeps an engine process alive, as a single server does."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from draftwood.server.cluster.mailbox import Address, Item, Letter, Sender, Tray
from draftwood.server.cluster.placement import Prefixes, block_names
from draftwood.server.cluster.settings import ClusterConfig
from draftwood.server.engine_client.supervisor import Supervisor
from draftwood.server.engine_client.worker import load_engine
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.outputs import Output
from draftwood.spec.parallel.kv_transfer import Export, Exported, Import, KVPayload
from draftwood.spec.scheduling.request import ModelInfo, Request

log = logging.getLogger(__name__)

ACCEPT_S = 3.0  # for a prefill replica to take a prompt; Serve would hold the call until a dead pool was back
TRANSFER_S = 120.0
LAST_WORDS_S = 5.0  # for the front end to report a failure to load in one line, before Serve does so at length


def load_courier(config: EngineConfig) -> object:
    from draftwood.spec.parallel.kv_connector import KVConnector  # imports torch, which only the engine's process needs

    return KVConnector(load_engine(config))


def stay_on_loopback() -> None:
    """Serve opens a port on every interface for each replica, just after this runs, and has no setting for it."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


class Replica:
    async def __init__(  # type: ignore[misc]
        self,
        cluster: ClusterConfig,
        engine: EngineConfig,
        mailbox: Address,
        decodes: bool,
        pool: DeploymentHandle | None,
    ) -> None:
        """Serve routes nothing here until this returns. `pool` is the prefill pool, for a replica that uses one."""
        if not cluster.ray_address:
            stay_on_loopback()
        self._cluster, self._decodes, self._pool = cluster, decodes, pool
        self._sender = await Sender.connect(mailbox)
        self._engine = Supervisor(partial(load_courier if cluster.prefill_replicas else load_engine, engine))
        self._outbox = Tray[Item]()
        self._posted = asyncio.Event()  # set once what is in the outbox now has reached the mailbox
        self._loaded = asyncio.Event()
        self._tasks = [asyncio.create_task(work) for work in (self._run_engine(), self._post_letters())]
        for task in self._tasks:
            task.add_done_callback(lambda _: os._exit(1))  # its requests go elsewhere, and Serve starts another
        await self._loaded.wait()

    async def answer(self, request: Request) -> None:
        """Returns only when the last output is in the mailbox. So a call that fails is the one sign of lost tokens."""
        imported, posted = await self._prefill_elsewhere(request), self._posted

        def post(news: Output | Exception) -> None:
            nonlocal posted
            if imported and isinstance(news, Output):  # the caller is told only of work that was really saved
                news = replace(news, cached_tokens=max(news.cached_tokens - imported, 0))
            self._outbox.put((request.id, news))
            posted = self._posted

        await self._run(request, post)
        await posted.wait()

    async def prefill(self, request: Export) -> AsyncIterator[Output | Exception | None]:
        yield None  # taken
        yield await self._run(request)

    async def _run(self, request: Request, each: Callable[[Any], None] = lambda news: None) -> Output | Exception:
        """Returns the last news. Cancelling it aborts the request."""
        last: asyncio.Future[Output | Exception] = asyncio.get_running_loop().create_future()

        def deliver(news: Output | Exception) -> None:
            each(news)
            if (isinstance(news, Exception) or news.finish) and not last.done():
                last.set_result(news)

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
        prompt: dict[str, Any] = {name: getattr(request, name) for name in ("id", "prompt", "priority", "cache_salt")}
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

    def _on_ready(self, info: ModelInfo) -> None:
        self._info, self._prefixes = info, Prefixes(info.kv_pages * info.page_tokens)
        self._outbox.put(info)
        self._loaded.set()

    async def _run_engine(self) -> None:
        try:
            await self._engine.run(self._on_ready, self._outbox.put)
        except UserError as error:
            self._outbox.put(error)
            await self._posted.wait()
            await asyncio.sleep(0 if self._loaded.is_set() else LAST_WORDS_S)

    async def _post_letters(self) -> None:
        """One at a time, which keeps them in order."""
        name = serve.get_replica_context().replica_id.unique_id
        with suppress(OSError, EOFError):
            while True:
                items = await self._outbox.take()
                posted, self._posted = self._posted, asyncio.Event()
                await self._sender.post(Letter(name, self._decodes, self._info if self._engine.ready else None, items))
                posted.set()
        await asyncio.sleep(LAST_WORDS_S)  # the front end is leaving, and Ray would report this exit as a crash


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
