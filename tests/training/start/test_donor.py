"""A run with no --init starts from a graft where that pays."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftwood.cli import main
from draftwood.drafts.eagle3.checkpoint import load_head, save_head, weights_digest
from draftwood.drafts.eagle3.training.initial import random_weights
from draftwood.drafts.files.card import shipped_drafts
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.training.fitting.trainer import Trainer
from tests.models import byte_tokenizer, edit, tiny_model
from tests.training.commands import command, serve


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Large embeddings keep it from repeating one token, which an untrained head can guess by luck."""
    folder = tmp_path_factory.mktemp("varied")
    model = AutoModelForCausalLM.from_pretrained(tiny_model(folder, initializer_range=0.04))
    model.get_input_embeddings().weight.data *= 12
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def draft(target, prompts, tmp_path_factory):
    out = tmp_path_factory.mktemp("donor")
    changes = ["answer_tokens=2000", "learning_rate=0.02", "unroll=[2]"]
    assert main(command(target, out, "--prompts", prompts, changes=changes)) == 0
    return out


@pytest.fixture(scope="module")
def wider(target, tmp_path_factory):
    """The donor's model twice as wide, rotated, and untied. Only regression can tell that it is the same."""
    folder, narrow = tmp_path_factory.mktemp("wider"), AutoModelForCausalLM.from_pretrained(target).state_dict()
    model = AutoModelForCausalLM.from_pretrained(tiny_model(folder, hidden_size=128, tie_word_embeddings=False))
    turn = torch.linalg.qr(torch.randn(128, 64, generator=torch.Generator().manual_seed(0)))[0] * 2**0.5
    for name, weight in model.state_dict().items():
        layer = name.rsplit(".", 3)[0]
        if weight.dim() == 1:
            weight.fill_(1)
        elif "embed_tokens" in name:
            weight.copy_(narrow[name] @ turn.T)
        elif "o_proj" in name or "down_proj" in name:
            weight.copy_(turn @ narrow[name])
        else:
            norm = f"{layer}.{'post_attention' if 'mlp' in name else 'input'}_layernorm.weight"
            weight.copy_(narrow[name] * narrow.get(norm, narrow["model.norm.weight"]) @ turn.T / 2)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def shipped(draft, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    shutil.copytree(draft, folder / "tiny")
    with pytest.MonkeyPatch.context() as patch:
        for module in ("drafts.eagle3.checkpoint", "drafts.files.card", "training.start.student"):
            patch.setattr(f"draftwood.{module}.SHIPPED", folder)
        yield folder


def short(model, prompts, out, *flags):
    changes = ["answer_tokens=900", "running_requests=16", "epochs=1", "graft_rank=4", "checkpoint_s=0"]
    return command(model, out, "--prompts", prompts, *flags, changes=changes)


@pytest.fixture(scope="module")
def grafted(wider, prompts, shipped, tmp_path_factory):
    out = tmp_path_factory.mktemp("grafted")
    assert main(short(wider, prompts, out)) == 0
    return out


def test_a_graft_gains_nearly_what_its_donor_does_and_changes_no_answer(target, wider, draft, grafted):
    answers, gain = serve(wider, grafted)
    assert answers == serve(wider, "off")[0]
    assert gain > 0.85 * serve(target, draft)[1] > 1.3
    card, donor = load_head(grafted).card, load_head(draft)
    assert card["donor"] == {"draft": "shipped:tiny", "digest": weights_digest(donor), "model": target}
    assert [ancestor["name"] for ancestor in card["lineage"]] == ["tiny"]


def interrupt_at_step_2(patch):
    step = Trainer._step

    def interrupted(trainer, *arguments):
        if trainer.step == 2:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    patch.setattr(Trainer, "_step", interrupted)


def test_a_stopped_run_resumes_from_the_same_graft(wider, prompts, grafted, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_at_step_2(patch)
        assert main(short(wider, prompts, tmp_path)) == 130
    monkeypatch.setattr("draftwood.training.start.donor.Donor.graft", None)
    assert main(short(wider, prompts, tmp_path)) == 0
    torch.testing.assert_close(load_head(tmp_path).weights, load_head(grafted).weights, rtol=0, atol=0)


def test_a_graft_is_found_when_shipped_and_can_be_exported_continued_and_adapted(
    wider, prompts, shipped, grafted, tmp_path
):
    copy = shutil.copytree(grafted, shipped / "wider")
    try:
        answers, gain = serve(wider, "auto")
        assert main(["export", "auto", "--model", wider, "--out", str(tmp_path / "exported")]) == 0
        assert main(short(wider, prompts, tmp_path / "continued", "--init", "auto")) == 0
        assert main(short(wider, prompts, tmp_path / "adapted", "--lora")) == 0
        for name in ("exported", "continued", "adapted"):
            assert serve(wider, tmp_path / name) == (answers, pytest.approx(gain, rel=0.2))
        assert load_head(tmp_path / "continued").card["donor"]["draft"] == "shipped:tiny"
    finally:
        shutil.rmtree(copy)


def test_an_update_takes_over_from_its_parent_and_what_began_with_the_parent_keeps_it(
    wider, prompts, shipped, grafted, tmp_path, monkeypatch, caplog
):
    old, new = shutil.copytree(grafted, shipped / "wider"), shipped / "wider-v2"
    changes = ("--set", "prompt_labels=8", "--set", "update_mb=0.015")
    try:
        assert main(short(wider, prompts, tmp_path / "adapter", "--lora")) == 0
        adapter = load_head(tmp_path / "adapter")
        with monkeypatch.context() as patch:
            interrupt_at_step_2(patch)
            assert main(short(wider, prompts, tmp_path / "stopped", "--lora")) == 130
        assert main(short(wider, prompts, new, "--init", "auto", *changes)) == 0
        assert (new / "head.safetensors").stat().st_size < 15_200
        card = load_head(new).card
        assert card["format_version"] == 3 and card["data"]["prompt_tokens"] == 8 * card["data"]["answer_count"]
        assert shipped_drafts(Checkpoint.open(wider)) == [new, old]
        assert serve(wider, "auto")[0] == serve(wider, "off")[0]

        assert main(short(wider, prompts, tmp_path / "stopped", "--lora")) == 0
        assert "resuming training at step 2" in caplog.text
        for name in ("adapter", "stopped"):
            torch.testing.assert_close(load_head(tmp_path / name).weights, adapter.weights, rtol=0, atol=0)
        assert main(short(wider, prompts, tmp_path / "later", "--lora")) == 0
        assert load_head(tmp_path / "later").card["base"]["draft"] == "shipped:wider-v2"
        assert main(short(wider, prompts, tmp_path / "continued", "--init", "auto")) == 0
        assert [each["name"] for each in load_head(tmp_path / "continued").card["lineage"]][-1] == "wider-v2"
    finally:
        shutil.rmtree(old)
        shutil.rmtree(new, ignore_errors=True)


def test_an_update_of_a_draft_that_does_not_ship_is_refused_before_any_work(wider, prompts, grafted, tmp_path, capsys):
    assert main(short(wider, prompts, tmp_path, "--init", grafted, "--set", "update_mb=1")) == 1
    assert "update_mb needs a shipped draft" in capsys.readouterr().err


def test_a_graft_that_is_no_better_than_a_new_head_is_dropped(wider, prompts, draft, tmp_path, caplog):
    head = load_head(draft)
    save_head(replace(head, weights=random_weights(head.config, torch.ones(192), head.weights["norm"])), tmp_path)
    assert main(short(wider, prompts, tmp_path / "out", "--donor", tmp_path)) == 0
    assert "so training starts from nothing" in caplog.text
    assert load_head(tmp_path / "out").config.hidden_size == 128


def test_without_the_donors_model_a_run_starts_from_nothing_unless_the_donor_was_named(
    wider, prompts, shipped, tmp_path, caplog, capsys
):
    card = shipped / "tiny" / "card.json"
    before = card.read_text()
    edit(card, target=json.loads(before)["target"] | {"name": str(tmp_path / "gone")})
    try:
        assert main(short(wider, prompts, tmp_path / "named", "--donor", shipped / "tiny")) == 1
        assert "there is no folder" in capsys.readouterr().err
        assert main(short(wider, prompts, tmp_path / "auto")) == 0
    finally:
        card.write_text(before)
    assert "starting from nothing, since a graft needs its donor's model" in caplog.text
    assert "donor" not in load_head(tmp_path / "auto").card


def test_a_graft_whose_donor_has_changed_is_refused(grafted, tmp_path):
    card = Path(shutil.copytree(grafted, tmp_path / "copy")) / "card.json"
    edit(card, donor={"draft": "shipped:tiny", "digest": "0" * 16})
    with pytest.raises(UserError, match="stored as changes to shipped:tiny"):
        load_head(card.parent)
