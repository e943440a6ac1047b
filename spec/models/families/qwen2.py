"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from typing import Any

from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.families.llama import attention, decoder, mlp, window_of


def architecture(config: Any) -> Architecture:
    def block(layer: int) -> BlockConfig:
        return BlockConfig(attention(config, layer, qkv_bias=True, window=window_of(config, layer)), mlp(config, layer))

    return decoder(config, block)
