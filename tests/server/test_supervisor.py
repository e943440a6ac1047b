import asyncio
from functools import partial
from pathlib import Path

from draftwood.server.supervisor import Supervisor
from draftwood.spec.config import EngineConfig
from draftwood.spec.request import Request, Sampling
from tests.server.scripted import EOS, ScriptedEngine

SCRIPT = list(range(100, 300))


def test_suspects_are_tried_alone_and_only_the_guilty_fail(monkeypatch):
    """The guilty stand before, between and after the innocent, and one leaves while it is being tried."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    names = ["poison-1", "a", "leaver", "poison-2", "b", "poison-3"]
    tokens, endings = {name: [] for name in names}, {}

    async def main():
        supervisor, done = Supervisor(partial(ScriptedEngine, EngineConfig())), asyncio.Event()

        def deliver(name, news):
            if isinstance(news, Exception):
                endings[name] = news.code
            else:
                tokens[name] += news.tokens
                if name == "leaver" and len(tokens[name]) >= 10:
                    supervisor.abort(name)
                    endings[name] = "left"
                elif news.finish:
                    endings[name] = news.finish
            if len(endings) == len(names):
                done.set()

        for name in names:
            options = {"prediction": SCRIPT, "cache_salt": name.split("-")[0], "sampling": Sampling(top_k=2)}
            supervisor.submit(Request(id=name, prompt=[1], max_tokens=999, **options), partial(deliver, name))
        running = asyncio.create_task(supervisor.run(lambda info: None, lambda stats: None))
        await asyncio.wait_for(done.wait(), 300)
        running.cancel()

    asyncio.run(main())
    crashed = {name: "engine_crashed" for name in names if "poison" in name}
    assert endings == {"a": "stop", "b": "stop", "leaver": "left", **crashed}
    assert tokens["a"] == tokens["b"] == [*SCRIPT, EOS]
