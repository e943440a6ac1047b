"""An adapter gives peft's unmerged logits, or is refused."""

import pickle
import re

import pytest
import torch
from peft import IA3Config
from torch.testing import assert_close
from transformers import GenerationConfig

from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from tests.adapters import TOKENS, adapt
from tests.engines import make_engine
from tests.families import tiny_family, tiny_wrapper
from tests.models import EOS, byte_tokenizer, edit, edit_tensors, our_logits, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied weights
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def check(folder, expected, tokens=TOKENS):
    assert_close(our_logits(folder, tokens), expected, atol=2e-3, rtol=1e-3)


def renamed(folder, old, new):
    edit_tensors(folder / WEIGHTS, lambda own: {re.sub(old, new, key): tensor for key, tensor in own.items()})


TABLES = ["embed_tokens", "lm_head"]
SETTINGS = [
    {},
    {"safe": False},
    {"target_modules": "all-linear"},
    {"target_modules": r".*\.[12]\.mlp\.up_proj"},
    {"layers_to_transform": [1]},
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    {"target_modules": ["lm_head"]},
    {"target_modules": [*TABLES, "v_proj"]},
    {"modules_to_save": ["lm_head"]},
    {"modules_to_save": ["embed_tokens", "norm"]},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    {"trainable_token_indices": [18, 5]},
    {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [18]}},
    {"trainable_token_indices": [18, 5], "target_modules": ["lm_head"]},
    {"use_dora": True, "target_modules": [*TABLES, "q_proj"]},
    {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 3}},
    {"rows": 262},
    {"rows": 262, "modules_to_save": TABLES},
    {"rows": 262, "modules_to_save": ["embed_tokens"]},
    {"rows": 262, "trainable_token_indices": [261, 259, 260]},
    {"rows": 262, "target_modules": TABLES},
    {"rows": 250, "modules_to_save": ["lm_head"], "tables": False},
    {"init_lora_weights": "pissa", "rows": 262},
    {"config": IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: str(settings)[:90])
@pytest.mark.parametrize("base", ["tied", "tiny_llama"])
def test_an_adapter_gives_pefts_logits(request, tmp_path, base, settings):
    tokens = torch.cat([TOKENS[:10], torch.tensor([settings.get("rows", 259) - 1])])
    check(tmp_path, adapt(request.getfixturevalue(base), tmp_path, tokens=tokens, **settings), tokens)


def test_added_tokens_may_come_as_rows_alone(tmp_path, tied):
    tokens, new = torch.tensor([5, 260, 259]), {"rows": 261, "trainable_token_indices": [260, 259]}
    check(tmp_path, adapt(tied, tmp_path, tokens=tokens, tables=False, **new), tokens)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3", "gemma4", "mistral3", "qwen3_vl"])
def test_an_adapter_of_a_multimodal_class_gives_pefts_logits_in_each_layout_of_keys(tmp_path, kind):
    model, folder = tiny_wrapper(tmp_path / "base", kind), tmp_path / "adapter"
    expected = adapt(
        model, folder, target_modules=["q_proj", "up_proj", "qkv", "lm_head"], modules_to_save=["input_layernorm"]
    )
    edit(folder / "adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    check(folder, expected)
    renamed(folder, r"model\.language_model\.", "language_model.model.")  # before transformers 4.52
    renamed(folder, r"model\.lm_head", "model.language_model.lm_head")
    check(folder, expected)
    renamed(folder, r"language_model\.", "")  # trained on the text model's own class
    check(folder, expected)


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3 moe", {"target_modules": "all-linear"}),
        ("qwen3 moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS[1:]}),
        ("mixtral", {"target_modules": ["gate", "w1", "w2", "w3"]}),
        ("gpt-oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS, "rank_pattern": {"down_proj": 2}}),
        ("gpt-oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS[:1]}),
        ("phi3", {"target_modules": "all-linear"}),
        ("biases", {"bias": "all", "lora_bias": True}),
    ],
    ids=str,
)
def test_an_adapter_of_experts_and_joined_layers_gives_pefts_logits(tmp_path, family, settings):
    check(tmp_path / "lora", adapt(tiny_family(tmp_path / "base", family), tmp_path / "lora", **settings))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"target_modules": ["c_proj", "wte"], "use_dora": True}),
        ("gpt_neox", {"target_modules": "all-linear", "rows": 262}),
    ],
)
def test_an_adapter_on_the_general_path_gives_pefts_logits(tmp_path, kind, settings):
    check(tmp_path / "lora", adapt(tiny_model(tmp_path / "base", kind), tmp_path / "lora", **settings))


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "change", "named"),
    [
        ({"layer_replication": [(0, 3), (2, 4)]}, dict, "layer_replication"),
        ({"task_type": "SEQ_CLS"}, dict, "SEQ_CLS"),
        ({"setting_of_the_future": 1}, dict, "setting_of_the_future"),
        ({"lora_bias": True}, dict, "bias"),
        ({"use_dora": True}, dict, "lora_magnitude_vector"),
        ({"r": 8}, dict, "rank 8"),
        ({"target_modules": ["q_proj"]}, dict, "down_proj, which its target_modules"),
        ({}, lambda own: own | {f"{Q}.lora_B.weight": None}, "q_proj.lora_B"),
        ({}, lambda own: own | {f"{Q}.lora_E": torch.ones(4)}, "lora_E"),
        ({}, lambda own: own | {f"{Q}.lora_B.weight": torch.ones(1, 4)}, r"q_proj.*\[1, 64\]"),
        ({}, lambda own: {key.replace("layers.0", "layers.7"): own[key] for key in own}, "layers.7"),
        ({}, lambda own: {key.replace("model.layers", "decoder.layers"): own[key] for key in own}, "decoder.layers"),
        ({}, lambda own: {key: own[key] * ("lora_A" in key) for key in own}, "changes nothing"),
        ({}, lambda own: {key.replace("model.layers", "visual.layers"): own[key] for key in own}, "changes nothing"),
    ],
)
def test_an_adapter_that_does_not_fit_whole_is_refused_by_name(tmp_path, tied, settings, change, named):
    adapt(tied, tmp_path)
    edit(tmp_path / "adapter_config.json", **settings)
    edit_tensors(tmp_path / WEIGHTS, change)
    with pytest.raises(UserError, match=named) as refusal:
        our_logits(tmp_path, TOKENS)
    assert "\n" not in str(refusal.value)


