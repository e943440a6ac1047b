"""Qwen3: Llama with a norm over each head of q and k."""

from dataclasses import replace
from typing import Any

from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.families.llama import attention, decoder, mlp, window_of
from draftwood.spec.models.layers.weights import RMSNorm


def architecture(config: Any) -> Architecture:
    def block(layer: int) -> BlockConfig:
        bias, prefix = config.attention_bias, f"model.layers.{layer}.self_attn"
        mixer = replace(
            attention(config, layer, qkv_bias=bias, out_bias=bias, window=window_of(config, layer)),
            q_norm=RMSNorm(f"{prefix}.q_norm", config.head_dim, config.rms_norm_eps),
            k_norm=RMSNorm(f"{prefix}.k_norm", config.head_dim, config.rms_norm_eps),
        )
        return BlockConfig(mixer, mlp(config, layer))

    return decoder(config, block)
