"""One file for each family of models. Its `architecture(config)` maps transformers' config onto our layers."""

import importlib
from pathlib import Path
from typing import Any

from draftwood.spec.errors import UserError
from draftwood.spec.files import read_json
from draftwood.spec.models.architecture import Architecture

# A config's `model_type`, which is also the file's name, and the class whose results we reproduce.
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}


def read_architecture(folder: Path, name: str) -> Architecture:
    from transformers import AutoConfig

    if not (folder / "config.json").is_file():
        raise UserError(f"{name} is not a model: it has no config.json")
    refuse_unsupported(read_json(folder / "config.json"), name)
    try:
        return architecture_of(AutoConfig.from_pretrained(folder))
    except UserError as error:
        raise UserError(f"cannot load {name}: {error}") from None
    except Exception as error:  # transformers' validators raise several kinds, and let some wrong values through
        raise UserError(f"the config.json of {name} is not valid: {' '.join(str(error).split())}") from None


def architecture_of(config: Any) -> Architecture:
    sizes = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    if small := [size for size in sizes if getattr(config, size) < 1]:
        raise ValueError(f"{small[0]} must be above 0")
    return importlib.import_module(f"{__name__}.{config.model_type}").architecture(config)


def refuse_unsupported(config: dict[str, Any], name: str) -> None:
    wanted, classes = FAMILIES.get(str(config.get("model_type"))), config.get("architectures")
    if wanted is None or (classes and classes != [wanted]):
        kind = classes if wanted else config.get("model_type")
        raise UserError(f"{name} is a {kind} model; the supported ones are {', '.join(FAMILIES.values())}")
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        kind = str(method).upper() if method else "quantised"
        raise UserError(f"{name} has {kind} weights, which are not supported; use the original with --quantize")
