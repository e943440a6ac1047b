"""The server's life: listen, load, serve, drain."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import uvicorn

from draftwood.server.engine_client.backend import Backend
from draftwood.server.http.app import build_app
from draftwood.server.http.connections import ACCEPT_BATCH, bounded_protocol, connection_limit
from draftwood.server.http.listener import BACKLOG
from draftwood.server.http.middleware import Middleware
from draftwood.server.service import Service
from draftwood.server.settings import CaptureTraffic, ServerConfig
from draftwood.server.startup import run_backend
from draftwood.training.learning.host import LearningHost

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 620  # longer than any common proxy's, so that the proxy is the one to close an idle connection
LAST_WRITES_S = 2
SWITCH_INTERVAL_S = 0.001  # after each system call, the event loop waits this long for each busy thread


class HttpServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """uvicorn would stop listening at once, and then wait without a deadline."""
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Lengthen the kernel's queue. asyncio sets it to `backlog`, which is also how many it accepts at once."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)


async def serve(
    config: ServerConfig,
    listener: socket.socket,
    backend: Backend,
    pin_commits: Callable[[], None],
    pickled_tokenizer: Callable[[], bytes],
    capture: CaptureTraffic | None = None,
    learning: LearningHost | None = None,
) -> None:
    """Return once a signal has drained the server. Raise `UserError` if the model cannot be served."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    service = Service(config, backend, capture, learning)
    backend.on_problem = service.drafts.on_problem
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    host, port = listener.getsockname()[:2]
    http = HttpServer(
        uvicorn.Config(
            Middleware(build_app(service), service, host),
            http=bounded_protocol(connection_limit(config.places)),
            backlog=ACCEPT_BATCH,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=LAST_WRITES_S,
        )
    )
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    serving = asyncio.create_task(http.serve([listener]))  # from the start, so that liveness holds while loading

    def announce(about: str) -> None:
        log.info("listening on %s with %s; the dashboard is at %s/dashboard", url, about, url)

    running = run_backend(service, pin_commits, pickled_tokenizer, announce)
    tasks = [asyncio.create_task(work) for work in (running, drain(service, signals))]
    try:
        done, _ = await asyncio.wait([serving, *tasks], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        service.fail_all()
        http.should_exit = True
        for task in tasks:
            task.cancel()
        await asyncio.gather(serving, *tasks, asyncio.to_thread(service.monitor.close), return_exceptions=True)


async def drain(service: Service, signals: asyncio.Queue[int]) -> None:
    await signals.get()
    log.info("draining for up to %g s; signal again to stop now", service.config.drain_timeout_s)
    impatience = asyncio.create_task(signals.get())
    impatience.add_done_callback(lambda _: service.fail_all())
    await service.drain()
    impatience.cancel()
