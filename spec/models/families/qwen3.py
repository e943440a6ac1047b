"""Qwen3: Llama with a norm over each head of q and k."""

from dataclasses import replace
from typing import Any

from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.families.llama import attention, decoder, mlp, norm, window_of
from draftwood.spec.models.layers.attention import AttentionConfig
from draftwood.spec.models.rope import Rope


def architecture(config: Any) -> Architecture:
    def block(layer: int) -> BlockConfig:
        return BlockConfig(normed_attention(config, layer, window_of(config, layer)), mlp(config, layer))

    return decoder(config, block)


def normed_attention(config: Any, layer: int, window: int | None = None, rope: Rope | None = None) -> AttentionConfig:
    bias, prefix = config.attention_bias, f"model.layers.{layer}.self_attn"
    mixer = attention(config, layer, qkv_bias=bias, out_bias=bias, window=window, rope=rope)
    q_norm, k_norm = (norm(config, f"{prefix}.{name}", mixer.head_dim) for name in ("q_norm", "k_norm"))
    return replace(mixer, q_norm=q_norm, k_norm=k_norm)
