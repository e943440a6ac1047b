"""Adapters of other kinds than LoRA and DoRA. peft merges these, into a whole copy of the base in float32."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PROBED_TOKENS = 16


@torch.no_grad()
def merged_by_peft(
    base: Path, adapter: Path, settings: dict[str, Any], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Every tensor of the merged model, which is checked to compute what peft's unmerged one does."""
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    if base.is_file():
        raise ValueError("a GGUF base takes only LoRA and DoRA; name the original model as --base-model")
    wrapped = any(".language_model." in key or ".text_model." in key for key in tensors)
    model_class: Any = AutoModelForImageTextToText if wrapped else AutoModelForCausalLM
    model, report = model_class.from_pretrained(base, dtype=torch.float32, output_loading_info=True)
    if strays := {*report["missing_keys"], *report["unexpected_keys"]}:
        raise ValueError(f"its base's config and weights disagree on {min(strays)}")
    tables = (
        table for key, table in tensors.items() if re.search(r"\.(embed_tokens|lm_head)(\.base_layer)?\.weight$", key)
    )
    model.resize_token_embeddings(next(map(len, tables), None), mean_resizing=False)
    tokens = torch.linspace(0, len(model.get_input_embeddings().weight) - 1, PROBED_TOKENS).long()[None]
    before = model(input_ids=tokens).logits
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Unexpected keyword arguments")  # peft would drop settings that it lacks
        config = PeftConfig.from_peft_type(**settings)
    adapted = PeftModel(model, config)
    result = adapted.load_adapter(adapter, "default")
    if strays := {*result.missing_keys, *result.unexpected_keys}:
        raise ValueError(f"it and its base disagree on {min(strays)}")
    if (expected := adapted.eval()(input_ids=tokens).logits).equal(before):
        raise ValueError("it changes nothing in its base's logits")
    untie(adapted)
    merged = adapted.merge_and_unload()
    if not (merged(input_ids=tokens).logits - expected).norm() < 1e-3 * expected.norm():
        raise ValueError("its merged weights do not give its own logits")
    return merged.state_dict()


def untie(model: Any) -> None:
    """An update to the embedding must not reach the output layer through a weight that they share, nor the reverse.

    The copies also let go of the base's files, which transformers maps.
    """
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(parameter.clone()))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.clone())
