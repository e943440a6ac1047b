"""SmolLM3: Llama with some layers that have no RoPE."""

from dataclasses import replace
from typing import Any

from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.families.llama import attention, decoder, mlp, window_of


def architecture(config: Any) -> Architecture:
    def block(layer: int) -> BlockConfig:
        bias = config.attention_bias
        mixer = attention(config, layer, qkv_bias=bias, out_bias=bias, window=window_of(config, layer))
        if not config.no_rope_layers[layer]:  # despite its name, it holds 1 for a layer that has RoPE
            mixer = replace(mixer, rope=None)
        return BlockConfig(mixer, mlp(config, layer, bias=config.mlp_bias))

    return decoder(config, block)