def test_a_lora_is_merged_into_quantised_weights_and_holds_none_of_its_base(tmp_path):
    base, name = tiny_model(tmp_path / "base"), "model.layers.0.self_attn.q_proj.weight"
    file, codes = tmp_path / "base/model.safetensors", torch.randn(64, 64).to(torch.float8_e4m3fn)
    edit_tensors(file, lambda own: own | {name: codes.float() / 4})
    expected = adapt(base, tmp_path / "lora")
    edit_tensors(file, lambda own: own | {name: codes, f"{name}_scale": torch.tensor(0.25)})
    edit(tmp_path / "base/config.json", quantization_config={"quant_method": "fp8"})
    check(checkpoint := Checkpoint.open(tmp_path / "lora"), expected)
    assert len(pickle.dumps(checkpoint)) < file.stat().st_size / 4


def test_base_model_replaces_a_quantised_base(tmp_path, tied):
    expected, copy = adapt(tied, tmp_path / "adapter"), tiny_model(tmp_path / "4bit")
    edit(tmp_path / "4bit/config.json", quantization_config={"quant_method": "bitsandbytes"})
    edit(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=copy)
    with pytest.raises(UserError, match=r"--base-model.*bitsandbytes"):
        make_engine(tmp_path / "adapter")
    checkpoint = make_engine(tmp_path / "adapter", base_model=tied).model.checkpoint
    assert_close(our_logits(checkpoint, TOKENS), expected, atol=2e-3, rtol=1e-3)


def test_an_adapters_tokenizer_and_generation_config_add_eos_tokens(tmp_path, tied):
    adapt(tied, tmp_path)
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(tmp_path)
    GenerationConfig(eos_token_id=7, do_sample=True, temperature=0.3).save_pretrained(tmp_path)
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.eos_tokens == {0, EOS, 7}
    assert checkpoint.sampling_defaults["temperature"] == 0.3


def test_an_adapter_with_no_scale_or_one_that_diverged_is_refused(tied, tmp_path):
    adapt(tied, tmp_path, lora_alpha=0)
    with pytest.raises(UserError, match="changes nothing"):
        Checkpoint.open(tmp_path)
    edit_tensors(tmp_path / WEIGHTS, lambda own: {key: tensor / 0 for key, tensor in own.items()})
    with pytest.raises(UserError, match="not finite"):
        Checkpoint.open(tmp_path)


def test_a_trainers_notes_do_not_stop_peft_from_merging(tied, tmp_path):
    expected = adapt(tied, tmp_path, config=IA3Config(target_modules=["v_proj"], feedforward_modules=[]))
    edit(tmp_path / "adapter_config.json", unsloth_load_in_4bit=True)
    check(tmp_path, expected)


def test_a_trainers_notes_change_nothing_and_weights_that_are_missing_or_elsewhere_are_named(tied, tmp_path):
    expected = adapt(tied, tmp_path)
    edit(tmp_path / "adapter_config.json", unsloth_training_method="qlora", transformers_version="5")
    check(tmp_path, expected)
    (tmp_path / "new_embeddings.safetensors").touch()
    with pytest.raises(UserError, match="new_embeddings"):
        Checkpoint.open(tmp_path)
    edit(tmp_path / "adapter_config.json", modules_to_save=["lm_head"])
    with pytest.raises(UserError, match="modules_to_save names lm_head"):
        Checkpoint.open(tmp_path)
