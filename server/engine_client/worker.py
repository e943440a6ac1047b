"""The engine's process. It ends when the front end closes the socket, and any exception ends it too."""

import gc
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from draftwood.server.engine_client.intake import Intake
from draftwood.server.logs import configure_logging
from draftwood.spec.channel import Channel
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.models import hub
from draftwood.verify_kernels.cpu.machine import return_freed_memory
from draftwood.verify_kernels.errors import UnsupportedError

if TYPE_CHECKING:
    from draftwood.spec.engine import Engine

COMPILE_POLL_S = 0.002


def load_engine(config: EngineConfig) -> "Engine":
    """The usual builder. The front end can name it without importing torch."""
    from draftwood.drafts.loader import build_engine

    engine = build_engine(config)
    engine.grammars.prepare()
    return engine


def work(channel: Channel) -> None:
    commits, build = channel.receive()
    hub.commits.update(commits)
    try:
        engine = build()
    except (UserError, UnsupportedError, OSError) as error:
        channel.send(UserError(str(error)))
        return
    gc.collect()
    return_freed_memory()  # loading leaves about 100 MB
    gc.freeze()  # or each full collection would walk torch and transformers, and stall every stream
    channel.send(engine.info)
    intake = Intake(engine)
    while True:
        for batch in channel.drain(wait=engine.idle and not intake.pending):
            for message in batch:
                intake.take(message)
        for refusal in intake.add_ready():
            channel.send(refusal)
        if engine.idle and intake.pending:
            time.sleep(COMPILE_POLL_S)
        else:
            channel.send(engine.step())


def main() -> None:
    # Ctrl-C and service managers signal the whole group, and the front end needs the engine while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    configure_logging(sys.stdout)
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)  # the front end learns of a death from the socket, so no child may keep it open
    with link, suppress(EOFError, ConnectionError):
        work(Channel(link))


if __name__ == "__main__":
    main()
