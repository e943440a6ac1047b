import asyncio
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from draftwood.server.engine_client.supervisor import Supervisor
from draftwood.spec.config import EngineConfig
from draftwood.spec.outputs import LoraInfo, Output
from draftwood.spec.sampling.params import SamplingParams
from draftwood.spec.scheduling.request import Request
from draftwood.spec.utils.channel import pack
from tests.server.scripted import EOS, ScriptedEngine

SCRIPT = list(range(100, 300))


@pytest.fixture(autouse=True)
def importable_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))


def supervise(names, script=SCRIPT):
    """Each request's tokens and ending. Its name is its fault, if it has one."""
    tokens, endings = {name: [] for name in names}, {}

    async def main():
        supervisor, done = Supervisor(ScriptedEngine, EngineConfig()), asyncio.Event()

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
            options = {"prediction": script, "cache_salt": name.split("-")[0], "sampling": SamplingParams(top_k=2)}
            supervisor.submit(
                Request(id=name, prompt=[1], max_tokens=len(SCRIPT) + 1, **options), partial(deliver, name)
            )
        running = asyncio.create_task(supervisor.run(lambda info: None, lambda stats: None))
        await asyncio.wait_for(done.wait(), 300)
        running.cancel()

    asyncio.run(main())
    return tokens, endings


def test_suspects_are_tried_alone_and_only_the_guilty_fail():
    names = ["poison-1", "a", "leaver", "poison-2", "b", "poison-3"]  # one leaves while it is being tried
    tokens, endings = supervise(names)
    crashed = {name: "engine_crashed" for name in names if "poison" in name}
    assert endings == {"a": "stop", "b": "stop", "leaver": "left", **crashed}
    assert tokens["a"] == tokens["b"] == [*SCRIPT, EOS]


def test_an_engine_that_hangs_is_replaced(monkeypatch):
    monkeypatch.setattr("draftwood.server.engine_client.supervisor.WATCH_S", 0.03)
    assert supervise(["hang"]) == ({"hang": [*SCRIPT, EOS]}, {"hang": "stop"})


def test_what_choices_share_is_sent_once(monkeypatch):
    sent, script = [], list(range(1000, 9000))
    monkeypatch.setattr("draftwood.server.engine_client.process.pack", lambda each: sent.append(pack(each)) or sent[-1])
    tokens, _ = supervise([f"choice-{n}" for n in range(32)], script)
    assert all(each == script[: len(SCRIPT) + 1] for each in tokens.values())
    assert sum(map(len, sent)) < 2 * len(pack(script))


def test_an_answer_that_has_begun_never_goes_on_with_an_adapters_new_weights():
    def info(**digests):
        loras = {name: LoraInfo(1, digest, frozenset(), {}) for name, digest in digests.items()}
        return replace(ScriptedEngine(EngineConfig()).info, loras=loras)

    async def main():
        supervisor, failed = Supervisor(ScriptedEngine, EngineConfig()), []
        supervisor._on_ready, supervisor._flush = [].append, list
        supervisor._on_message(info(same="1", changed="2"))
        for name in ("same begun", "changed begun", "changed waiting"):
            request = Request(id=name, prompt=[1], max_tokens=9, lora=name.split()[0])
            supervisor.submit(request, lambda news, name=name: isinstance(news, Exception) and failed.append(name))
            if name.endswith("begun"):
                supervisor._on_output(f"{name}#1", Output(name, [5]))
        supervisor._on_message(info(same="1", changed="3"))
        assert failed == ["changed begun"]
        assert [request.id for request in supervisor._outbox[3:]] == ["same begun#2", "changed waiting#2"]

    asyncio.run(main())
