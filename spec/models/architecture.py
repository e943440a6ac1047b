"""The shape of a supported model, read from its configuration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from draftwood.spec.errors import UserError
from draftwood.spec.files import read_json
from draftwood.spec.models.rope import Rope

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    eps: float
    rope: Rope
    windows: tuple[int | None, ...]  # for each layer
    tied: bool
    dtype: torch.dtype

    @property
    def layer_rows(self) -> int:
        """The weights of all layers, counted in rows of `hidden_size`."""
        return self.layers * (3 * self.intermediate_size + 2 * (self.heads + self.kv_heads) * self.head_dim)

    @classmethod
    def read(cls, folder: Path, name: str) -> "Architecture":
        from transformers import AutoConfig

        if not (folder / "config.json").is_file():
            raise UserError(f"{name} is not a model: it has no config.json")
        refuse_unsupported(read_json(folder / "config.json"), name)
        try:
            config = AutoConfig.from_pretrained(folder)
        except Exception as error:  # transformers' validators raise several kinds
            raise UserError(f"the config.json of {name} is not valid: {' '.join(str(error).split())}") from None
        layers, rope = config.num_hidden_layers, Rope.of(config, name)
        window = None if config.model_type == "llama" else config.sliding_window
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
        return cls(
            layers=layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            vocab_size=config.vocab_size,
            max_positions=rope.max_positions,
            eps=config.rms_norm_eps,
            rope=rope,
            windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
            tied=config.tie_word_embeddings,
            dtype=config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32,
        )


def refuse_unsupported(config: dict[str, Any], name: str) -> None:
    family = FAMILIES.get(str(config.get("model_type")))
    classes = config.get("architectures") or [f"{family}ForCausalLM"]
    if family is None or classes != [f"{family}ForCausalLM"]:
        kind = classes[0] if family else config.get("model_type")
        raise UserError(
            f"{name} is a {kind} model; the supported ones are {', '.join(FAMILIES.values())} for causal LM"
        )
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = str(quantization.get("quant_method", "pre-quantised")).upper()
        raise UserError(f"{name} has {method} weights, which are not supported; use the original with --quantize")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UserError(f"{name} uses the activation {config['hidden_act']}; only silu is supported")
