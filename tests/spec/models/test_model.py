import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftwood.spec.models.checkpoint import Checkpoint
from tests.models import SMALL, our_logits, their_logits, tiny_model


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "linear rope": ("llama", rope("linear", factor=3.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=3.0)),
    "mistral": ("mistral", {"sliding_window": 37, "head_dim": 32}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2}),
    "qwen2 unused window": ("qwen2", {"sliding_window": 20, "max_window_layers": 2}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "smollm3 windows": (
        "smollm3",
        {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": 20, "pad_token_id": 0},
    ),
    "qwen3 biases": ("qwen3", {"attention_bias": True}),
    "qwen3 yarn": ("qwen3", {"head_dim": 48, "tie_word_embeddings": True} | rope("yarn", **ORIGINAL)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(tmp_path, name):
    family, config = FAMILIES[name]
    folder, tokens = tiny_model(tmp_path, family, **config), torch.randint(259, (500,))
    expected = their_logits(folder, tokens)
    for backend in ("cpu", "reference"):
        assert_close(our_logits(folder, tokens, backend), expected, atol=1e-3, rtol=1e-3)


def test_the_tiny_models_would_show_a_rope_fault(tmp_path):
    tokens = torch.randint(259, (500,))
    plain = our_logits(tiny_model(tmp_path / "a", **rope("default")), tokens)
    assert (our_logits(tiny_model(tmp_path / "b", **rope("linear", factor=1.001)), tokens) - plain).abs().max() > 0.1


def test_the_real_model_matches_transformers_at_each_precision():
    text = "The lighthouse keeper counted 214 steps, then wrote:\n\ndef mean(xs):\n    return sum(xs) / len(xs)\n"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(SMALL).encode(text + "Why does it fail on an empty list?"))
    expected = their_logits(SMALL, tokens)
    assert_close(our_logits(SMALL, tokens), expected, atol=1e-3, rtol=1e-3)
    for quantize, most_kl in (("none", 1e-3), ("int8", 1e-2), ("int4", 0.4)):
        ours = our_logits(SMALL, tokens, dtype=torch.bfloat16, quantize=quantize).log_softmax(-1)
        assert torch.nn.functional.kl_div(ours, expected.softmax(-1), reduction="batchmean") < most_kl


def test_a_sharded_half_precision_checkpoint_loads(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path / "whole"), dtype=torch.float16)
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    tokens = torch.randint(259, (20,))
    assert Checkpoint.open(tmp_path / "shards").architecture.dtype == torch.float16
    ours = our_logits(tmp_path / "shards", tokens, dtype=torch.float16)
    assert_close(ours, their_logits(tmp_path / "shards", tokens), atol=0.05, rtol=0.05)
