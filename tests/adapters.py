"""Adapters that peft writes."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from draftwood.spec.config import LoraModule

TOKENS = torch.arange(5, 259, 13)


@torch.no_grad()
def adapt(base, folder, safe=True, tokens=TOKENS, rows=None, tables="auto", config=None, seed=1, **settings):
    """Saves an adapter, and returns its logits. `rows` resizes the base's tables first."""
    torch.manual_seed(seed)
    model = base if isinstance(base, torch.nn.Module) else AutoModelForCausalLM.from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    usual = {"r": 4, "init_lora_weights": False, "target_modules": ["q_proj", "down_proj"]}
    adapted = get_peft_model(model, config or LoraConfig(**usual | settings)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.05)
    adapted.save_pretrained(folder, safe_serialization=safe, save_embedding_layers=tables)
    return adapted(input_ids=tokens[None]).logits[0]


def lora_modules(base, folder, **adapters):
    """Saves an adapter with each of these names and settings."""
    for seed, (name, settings) in enumerate(adapters.items()):
        adapt(base, folder / name, seed=seed, **settings)
    return tuple(LoraModule(name, str(folder / name)) for name in adapters)
