"""Gemma 3: norms after each part as well as before it, scaled embeddings, and a RoPE for each kind of layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from draftwood.spec.errors import UserError
from draftwood.spec.models.architecture import Architecture, BlockConfig
from draftwood.spec.models.families.llama import decoder, mlp, norm, window_of
from draftwood.spec.models.families.qwen3 import normed_attention
from draftwood.spec.models.layers.attention import AttentionConfig
from draftwood.spec.models.layers.mlp import MLPConfig
from draftwood.spec.models.rope import Rope


def architecture(config: Any) -> Architecture:
    for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, key, None):
            raise UserError(f"it sets {key}, which is not supported")

    def block(layer: int) -> BlockConfig:
        return BlockConfig(attention(config, layer, config.query_pre_attn_scalar**-0.5), feed_forward(config, layer))

    return scaled_decoder(config, block)


def scaled_decoder(config: Any, block: Callable[[int], BlockConfig]) -> Architecture:
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return replace(decoder(config, block), embedding_scale=scale, logit_soft_cap=cap)


def attention(config: Any, layer: int, score_scale: float) -> AttentionConfig:
    """The kernels divide scores by the root of the head size, so the queries' norm makes up the difference."""
    mixer = normed_attention(
        config, layer, window_of(config, layer), Rope.of(config, layer_type=config.layer_types[layer])
    )
    assert mixer.q_norm
    q_norm = replace(mixer.q_norm, scale=score_scale * mixer.head_dim**0.5)
    return replace(mixer, q_norm=q_norm, post_norm=norm(config, f"model.layers.{layer}.post_attention_layernorm"))


def feed_forward(config: Any, layer: int, inner: int | None = None) -> MLPConfig:
    before, after = (norm(config, f"model.layers.{layer}.{when}_feedforward_layernorm") for when in ("pre", "post"))
    return replace(mlp(config, layer, inner=inner), norm=before, post_norm=after)
