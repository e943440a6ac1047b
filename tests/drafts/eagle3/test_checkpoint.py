import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftwood.drafts.eagle3.checkpoint import SHIPPED, check_target, is_head, load_head, save_head
from draftwood.drafts.shipped import shipped_draft
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.training.export import export
from tests.heads import random_head
from tests.models import tiny_model


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Checkpoint.open(tiny_model(tmp_path_factory.mktemp("target"), num_hidden_layers=10))


@pytest.fixture
def draft(target, tmp_path):
    (tmp_path / "draft").mkdir()
    save_head(random_head(target, norm_output=True), tmp_path / "draft")
    return tmp_path / "draft"


@pytest.fixture
def published(draft, tmp_path):
    export(str(draft), None, tmp_path / "published", "vllm", 100, "float32")
    return tmp_path / "published"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_int8_storage_keeps_columns_of_every_size(target, tmp_path):
    head = random_head(target)
    head.weights["fc"] *= torch.logspace(-4, 1, 192)
    save_head(head, tmp_path)
    loaded = load_head(tmp_path)
    assert ((loaded.weights["fc"] - head.weights["fc"]).norm(dim=0) / head.weights["fc"].norm(dim=0)).max() < 0.01
    assert (loaded.config, loaded.vocabulary.tolist()) == (head.config, head.vocabulary.tolist())


@pytest.mark.parametrize("style", ["vllm", "sglang", "speculators"])
def test_an_export_reads_back_with_the_targets_rows_for_its_frequent_tokens(target, draft, tmp_path, style):
    export(str(draft), None, tmp_path / "out", style, 100, "float32")
    ours, theirs = load_head(draft), load_head(tmp_path / "out", target)
    assert theirs.config == ours.config
    assert theirs.vocabulary.tolist() == sorted(ours.vocabulary[:100].tolist())
    assert torch.equal(theirs.weights["lm_head"], target.output_weight()[theirs.vocabulary])
    assert all(torch.equal(theirs.weights[name], weight) for name, weight in ours.weights.items())


@pytest.mark.parametrize(("nested", "aux_layers"), [(None, (2, 5, 7)), ([1, 4, 6], (2, 5, 7)), ([2, 3, 9], (2, 3, 9))])
def test_an_old_style_checkpoint_with_no_card_gets_the_right_taps(target, published, nested, aux_layers):
    torch.save(load_file(published / "model.safetensors"), published / "pytorch_model.bin")
    for name in ("model.safetensors", "card.json"):
        (published / name).unlink()
    edit(
        published / "config.json",
        architectures=["LlamaForCausalLM"],
        rope_parameters=None,
        eagle_aux_hidden_state_layer_ids=None,
        eagle_config=nested and {"eagle_aux_hidden_state_layer_ids": nested},
    )
    head = load_head(published, target)
    check_target(head, target)
    assert (head.config.aux_layers, head.config.rope_parameters["rope_theta"]) == (aux_layers, 1000)


@pytest.mark.parametrize(
    "change",
    [{"attention_bias": True}, {"num_hidden_layers": 2}, {"speculators_model_type": "peagle"}],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(published, change):
    edit(published / "config.json", **change)
    with pytest.raises(UserError, match=next(iter(change))):
        load_head(published)


def test_a_weight_that_would_be_ignored_is_refused(published):
    extra = {"midlayer.self_attn.sinks": torch.ones(16)}
    save_file(load_file(published / "model.safetensors") | extra, published / "model-2.safetensors")
    with pytest.raises(UserError, match="sinks"):
        load_head(published)


def test_damaged_and_newer_drafts_are_refused(draft):
    (draft / "head.safetensors").write_bytes((draft / "head.safetensors").read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        load_head(draft)
    edit(draft / "card.json", format_version=3)
    with pytest.raises(UserError, match="format version 3"):
        load_head(draft)


def test_a_draft_suits_its_target_in_any_precision_and_no_other_model(target, tmp_path):
    head = random_head(target)
    check_target(head, Checkpoint.open(tiny_model(tmp_path / "half", num_hidden_layers=10, dtype=torch.float16)))
    others = {
        "the weights differ": {"seed": 1, "num_hidden_layers": 10},
        "reads layers": {},
        "hidden states of size 64, not 32": {"hidden_size": 32},
    }
    for fault, settings in others.items():
        with pytest.raises(UserError, match=fault):
            check_target(head, Checkpoint.open(tiny_model(tmp_path / fault, **settings)))
    check_target(replace(head, card={}), Checkpoint.open(tmp_path / "the weights differ"))


def test_an_ordinary_model_is_not_a_head(target, draft):
    assert is_head(draft)
    assert not is_head(target.folder)


def test_auto_finds_a_shipped_draft_by_weights_and_not_by_name(target, draft, tmp_path, monkeypatch):
    assert shipped_draft(target) is None
    monkeypatch.setattr("draftwood.drafts.shipped.SHIPPED", tmp_path)
    assert shipped_draft(Checkpoint.open(shutil.copytree(target.folder, tmp_path / "copy"))) == draft


@pytest.mark.parametrize("folder", sorted(SHIPPED.iterdir()), ids=lambda folder: folder.name)
def test_a_shipped_draft_is_small_and_has_a_full_card(folder):
    sizes = [path.stat().st_size for path in folder.iterdir()]
    assert max(sizes) <= 16e6 and sum(sizes) <= 32e6
    assert {"target", "made_by", "data", "recipe", "lineage", "acceptance"} <= load_head(folder).card.keys()


@pytest.mark.parametrize("style", ["vllm", "speculators"])
def test_an_export_states_the_targets_context_and_reads_back_with_its_trained_window(target, tmp_path, style):
    save_head(random_head(target, max_positions=128), tmp_path)
    export(str(tmp_path), None, tmp_path / "out", style, 100, "float32")
    assert '"max_position_embeddings": 512' in (tmp_path / "out" / "config.json").read_text()
    assert load_head(tmp_path / "out", target).config.max_positions == 128


@pytest.mark.parametrize("fault", [{"target": None}, {"target": {"name": 7}}, {"data": []}, {"lineage": None}])
def test_a_malformed_card_is_refused_by_the_name_of_its_entry(draft, tmp_path, fault):
    edit(draft / "card.json", **fault)
    with pytest.raises(UserError, match=f"{next(iter(fault))}.*card.json must be"):
        export(str(draft), None, tmp_path / "out", "vllm", 100, "float32")
