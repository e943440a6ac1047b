"""Phi-3 and Phi-4: Llama with joined projections, which may rotate only part of each head."""

from dataclasses import replace
from typing import Any

from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.families.llama import attention, decoder, mlp
from draftwood.spec.models.layers.weights import Projection
from draftwood.spec.models.rope import Rope


def architecture(config: Any) -> Architecture:
    def block(layer: int) -> BlockConfig:
        prefix, hidden, inner = f"model.layers.{layer}", config.hidden_size, config.intermediate_size
        mixer = attention(config, layer, window=config.sliding_window, rope=Rope.of(config, partial=True))
        sizes = [len(part.rows) for part in mixer.inputs]
        q, k, v = Projection.whole(f"{prefix}.self_attn.qkv_proj", sum(sizes), hidden).split(*sizes)
        gate, up = Projection.whole(f"{prefix}.mlp.gate_up_proj", 2 * inner, hidden).split(inner, inner)
        return BlockConfig(replace(mixer, q=q, k=k, v=v), replace(mlp(config, layer), gate=gate, up=up))

    return decoder(config, block)
