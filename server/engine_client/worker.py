"""The engine's process. It ends when the front end closes the socket, and any exception ends it too."""

import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from draftwood.server.engine_client.draft_swap import DraftSwap
from draftwood.server.engine_client.intake import Intake
from draftwood.server.engine_client.warm_memory import note_needed_bytes, warming
from draftwood.server.engine_client.wire import Errand, Problem, ReplaceDraft, Start, Tap
from draftwood.server.logs import configure_logging, progress
from draftwood.spec.config import BUILT_IN_DRAFTS, EngineConfig
from draftwood.spec.errors import UserError, first_line
from draftwood.spec.utils import hub
from draftwood.spec.utils.channel import Channel
from draftwood.verify_kernels.cpu.machine import return_freed_memory
from draftwood.verify_kernels.errors import UnsupportedError

if TYPE_CHECKING:
    from draftwood.spec.engine import Engine

SLOW_IMPORTS = ("draftwood.build_engine", "transformers.models.auto.configuration_auto")
POLL_S = 0.002  # while a thread compiles a grammar or reads a draft
LULL_S = 2.0  # with no request, after which the tokenizer is made ready for grammars


def load_engine(config: EngineConfig) -> "Engine":
    """The usual builder. The front end can name it without importing torch."""
    from draftwood.build_engine import build_engine
    from draftwood.drafts.remedy import remedy

    before_bytes = psutil.Process().memory_info().rss
    engine = build_engine(config)
    note_needed_bytes(config, psutil.Process().memory_info().rss - before_bytes)
    target, kernels = engine.model.checkpoint, engine.model.kernels
    rounded = config.quantize != "none" or target.quantization.method or target.has_blocks
    weight_bits = 8 * kernels.dtype.itemsize if kernels.draft_quantize == "int8" and not rounded else None
    engine.info = replace(engine.info, remedy=remedy(config, target), weight_bits=weight_bits)
    return engine


def load_without_draft(load: Callable[[EngineConfig], Any], config: EngineConfig, reason: str) -> Any:
    """Restart with lookup, when the draft's files no longer load. The config still names them, for a later reload."""
    engine = load(replace(config, draft="lookup"))
    words = f"lookup, since the draft {config.draft} did not load: {reason}"
    inner = unwrapped(engine)
    inner.config, inner.info = config, replace(inner.info, draft=words, remedy=None)
    return engine


def load_late(load: Callable[[EngineConfig], object], config: EngineConfig) -> object:
    """For a fleet that is already serving. A draft that was damaged since must not keep a new replica out."""
    try:
        return load(config)
    except (UserError, OSError) as error:
        if config.draft in BUILT_IN_DRAFTS:
            raise
        reason = first_line(error)
    return load_without_draft(load, config, reason)  # out here, where the first model has been freed


def unwrapped(engine: Any) -> "Engine":
    """Beside a prefill pool, the engine is inside a `KVConnector`."""
    return getattr(engine, "engine", engine)


def work(channel: Channel) -> None:
    try:
        while isinstance(start := channel.receive(), Errand):
            hub.commits.update(start.commits)
            channel.send(start.run())
        hub.commits.update(start.commits)
        engine = start.build()
        progress.debug("the engine's process has built %s", engine.info)
        tap = open_tap(start, engine, channel)
    except (UserError, UnsupportedError, OSError) as error:
        channel.send(UserError(str(error)))
        return
    gc.collect()
    return_freed_memory()  # loading leaves about 100 MB
    gc.freeze()  # or each full collection would walk torch and transformers, and stall every stream
    channel.send(engine.info)
    serve(engine, tap, channel)


def open_tap(start: Start, engine: "Engine", channel: Channel) -> Tap | None:
    try:
        return start.open_tap(engine) if start.open_tap else None
    except (UserError, OSError) as error:
        if not start.restart:
            raise
        channel.send(Problem(f"cannot record: {error}"))
        return None


def serve(engine: "Engine", tap: Tap | None, channel: Channel) -> NoReturn:
    def message_arrives(within_s: float) -> bool:
        return bool(select.select([channel.link], [], [], within_s)[0])

    intake, swap, prepared = Intake(engine, tap), None, False
    while True:
        resting = engine.idle and not intake.pending and swap is None
        if resting and not prepared and not message_arrives(0 if tap else LULL_S):  # a tap needs every lull
            engine.grammars.prepare()
            prepared = True
        if tap:
            if resting:
                tap.use_idle_time(message_arrives)
            for text in tap.take_problems():
                channel.send(Problem(text))
        for message in chain.from_iterable(channel.drain(wait=resting)):
            if isinstance(message, ReplaceDraft):  # the front end sends one at a time
                swap = DraftSwap(unwrapped(engine), message)
            else:
                intake.take(message)
        if swap and swap.ready:
            channel.send(swap.finish())
            swap = None
        for refusal in intake.add_ready():
            channel.send(refusal)
        if engine.idle and (intake.pending or swap):
            time.sleep(POLL_S)
            continue
        step = engine.step()
        if tap:
            tap.after_step(step)
        channel.send(step)


def main() -> None:
    # Ctrl-C and service managers signal the whole group, and the front end needs the engine while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    configure_logging(sys.stdout)
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)  # the front end learns of a death from the socket, so no child may keep it open
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch puts large tensors on huge pages, which fault in sooner
    gc.disable()  # collecting among so many new modules would take a quarter of the time
    with warming(int(sys.argv[2])):
        for name in sys.argv[3:]:
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with link, suppress(EOFError, ConnectionError):
        work(Channel(link))
    gc.unfreeze()  # frozen cycles are never freed, and nanobind would report the kernels that they hold as leaks


if __name__ == "__main__":
    main()
