"""An adapter gives peft's unmerged logits, or is refused."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GenerationConfig

from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from tests.engines import make_engine
from tests.models import EOS, byte_tokenizer, edit, our_logits, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied weights
TOKENS = torch.arange(5, 259, 13)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@torch.no_grad()
def adapt(base, folder, safe=True, **settings):
    """Saves an adapter, and returns its logits."""
    config = LoraConfig(r=4, init_lora_weights=False, **{"target_modules": ["q_proj", "down_proj"]} | settings)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.05)
    adapted.save_pretrained(folder, safe_serialization=safe)
    return adapted(TOKENS[None]).logits[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"safe": False},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "norm"]},
        {"trainable_token_indices": [5, 18]},
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
    ],
    ids=str,
)
def test_an_adapter_on_a_tied_model_gives_pefts_logits(tmp_path, tied, settings):
    expected = adapt(tied, tmp_path, **settings)
    assert_close(our_logits(tmp_path, TOKENS), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"layer_replication": [(0, 3), (2, 4)]}, "layer_replication"), ({"lora_bias": True}, "bias")],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, tied, settings, named):
    adapt(tied, tmp_path, **settings)
    with pytest.raises(UserError, match=named):
        Checkpoint.open(tmp_path)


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
