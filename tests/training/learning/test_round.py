import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from draftwood.cli import main
from draftwood.drafts.eagle3.checkpoint import load_head
from draftwood.training.fitting.judge import Score
from draftwood.training.learning import round as rounds
from draftwood.training.learning import settings
from draftwood.training.learning.folder import LearnFolder, recordings_in
from draftwood.training.learning.settings import round_is_due
from tests.engines import drive, make_engine
from tests.models import tiny_model
from tests.training.commands import command
from tests.training.learning.traffic import learnable_model, requests, run, tapped


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return learnable_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def first_round(target, tmp_path_factory):
    """Of a model that has no draft."""
    engine = make_engine(target, draft="auto")
    config, tap = tapped(engine, tmp_path_factory.mktemp("learned"))
    run(engine, tap, requests(90, max_tokens=10))
    assert not round_is_due(config)
    tap.use_idle_time(lambda _: False)
    assert round_is_due(config)
    return config, rounds.run_round(config, pytest.fail)


@pytest.fixture
def config(first_round, tmp_path):
    return replace(first_round[0], folder=shutil.copytree(first_round[0].folder, tmp_path / "copy"))


def current(config):
    return LearnFolder(config.folder).current(pytest.fail)


def test_a_model_with_no_draft_gets_one_that_saves_steps_on_new_requests(first_round, target):
    config, outcome = first_round
    version = current(config)
    assert outcome.startswith("version 1 ") and version.history[0].after > version.history[0].before
    assert not round_is_due(config)
    (plain, plain_steps), (learned, learned_steps) = (
        drive(make_engine(target, draft=draft, tree_rows=8), requests(24, seed=1, max_tokens=10))
        for draft in ("lookup", str(version.folder))
    )
    assert all(learned[name].tokens == output.tokens for name, output in plain.items())
    assert sum(step.decoding for step in learned_steps) < 0.9 * sum(step.decoding for step in plain_steps)


def test_a_model_with_no_draft_starts_from_a_graft_that_wins_and_later_rounds_go_on_from_it(
    config, target, monkeypatch
):
    donor = shutil.copytree(current(config).folder, config.folder.parent / "donor")
    shutil.rmtree(config.folder / "versions")
    monkeypatch.setattr(rounds, "RECIPE", replace(rounds.RECIPE, epochs=0.2, donor=str(donor)))
    assert rounds.run_round(config, pytest.fail).startswith("version 1 ")
    folder = current(config).folder
    assert load_head(folder).token_map
    steps = drive(make_engine(target, draft=str(folder), tree_rows=8), requests(4, seed=1, max_tokens=10))[1]
    assert any(source == "head" for step in steps for source, _ in step.accepted)
    assert f"{current(config).history[0].after:.2f} to" in rounds.run_round(config, pytest.fail)


@pytest.mark.parametrize("rate", [1e-9, 5], ids=["no change", "worse"])
def test_a_head_that_does_not_win_is_not_published(config, monkeypatch, rate):
    monkeypatch.setattr(rounds, "RECIPE", replace(rounds.RECIPE, lora_learning_rate=rate, epochs=0.5))
    assert rounds.run_round(config, pytest.fail).startswith("the draft stays")
    assert [path.name for path in (config.folder / "versions").iterdir()] == ["000001"]


def test_divergence_is_reported_and_publishes_nothing(config, monkeypatch):
    monkeypatch.setattr(rounds, "RECIPE", replace(rounds.RECIPE, lora_learning_rate=1e30, epochs=2))
    assert "diverged" in rounds.run_round(config, (problems := []).append)
    assert "diverged" in problems[0] and current(config).number == 1


def test_damaged_recordings_are_deleted_and_the_round_goes_on(config, monkeypatch):
    monkeypatch.setattr(rounds, "RECIPE", replace(rounds.RECIPE, epochs=0.1))
    cut, empty, scrambled = recordings_in(LearnFolder(config.folder).traffic.train)[:3]
    cut.write_bytes(cut.read_bytes()[:-9])
    empty.write_bytes(b"")
    scrambled.write_bytes(scrambled.read_bytes()[:-999] + b"\xff" * 999)
    rounds.run_round(config, (problems := []).append)
    assert problems == [f"deleted 3 damaged recordings, such as {cut}"]


