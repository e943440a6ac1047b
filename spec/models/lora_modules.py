"""Reading the adapters of `lora_modules`, which share one base and so are never merged into it."""

import hashlib
import logging
import re
from dataclasses import replace

import torch

from draftwood.spec.config import EngineConfig, LoraModule
from draftwood.spec.errors import UserError
from draftwood.spec.models.adapter import Adapter, is_plain_lora, read_adapter, read_settings
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.generation_config import GenerationConfig
from draftwood.spec.models.layers.lora import LoraAdapter
from draftwood.spec.outputs import LoraInfo
from draftwood.spec.utils.hub import find
from draftwood.spec.utils.sources import lora_folder

log = logging.getLogger(__name__)

# What a copy of a model adds to its name: its format and precision, or a revision.
COPY_SUFFIX = re.compile(r"([-_.:](unsloth|bnb|gguf|awq|gptq|(b?fp?|int|i?q|w)\d|\dbit)|@).*")


def read_loras(config: EngineConfig, base: Checkpoint) -> list[LoraAdapter]:
    return [read_lora(index, module, config, base) for index, module in enumerate(config.lora_modules, 1)]


def read_lora(index: int, module: LoraModule, config: EngineConfig, base: Checkpoint) -> LoraAdapter:
    name, settings = module.name, read_settings(lora_folder(module), module.name)
    if not is_plain_lora(settings):
        kind = settings.get("peft_type")
        why = "its settings or its start change more than a plain LoRA does" if kind == "LORA" else f"it is {kind}"
        raise module.cannot_share(why)
    trained_on = str(settings.get("base_model_name_or_path") or base.name)
    adapter = read_adapter(folder := find(module.path, pickles=True), f"{name}, of {trained_on}", base)
    if more := beyond_lora(adapter, base):
        raise module.cannot_share(more)
    rank = max(lora.b.shape[-1] for lora in adapter.loras.values())
    if rank > (config.max_lora_rank or rank):
        raise UserError(f"the adapter {name} has the rank {rank}, but max_lora_rank is {config.max_lora_rank}")
    if short_name(trained_on) != short_name(base.name):
        log.warning("the adapter %s names the base %s, and is served on %s", name, trained_on, base.name)

    generation = base.generation | GenerationConfig.read(folder)
    if config.generation_config == "vllm":
        generation = replace(generation, settings={})
    generation.check(name)
    vocab_size, digest = base.architecture.vocab_size, hashlib.blake2b(ascii(name).encode(), digest_size=16)
    weights = {key: (lora.a, lora.b, lora.scale) for key, lora in sorted(adapter.loras.items())}
    for key, (a, b, scale) in weights.items():
        digest.update(f"{key} {scale}".encode())
        for own in (a, b):
            digest.update(own.contiguous().view(torch.uint8).numpy().data)
    eos_tokens = frozenset(token for token in generation.eos_tokens if 0 <= token < vocab_size)
    info = LoraInfo(index, digest.hexdigest(), eos_tokens, generation.defaults(vocab_size))
    return LoraAdapter(module, trained_on, weights, info)


def beyond_lora(adapter: Adapter, base: Checkpoint) -> str | None:
    """What it does besides adding `B(Ax)` to products. peft's copies of the base's own tables do nothing."""
    if any(lora.magnitude is not None for lora in adapter.loras.values()):
        return "it is a DoRA"
    if adapter.token_rows:
        return "it has trainable tokens"
    if adapter.added:
        return "it has lora_bias"
    for name, tensor in sorted(adapter.replaced.items()):
        if not base.tensor(name).to(tensor.dtype).equal(tensor):
            return f"it brings its own {name}"
    return None


def short_name(model: str) -> str:
    """Copies of a model keep this, under other owners and in other folders, the hub's cache among them."""
    *_, last = re.split("/|--", re.sub("/snapshots/.*", "", model.lower()).rstrip("/"))
    return COPY_SUFFIX.sub("", last)
