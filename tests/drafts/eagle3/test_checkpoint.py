import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import PretrainedConfig

from draftwood.drafts.eagle3 import difference
from draftwood.drafts.eagle3.checkpoint import check_target, is_head, load_head, save_head, weights_digest
from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.drafts.files.card import SHIPPED, shipped_draft, write_card
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import load_model
from draftwood.training.publishing.export import export
from draftwood.verify_kernels.reference import ReferenceKernels
from tests.drafts.published import change_tensors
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
    [
        *({key: True} for key in ("attention_bias", "use_mtp_layernorm", "a_future_feature")),
        *({key: False} for key in ("use_last_layernorm", "is_neox_style", "use_aux_hidden_state")),
        *({key: 2} for key in ("num_hidden_layers", "parallel_draft_step", "logit_scale", "draft_vocab_size")),
        {"speculators_model_type": "peagle"},
        {"norm_output": "false"},
        {"layer_types": ["linear_attention"]},
        {"quantization_config": {"quant_method": "fp8"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("nested", [False, True])
def test_what_cannot_be_honoured_is_refused_by_name(published, change, nested):
    [key] = change
    config = {k: v for k, v in json.loads((published / "config.json").read_text()).items() if k != key}
    (published / "config.json").write_text(json.dumps(config | ({"eagle_config": change} if nested else change)))
    with pytest.raises(UserError, match=key):
        load_head(published)


@pytest.mark.parametrize(
    ("rope", "message"), [({"interleaved": True}, "interleaved"), ({"rope_type": "curved"}, "curved")], ids=str
)
def test_a_rope_that_would_be_computed_wrongly_is_refused_by_name(published, rope, message):
    edit(published / "config.json", rope_parameters=rope)
    with pytest.raises(UserError, match=message):
        load_head(published)


MODELOPT = {"use_aux_hidden_state": True, "use_input_layernorm_in_first_layer": True, "use_last_layernorm": True}
MODELOPT |= {"use_mtp_layernorm": False, "next_layer_regular": True, "parallel_draft_step": 1}
MAKERS = {
    "EAGLE": {"bias": False, "pad_token_id": 0, "pretraining_tp": 1, "_name_or_path": "x", "use_cache": True},
    "SpecForge": {"target_model_type": "qwen2_5_vl", "sliding_window": 512, "use_sliding_window": False}
    | {"max_window_layers": 28, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "rope_parameters": None},
    "ModelOpt": {"eagle_config": MODELOPT | {"parallel_draft_heads_num_layers": 1}, "attention_dropout": 0.0},
    "DeepSpec": {"eagle_aux_hidden_state_layer_ids": None, "eagle_config": None, "target_layer_ids": [1, 4, 6]}
    | {"ttt_length": 7, "step_loss_decay": 0.8, "draft_num_hidden_layers": 1, "target_model_name_or_path": "x"},
    "speculators": {"has_no_defaults_at_init": False, "embed_requires_grad": False, "speculators_version": "0.1.0"},
    "transformers": PretrainedConfig().to_dict() | {"architectures": ["LlamaForCausalLMEagle3"]},
}


@pytest.mark.parametrize("maker", MAKERS)
def test_what_each_maker_writes_beside_the_shape_changes_nothing(target, published, maker, caplog):
    before = load_head(published, target).config
    edit(published / "config.json", **MAKERS[maker])
    assert load_head(published, target).config == before
    assert not caplog.records


def test_an_unknown_setting_that_is_off_is_reported(published, caplog):
    edit(published / "config.json", use_a_future_feature=False)
    load_head(published)
    assert "use_a_future_feature" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d2t": None}, "no d2t"),
        ({"lm_head.weight": None}, "draft_vocab_size=100"),
        ({"d2t": -torch.arange(100)}, "repeats token ids"),
        ({"layers.0.self_attn.q_proj.weight": torch.ones(64, 128)}, "two values for one weight"),
        ({"midlayer.t2d_gate.weight": torch.ones(4)}, "t2d_gate"),
        ({"fc.bias": torch.ones(64)}, "fc.bias"),
        ({"fc_norm.0.weight": torch.ones(64)}, "fc_norm.0"),
        ({"norm.weight": torch.ones(1)}, r"norm .* is \[1\], not \[64\]"),
        ({"norm.weight": torch.full([64], torch.nan)}, "model.safetensors is damaged: norm.weight"),
        ({"fc.weight": torch.ones(64, 192).to(torch.float8_e4m3fn)}, "fc .* is quantised"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_published_heads_tensors_are_all_used_and_fit(published, changes, message):
    change_tensors(published / "model.safetensors", changes)
    with pytest.raises(UserError, match=message):
        load_head(published)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fc.column_scale": torch.ones(1)}, "scales of fc"),
        ({"fc.group_scale": torch.ones(1, 3)}, "scales of fc"),
        ({"fc.group_scale": None}, "fc.group_scale"),
        ({"fc.left": torch.ones(64, 1)}, "fc.left"),
        ({"token_map.tokens": torch.arange(4)}, "embed_proj"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_our_heads_tensors_are_all_used_and_fit(draft, changes, message):
    change_tensors(draft / "head.safetensors", changes)
    with pytest.raises(UserError, match=message):
        load_head(draft)


def test_a_change_to_a_donors_matrix_must_have_its_shape():
    with pytest.raises(ValueError, match="change to o_proj"):
        difference.add({"o_proj.left": torch.ones(1, 2), "o_proj.right": torch.ones(2, 8)}, {"o_proj": torch.eye(8)})


@pytest.fixture
def adapter(draft, tmp_path):
    """Of rank 4, on `o_proj`. It adds 4 to each weight, before its scale."""
    LoraConfig(r=4, lora_alpha=8, target_modules=["o_proj"]).save_pretrained(folder := tmp_path / "adapter")
    pair = {"A": torch.ones(4, 64), "B": torch.ones(64, 4)}
    tensors = {f"base_model.model.o_proj.lora_{side}.weight": weight for side, weight in pair.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    save_file({"vocabulary": torch.arange(259)}, folder / "vocabulary.safetensors")
    write_card(folder, {"base": {"draft": str(draft), "digest": weights_digest(load_head(draft))}})
    return folder


@pytest.mark.parametrize(("rslora", "scale"), [(False, 2), (True, 4)])
def test_an_adapter_is_scaled_as_peft_does(draft, adapter, rslora, scale):
    edit(adapter / "adapter_config.json", use_rslora=rslora)
    torch.testing.assert_close(load_head(adapter).weights["o_proj"], load_head(draft).weights["o_proj"] + 4 * scale)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"alpha_pattern": {"o_proj": 1}}, {}, "alpha_pattern"),
        ({"r": 2}, {}, r"not \[2, 64\]"),
        ({}, {"base_model.model.fc.lora_A.weight": torch.ones(4, 192)}, "fc.lora_A"),
    ],
)
def test_an_adapter_is_read_whole_or_refused(adapter, settings, tensors, message):
    edit(adapter / "adapter_config.json", **settings)
    change_tensors(adapter / "adapter_model.safetensors", tensors)
    with pytest.raises(UserError, match=message):
        load_head(adapter)


def test_a_draft_that_is_copied_over_another_kind_replaces_it(draft, adapter, published, tmp_path):
    mine = shutil.copytree(draft, tmp_path / "mine")
    for source in (published, adapter, draft):
        shutil.copytree(source, mine, dirs_exist_ok=True)
        torch.testing.assert_close(load_head(mine).weights, load_head(source).weights, rtol=0, atol=0)


def test_a_weight_that_would_be_ignored_is_refused(published):
    extra = {"midlayer.self_attn.sinks": torch.ones(16)}
    save_file(load_file(published / "model.safetensors") | extra, published / "model-2.safetensors")
    with pytest.raises(UserError, match="sinks"):
        load_head(published)


def test_damaged_and_newer_drafts_are_refused(draft):
    (draft / "head.safetensors").write_bytes((draft / "head.safetensors").read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        load_head(draft)
    edit(draft / "card.json", format_version=4)
    with pytest.raises(UserError, match="format version 4"):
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
    monkeypatch.setattr("draftwood.drafts.files.card.SHIPPED", tmp_path)
    assert shipped_draft(Checkpoint.open(shutil.copytree(target.folder, tmp_path / "copy"))) == draft
    grown = replace(target, architecture=replace(target.architecture, vocab_size=261), adapted=target)
    assert shipped_draft(grown) is None


def test_a_head_scores_with_the_output_layer_where_a_config_wrongly_says_that_it_is_tied(tmp_path):
    tiny_model(tmp_path, tie_word_embeddings=False)
    edit(tmp_path / "config.json", tie_word_embeddings=True)
    target = load_model(Checkpoint.open(tmp_path), ReferenceKernels(), 64)
    [(rows, _)] = Eagle3Model(random_head(target.checkpoint), target, 64, "none").vocabulary.tables
    assert torch.equal(rows, load_file(tmp_path / "model.safetensors")["lm_head.weight"])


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
