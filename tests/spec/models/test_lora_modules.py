"""Adapters that share a base each give peft's logits, or are refused by name."""

import pytest
import torch
from peft import IA3Config
from torch.testing import assert_close

from draftwood.spec.config import EngineConfig, LoraModule
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.lora_modules import read_loras
from draftwood.spec.models.model import load_model
from draftwood.verify_kernels.backends import load_kernels
from draftwood.verify_kernels.batch import Batch, Rows
from tests.adapters import TOKENS, adapt
from tests.families import tiny_family, tiny_wrapper
from tests.models import edit, edit_tensors, our_logits, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied weights
CALM = {"initializer_range": 0.05}  # sharper attention would magnify float32's own error past 1e-4
ALL, TABLES = {"target_modules": "all-linear"}, ["embed_tokens", "lm_head"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def shared_logits(base, folders, backend="cpu", **settings):
    """The base's, and then each adapter's, from one pass."""
    config = EngineConfig(lora_modules=tuple(LoraModule(own.name, str(own)) for own in folders), **settings)
    checkpoint, count, kernels = Checkpoint.open(base), len(folders) + 1, load_kernels(backend, "cpu", torch.float32, 1)
    adapters, model = read_loras(config, checkpoint), load_model(checkpoint, kernels, len(TOKENS))
    model.add_loras(adapters)
    model.allocate(2 * count, state_slots=count)
    batch = Batch.of([Rows.chain([2 * n, 2 * n + 1], 0, len(TOKENS), n) for n in range(count)], kernels.device)
    ids = [n for n in range(count) for _ in TOKENS]
    return model.lm_head(model(TOKENS.repeat(count), batch, lora_ids=ids)[0], ids).chunk(count)


def check(base, folder, *adapters, backend="cpu"):
    expected = [adapt(base, folder / str(n), seed=n, **settings) for n, settings in enumerate(adapters)]
    own, *logits = shared_logits(base, [folder / str(n) for n in range(len(adapters))], backend)
    assert_close(own, our_logits(base, TOKENS), atol=1e-4, rtol=0)
    assert_close(logits, expected, atol=1e-4, rtol=2e-6)  # a tied table's update gives logits in the hundreds


@pytest.mark.parametrize(("tied", "backend"), [(True, "cpu"), (False, "cpu"), (True, "reference")])
def test_whatever_peft_saves_of_a_plain_lora_shares_one_pass(tmp_path, tied, backend):
    check(
        tiny_model(tmp_path / "base", tie_word_embeddings=tied, **CALM),
        tmp_path,
        ALL | {"r": 17, "safe": False},
        {"target_modules": r".*\.[12]\.mlp\.up_proj", "r": 1},
        {"target_modules": ["k_proj"], "layers_to_transform": [1]},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 3}},
        {"target_modules": [*TABLES, "v_proj"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": tied, "r": 3},
        {"target_modules": ["lm_head"], "tables": True},
        backend=backend,
    )


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("biases", {}),
        ("phi3", {"target_modules": ["qkv_proj"]}),
        ("gemma3", {"target_modules": TABLES}),
        ("gemma4", {"target_modules": TABLES}),
        ("gemma4 moe", EXPERTS),
        ("qwen3 moe", EXPERTS),
        ("qwen3.5 moe", EXPERTS),
        ("gpt-oss", EXPERTS),
        ("mixtral", {"target_modules": ["gate", "w1", "w2", "w3"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_layer_takes_adapters(tmp_path, family, more):
    check(tiny_family(tmp_path / "base", family, num_hidden_layers=4, **CALM), tmp_path, ALL, more)


@pytest.mark.parametrize(("kind", "tables"), [("gpt2", ["wte", "lm_head"]), ("gpt_neox", ["embed_in"])])
def test_so_does_the_general_path(tmp_path, kind, tables):
    check(tiny_model(tmp_path / "base", kind, **CALM), tmp_path, ALL, {"target_modules": tables})


def test_an_adapter_of_a_multimodal_class_may_also_change_its_vision_tower(tmp_path):
    expected = adapt(tiny_wrapper(tmp_path / "base", "gemma3"), tmp_path / "lora", target_modules=["q_proj"])
    assert_close(shared_logits(tmp_path / "base", [tmp_path / "lora"])[1], expected, atol=1e-4, rtol=0)


def test_an_adapter_saved_in_bfloat16_gives_what_it_gives_merged(tmp_path, tiny_llama):
    adapt(tiny_llama, tmp_path)
    edit_tensors(tmp_path / "adapter_model.safetensors", lambda own: {key: own[key].bfloat16() for key in own})
    assert_close(shared_logits(tiny_llama, [tmp_path])[1], our_logits(tmp_path, TOKENS), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "its own lm_head"),
        ({"rows": 262}, "its own lm_head"),
        ({"trainable_token_indices": [5]}, "trainable tokens"),
        ({"init_lora_weights": "pissa"}, "its start"),
        ({"config": IA3Config(target_modules=["k_proj"], feedforward_modules=[])}, "IA3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_that_cannot_run_unmerged_is_told_how_to_run_alone(tmp_path, tiny_llama, settings, why):
    adapt(tiny_llama, tmp_path / "odd", **settings)
    with pytest.raises(UserError, match=f"^the adapter odd cannot share .*{why}.*give {tmp_path}/odd as the model$"):
        shared_logits(tiny_llama, [tmp_path / "odd"])


def test_so_is_one_of_a_layer_that_takes_none(tmp_path):
    adapt(base := tiny_family(tmp_path / "base", "gemma4"), tmp_path / "odd", target_modules=["embed_tokens_per_layer"])
    with pytest.raises(UserError, match=r"odd cannot share its base: .*embed_tokens_per_layer.* as the model"):
        shared_logits(base, [tmp_path / "odd"])


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"hidden_size": 32}, r"is \[64, 32\], but that weight is \[64, 64\]"), ({"num_hidden_layers": 5}, "layers.4")],
)
def test_a_wrong_base_is_named_in_one_line(tmp_path, tiny_llama, other, cause):
    adapt(tiny_model(tmp_path / "other", **other), tmp_path / "sql")
    with pytest.raises(UserError, match=f"^.*adapter sql, of {tmp_path}/other.*{cause}.*$"):
        shared_logits(tiny_llama, [tmp_path / "sql"])


def test_another_base_of_the_same_shape_gets_a_warning_and_a_copy_none(tmp_path, caplog):
    adapt(base := tiny_model(tmp_path / "Llama-Instruct"), tmp_path / "sql")
    copies = (
        "unsloth/llama-instruct-bnb-4bit",
        "/hub/models--org--Llama-Instruct/snapshots/1f",
        "Llama-Instruct.Q8_0.gguf",
    )
    for named, warns in (*((copy, False) for copy in copies), ("org/Llama", True)):
        edit(tmp_path / "sql/adapter_config.json", base_model_name_or_path=named)
        shared_logits(base, [tmp_path / "sql"])
        assert (f"sql names the base {named}" in caplog.text) == warns


def test_max_lora_rank_counts_a_rank_pattern(tmp_path, tiny_llama):
    adapt(tiny_llama, tmp_path / "sql", rank_pattern={"q_proj": 9})
    shared_logits(tiny_llama, [tmp_path / "sql"], max_lora_rank=9)
    with pytest.raises(UserError, match="sql has the rank 9, but max_lora_rank is 8"):
        shared_logits(tiny_llama, [tmp_path / "sql"], max_lora_rank=8)


def test_a_folder_with_no_adapter_is_named(tmp_path, tiny_llama):
    adapt(tiny_llama, tmp_path / "run/checkpoint-20")
    with pytest.raises(UserError, match=r"adapter run: .* no adapter_config\.json; .*checkpoint-20"):
        shared_logits(tiny_llama, [tmp_path / "run"])
