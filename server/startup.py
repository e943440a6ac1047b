"""Loading the tokenizer and the engine, and opening the service when both are there."""

import asyncio
import gc
import logging
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

from draftwood.server.logs import progress
from draftwood.server.preparation import in_daemon_thread
from draftwood.server.protocol.input_processor import InputProcessor
from draftwood.server.service import Service
from draftwood.spec.scheduling.request import ModelInfo

log = logging.getLogger(__name__)

PROGRESS_S = 15


async def run_backend(
    service: Service,
    pin_commits: Callable[[], None],
    pickled_tokenizer: Callable[[], bytes],
    on_open: Callable[[str], None],
) -> None:
    """Run until cancelled. `on_open` gets the engine in words, once requests may come."""
    loaded: asyncio.Future[ModelInfo] = asyncio.get_running_loop().create_future()
    config, name = service.config, service.config.served_model_name[0]

    def on_ready(info: ModelInfo) -> None:
        service.on_ready(info)
        if loaded.done():
            log.info("the engine is back (draft: %s)", info.draft)
        else:
            loaded.set_result(info)

    async def open_service(pickled: bytes) -> None:
        tokenizer = await in_daemon_thread(partial(pickle.loads, pickled))
        del pickled  # with --learn this function never returns, and would keep those bytes
        info = await loaded
        defaults = info.sampling_defaults | config.sampling_defaults
        draft = await service.drafts.settle()
        service.open(InputProcessor(tokenizer, replace(info, sampling_defaults=defaults)))
        gc.freeze()
        on_open(f"{name} (kernels: {info.backend}; draft: {draft})")
        if service.drafts.learning:
            await service.drafts.learning.run()

    async def report_progress() -> None:
        progress.info("loading %s", name)
        for waits in count(1):
            await asyncio.sleep(PROGRESS_S)
            if service.health.loaded:
                return
            progress.info("still loading %s after %d s", name, waits * PROGRESS_S)

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(report_progress())
            await in_daemon_thread(pin_commits)
            group.create_task(open_service(await in_daemon_thread(pickled_tokenizer)))
            group.create_task(service.backend.run(on_ready, service.on_step))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
