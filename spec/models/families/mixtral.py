"""Mixtral: Mistral with experts."""

from dataclasses import replace
from typing import Any

from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.families.llama import activation_of, attention, decoder, norm
from draftwood.spec.models.layers.experts import ExpertsConfig
from draftwood.spec.models.layers.weights import Projection

RENAMES = (
    ("block_sparse_moe", "mlp"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)


def architecture(config: Any) -> Architecture:
    def block(layer: int) -> BlockConfig:
        mixture = experts(config, layer, config.num_local_experts, config.intermediate_size)
        return BlockConfig(attention(config, layer, window=config.sliding_window), mixture)

    return replace(decoder(config, block), renames=RENAMES)


def experts(config: Any, layer: int, count: int, size: int) -> ExpertsConfig:
    prefix = f"model.layers.{layer}"
    return ExpertsConfig(
        norm=norm(config, f"{prefix}.post_attention_layernorm"),
        router=Projection.whole(f"{prefix}.mlp.gate", count, config.hidden_size),
        top_k=config.num_experts_per_tok,
        renormalize=True,
        module=f"{prefix}.mlp.experts",
        expert_size=size,
        activation=activation_of(config),
    )
