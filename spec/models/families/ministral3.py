"""Mistral 3's text model: Mistral with queries that grow with the position."""

from dataclasses import replace
from typing import Any

from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.families.llama import attention, decoder, mlp
from draftwood.spec.models.rope import Rope


def architecture(config: Any) -> Architecture:
    settings = config.rope_parameters
    growth = settings["llama_4_scaling_beta"], settings["original_max_position_embeddings"]
    rope = replace(Rope.of(config), query_growth=growth)

    def block(layer: int) -> BlockConfig:
        return BlockConfig(attention(config, layer, window=config.sliding_window, rope=rope), mlp(config, layer))

    return decoder(config, block)
