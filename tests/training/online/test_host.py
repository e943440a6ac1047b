"""The front end's side, over a folder of made-up versions and a learner that does as it is told."""

import asyncio
import json
import sys

import psutil
import pytest

from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.training.online import host
from draftwood.training.online.folder import Gain, LearnFolder
from draftwood.training.online.settings import LearnConfig

SLEEPER = """
import time
from draftwood.training.online.learner import give_way
give_way()
print('["started", ""]', flush=True)
time.sleep(600)
"""


def publish(folder):
    parent = folder.current(lambda _: None)
    with folder.staging() as staged:
        for name in ("card.json", "head.safetensors"):
            (staged / name).write_text("weights")
        gain = Gain(folder.next_number(), 2.0, 3.0, 20, 0.0)
        folder.publish(staged, [*(parent.history if parent else []), gain], parent)


def edit_record(version, **changes):
    (version / "learned.json").write_text(json.dumps(json.loads((version / "learned.json").read_text()) | changes))


DAMAGES = {
    "a changed byte": lambda version: (version / "head.safetensors").write_text("weightz"),
    "no weights": lambda version: (version / "head.safetensors").unlink(),
    "no record": lambda version: (version / "learned.json").unlink(),
    "a cut record": lambda version: (version / "learned.json").write_text('{"format_'),
    "no history": lambda version: edit_record(version, history=[]),
    "a wrong history": lambda version: edit_record(version, history=[{"version": None}]),
    "a newer format": lambda version: edit_record(version, format_version=99),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_the_last_good_version_outlives_any_number_of_damaged_ones(tmp_path, damage):
    folder = LearnFolder(tmp_path)
    publish(folder)
    for number in range(2, 7):
        publish(folder)
        damage(folder.versions / f"{number:06}")
    assert folder.current((problems := []).append).number == 1
    assert [text.partition(",")[0] for text in problems] == [f"version {number} is damaged" for number in (6, 5, 4)]
    for _ in range(3):
        publish(folder)
    assert [gain.version for gain in folder.current(pytest.fail).history] == [1, 7, 8, 9]
    assert sorted(path.name for path in folder.versions.iterdir()) == ["000007", "000008", "000009"]


def test_a_folder_is_private_and_has_one_server(tmp_path):
    with LearnFolder(tmp_path / "new").held(), pytest.raises(UserError, match="another server is learning"):
        assert (tmp_path / "new").stat().st_mode & 0o077 == 0
        with LearnFolder(tmp_path / "new").held():
            pass


def test_the_learner_runs_only_while_idle_and_is_replaced_when_it_dies(tmp_path, monkeypatch):
    for name in ("QUIET_S", "LOOK_S", "FIRST_RETRY_S"):
        monkeypatch.setattr(host, name, 0.01)
    monkeypatch.setattr(host, "COMMAND", [sys.executable, "-c", SLEEPER])
    monkeypatch.setattr(host, "round_is_due", lambda *_: True)
    installed, problems = [], []

    async def install(source, words):
        installed.append(words)

    async def until(condition):
        async with asyncio.timeout(120):
            while not (result := condition()):
                await asyncio.sleep(0.01)
        return result

    def find_learner():
        return next((p for p in psutil.Process().children() if p.nice() == 19 and p.status() != "zombie"), None)

    async def scenario():
        learning = host.LearningHost(LearnConfig(folder=tmp_path, engine=EngineConfig()))
        learning.connect(install, problems.append)
        running = asyncio.create_task(learning.run())
        await asyncio.sleep(0.1)
        assert learning.report()["state"] == "collecting"  # it counts as busy until it is told otherwise
        learning.set_busy(False)
        learner = await until(find_learner)
        for busy, state, status in ((True, "paused", "stopped"), (False, "training", "sleeping")):
            learning.set_busy(busy)
            await until(
                lambda state=state, status=status: (learning.report()["state"], learner.status()) == (state, status)
            )

        publish(LearnFolder(tmp_path))
        learner.kill()
        await until(lambda: problems and installed)
        assert problems == ["the learner ended with signal 9; trying again in 0.01 s"]
        learning.on_engine_ready()
        await until(lambda: installed == ["learned version 1"] * 2 and learning.report()["version"] == 1)

        learner = await until(find_learner)
        learning.set_busy(True)
        running.cancel()
        await until(lambda: not learner.is_running())

    asyncio.run(scenario())