@pytest.mark.parametrize(
    ("steps", "serving_steps", "general_kept", "wins"),
    [(70, 100, 0.9, True), (70, 71, 0.9, True), (70, 70, 1, False), (90, 100, 0.85, False), (99, 100, 1, False)],
    ids=["at a cost to general chat", "by a little", "level", "at too great a cost", "not clear of the first draft"],
)
def test_a_version_beats_the_serving_one_and_gains_more_than_it_loses(steps, serving_steps, general_kept, wins):
    new, serving, first = (Score([], 1600, [count] * 8) for count in (steps, serving_steps, 100))
    assert rounds.wins(new, serving, first, general_kept) == wins


def test_the_best_of_the_heads_on_the_way_back_is_published(config, monkeypatch):
    config = replace(config, engine=replace(config.engine, draft=str(current(config).folder)))
    monkeypatch.setattr(rounds, "RECIPE", replace(rounds.RECIPE, epochs=0.2))
    monkeypatch.setattr(rounds, "wins", lambda *_: True)
    work, rates, judged = rounds.Round(config, LearnFolder(config.folder), pytest.fail), iter([3, 4, 3.5]), []

    def judge(entries, guesser):
        if entries is work.held_out:
            judged.append([weight.clone() for weight in guesser.model.parameters()])
        return Score([], int(100 * (next(rates) if entries is work.held_out else 2)), [100])

    def publish(student, *_):
        assert all(map(torch.equal, student.guesser.model.parameters(), judged[1]))
        assert not all(map(torch.equal, judged[1], judged[2]))
        return 2

    monkeypatch.setattr(work, "_score", lambda *_: Score([], 200, [100]))
    monkeypatch.setattr(work, "_publish", publish)
    monkeypatch.setattr(rounds, "judge", judge)
    assert work.run().startswith("version 2 went from 2.00 to 4.00")


def test_a_round_starts_again_from_the_first_draft_while_that_loses_nothing_that_was_learned(config, monkeypatch):
    first = shutil.copytree(current(config).folder, config.folder.parent / "first")
    config = replace(config, engine=replace(config.engine, draft=str(first)))
    work = rounds.Round(config, LearnFolder(config.folder), pytest.fail)
    first_general = work._score(work.first, work.general_held_out).tokens_per_step

    def base(gain=1.5):
        return Path(rounds.Round(config, LearnFolder(config.folder), pytest.fail)._base(gain, first_general).name)

    assert base() == first
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "MOST_TOKENS", 100)
        assert (base(), base(gain=0.9)) == (current(config).folder, first)
    shutil.rmtree(config.folder / "traffic")
    engine = make_engine(config.engine.model, draft=str(first))
    run(engine, tapped(engine, config.folder)[1], requests(4, seed=2, max_tokens=4))
    assert base() == current(config).folder


def test_fewer_new_requests_make_a_round_due_once_traffic_has_stopped(config, monkeypatch):
    folder = LearnFolder(config.folder)
    times = [int(path.stem) for path in recordings_in(folder.traffic.train)]
    for new, lull_s, due in ((25, 1e9, True), (10, 1e9, False), (10, 0, True), (4, 0, False)):
        folder.note_round(times[-new - 1])
        monkeypatch.setattr(settings, "LULL_S", lull_s)
        assert round_is_due(config) == due


def test_distill_takes_a_learn_folder_and_runs_no_engine(config, target, tmp_path, monkeypatch, capsys):
    before = {path: path.read_bytes() for path in config.folder.rglob("*.*")}
    monkeypatch.setattr("draftwood.training.distill.collect.build_engine", None)
    assert main(command(target, tmp_path / "out", "--prompts", config.folder, changes=["batch_tokens=128"])) == 0
    card = load_head(tmp_path / "out").card
    assert card["data"]["answer_count"] + card["acceptance"]["held_out_answers"] == 90
    assert card["acceptance"]["chain_tokens"] > card["acceptance"]["before"]["chain_tokens"]
    assert before == {path: path.read_bytes() for path in config.folder.rglob("*.*")}
    assert main(command(tiny_model(tmp_path / "other", seed=1), tmp_path / "new", "--prompts", config.folder)) == 1
    assert "was not recorded from" in capsys.readouterr().err
