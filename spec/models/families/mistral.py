"""Mistral: Llama with a sliding window."""

from typing import Any

from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.families.llama import attention, decoder, mlp, window_of


def architecture(config: Any) -> Architecture:
    def block(layer: int) -> BlockConfig:
        window = window_of(config, layer) if getattr(config, "layer_types", None) else config.sliding_window
        return BlockConfig(attention(config, layer, window=window), mlp(config, layer))

    return decoder(config, block)
