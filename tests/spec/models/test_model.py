import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftwood.spec.models.checkpoint import Checkpoint
from tests.families import FAMILIES, rope, tiny_family
from tests.models import SMALL, our_logits, their_logits, tiny_model


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(tmp_path, name):
    folder, tokens = tiny_family(tmp_path, name), torch.randint(259, (500,))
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
