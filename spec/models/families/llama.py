"""Llama, and the weight names and defaults that its descendants keep."""

from collections.abc import Callable
from typing import Any

import torch

from draftwood.spec.errors import UserError
from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.layers.attention import AttentionConfig
from draftwood.spec.models.layers.mlp import MLPConfig
from draftwood.spec.models.layers.weights import Projection, RMSNorm
from draftwood.spec.models.rope import Rope, head_dim_of


def architecture(config: Any) -> Architecture:
    def block(layer: int) -> BlockConfig:
        mixer = attention(config, layer, qkv_bias=config.attention_bias, out_bias=config.attention_bias)
        return BlockConfig(mixer, mlp(config, layer, bias=config.mlp_bias))

    return decoder(config, block)


def decoder(config: Any, block: Callable[[int], BlockConfig]) -> Architecture:
    return Architecture(
        embedding="model.embed_tokens",
        blocks=tuple(map(block, range(config.num_hidden_layers))),
        norm=RMSNorm("model.norm", config.hidden_size, config.rms_norm_eps),
        lm_head="lm_head",
        tied=config.tie_word_embeddings,
        vocab_size=config.vocab_size,
        max_positions=Rope.of(config).max_positions,
        dtype=config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32,
    )


def attention(
    config: Any, layer: int, *, qkv_bias: bool = False, out_bias: bool = False, window: int | None = None
) -> AttentionConfig:
    prefix, hidden, head_dim = f"model.layers.{layer}", config.hidden_size, head_dim_of(config)
    q_size, kv_size = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    if q_size % kv_size:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    return AttentionConfig(
        norm=RMSNorm(f"{prefix}.input_layernorm", hidden, config.rms_norm_eps),
        q=Projection.whole(f"{prefix}.self_attn.q_proj", q_size, hidden, qkv_bias),
        k=Projection.whole(f"{prefix}.self_attn.k_proj", kv_size, hidden, qkv_bias),
        v=Projection.whole(f"{prefix}.self_attn.v_proj", kv_size, hidden, qkv_bias),
        out=Projection.whole(f"{prefix}.self_attn.o_proj", hidden, q_size, out_bias),
        head_dim=head_dim,
        rope=Rope.of(config),
        window=window,
    )


def mlp(config: Any, layer: int, *, bias: bool = False) -> MLPConfig:
    if config.hidden_act not in ("silu", "swish"):
        raise UserError(f"it uses the activation {config.hidden_act}; only silu is supported")
    prefix, hidden, inner = f"model.layers.{layer}", config.hidden_size, config.intermediate_size
    return MLPConfig(
        norm=RMSNorm(f"{prefix}.post_attention_layernorm", hidden, config.rms_norm_eps),
        gate=Projection.whole(f"{prefix}.mlp.gate_proj", inner, hidden, bias),
        up=Projection.whole(f"{prefix}.mlp.up_proj", inner, hidden, bias),
        down=Projection.whole(f"{prefix}.mlp.down_proj", hidden, inner, bias),
    )


def window_of(config: Any, layer: int) -> int | None:
    """For configs that list `layer_types`."""
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None
