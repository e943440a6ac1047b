"""Commands that start the real server with a fault built in. A request's `cache_salt` sets it off."""

import sys
import time


def command(name):
    return [sys.executable, "-c", f"from tests.server.faults import {name}; {name}()"]


def load_with_failing_drafter(config):
    from draftwood.server.engine_client.worker import load_engine

    engine = load_engine(config)
    lookup = next(drafter for drafter in engine.drafter_set.drafters if drafter.name == "lookup")
    expand = lookup.expand

    def expand_or_fail(nodes):
        if any(node.tree.sequence.request.cache_salt == "fail" for node in nodes):
            raise RuntimeError
        return expand(nodes)

    lookup.expand = expand_or_fail
    return engine


def failing_drafter():
    from draftwood import cli
    from draftwood.commands import serve

    serve.load_engine = load_with_failing_drafter
    sys.exit(cli.main())


def tight_limits():
    """Over the scripted engine, with limits that a test can reach, and a preparation that can last for ever."""
    from draftwood.server import health
    from draftwood.server.http import connections
    from draftwood.server.http.routes import reading
    from draftwood.server.protocol.input_processor import InputProcessor
    from tests.server import scripted

    connections.HEADERS_S, connections.MAX_CONNECTIONS, connections.MAX_HELD_BYTES = 2, 40, 1 << 20
    reading.BODY_S, health.STALLED_S = 3, 2
    choices = InputProcessor.choices

    def choices_or_hang(self, body, *args, **kwargs):
        if body.cache_salt == "never prepared":
            print("preparing for ever", flush=True)
            time.sleep(3600)
        return choices(self, body, *args, **kwargs)

    InputProcessor.choices = choices_or_hang
    scripted.main()
