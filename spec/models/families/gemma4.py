"""Gemma 4: Gemma 3 with wider heads in its global layers, and a scale on each block's result.

The small models also share keys between layers, and give each layer an embedding of its own. One has experts beside
the dense feed-forward part. Those parts are joined in Python, so a pass is many calls into the kernels.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.spec.models.architecture import Architecture, BlockConfig, FeedForwardConfig
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.families import gemma3
from draftwood.spec.models.families.llama import activation_of, norm
from draftwood.spec.models.layers import RowLayer
from draftwood.spec.models.layers.attention import AttentionConfig
from draftwood.spec.models.layers.experts import ExpertsConfig
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.layers.mlp import MLPConfig
from draftwood.spec.models.layers.weights import Projection, RMSNorm
from draftwood.spec.models.model import Model, Tokens
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.codes import times, widened
from draftwood.verify_kernels.interface import Block, ExpertWeights, Kernels, Pick, RowOp


def architecture(config: Any) -> Architecture:
    if config.use_bidirectional_attention == "all":
        raise UserError("it sets use_bidirectional_attention to all, which is not supported")
    storing = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    last_of_kind = {kind: layer for layer, kind in enumerate(storing)}

    def block(layer: int) -> BlockConfig:
        own, shares = config.per_layer_config[layer], layer >= len(storing)
        mixer = replace(attention(own, layer), kv_from=last_of_kind[config.layer_types[layer]] if shares else None)
        dense = gemma3.feed_forward(
            own, layer, own.intermediate_size * (2 if shares and own.use_double_wide_mlp else 1)
        )
        return BlockConfig(
            mixer, beside_experts(own, layer, dense) if getattr(own, "enable_moe_block", False) else dense
        )

    sharing = range(len(storing), config.num_hidden_layers)
    unused = tuple(rf"^model\.layers\.{layer}\.self_attn\.[kv]_(proj|norm)\." for layer in sharing)
    return replace(gemma3.scaled_decoder(config, block), unused=unused, model_class=partial(Gemma4Model, config=config))


def attention(config: Any, layer: int) -> AttentionConfig:
    mixer = gemma3.attention(config, layer, score_scale=1.0)
    v = mixer.k if config.attention_k_eq_v and not mixer.window else mixer.v
    return replace(mixer, v=v, v_norm=RMSNorm(None, mixer.head_dim, config.rms_norm_eps))


def beside_experts(config: Any, layer: int, dense: MLPConfig) -> FeedForwardConfig:
    prefix = f"model.layers.{layer}"
    experts = ExpertsConfig(
        norm=RMSNorm(None, config.hidden_size, config.rms_norm_eps),
        router=Projection.whole(f"{prefix}.router.proj", config.num_experts, config.hidden_size),
        top_k=config.top_k_experts,
        renormalize=True,
        module=f"{prefix}.experts",
        expert_size=config.moe_intermediate_size,
        activation=dense.activation,
    )
    first, second = (norm(config, f"{prefix}.post_feedforward_layernorm_{n}") for n in (1, 2))
    return BesideExpertsConfig(prefix, replace(dense, post_norm=first), experts, second, dense.post_norm)


@dataclass(frozen=True)
class BesideExpertsConfig:
    """The router and the experts each have a norm of their own. Those weights are folded into theirs."""

    prefix: str
    dense: MLPConfig
    experts: ExpertsConfig
    experts_post_norm: RMSNorm
    post_norm: RMSNorm | None

    @property
    def intermediate_size(self) -> int:
        return self.dense.intermediate_size + self.experts.intermediate_size

    def weights_read(self, rows: float) -> float:
        return self.dense.weights_read(rows) + self.experts.weights_read(rows)

    def shard(self, rank: int, ranks: int) -> FeedForwardConfig:
        raise ValueError("its experts cannot be shared out")

    def load(self, loader: WeightLoader) -> RowLayer:
        experts, hidden, read = self.experts, self.experts.norm.width, loader.tensors.tensor
        router_gain = read(f"{self.prefix}.router.scale", hidden).float() * hidden**-0.5
        router = loader.kernels.linear(widened(loader.weight(experts.router)) * router_gain, fp32_output=True)
        loader.adaptable(router, experts.router, gain=router_gain)
        gain = read(f"{self.prefix}.pre_feedforward_layernorm_2.weight", hidden).float()
        scales = read(f"{self.prefix}.router.per_expert_scale", experts.routed).float()
        mixture = experts.mixture(loader, router, self.folded(loader, gain, scales), gain, scales)
        dense = self.dense.load(loader)
        before, after, post_norm = map(loader.norm_op, (experts.norm, self.experts_post_norm, self.post_norm))
        assert dense.post_norm and before and after and post_norm
        return RowLayer(Branches([dense.project, dense.out, dense.post_norm], [before, mixture, after]), post_norm)

    def folded(self, loader: WeightLoader, gain: Tensor, scales: Tensor) -> Iterator[ExpertWeights]:
        for weights, scale in zip(self.experts.weights(loader), scales, strict=True):
            yield ExpertWeights(times(weights.gate_up, gain), times(weights.down, scale[None]))


class Branches:
    """The sum of some chains of operations on the same input."""

    def __init__(self, *chains: list[RowOp]) -> None:
        self.chains = chains

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        total = torch.zeros_like(x) if add_to is None else add_to
        for *first, last in self.chains:
            y = x
            for op in first:
                y = op(y)
            last(y, total)
        return total


class PerLayerEmbedding:
    """Each layer gates an embedding of its own with the residual stream, and adds the result to that."""

    def __init__(self, config: Any, loader: WeightLoader, own: range) -> None:
        """`own` are the layers that this process runs."""
        kernels, hidden, layers = loader.kernels, config.hidden_size, config.num_hidden_layers
        self.kernels, self.size = kernels, (size := config.hidden_size_per_layer_input)
        name, shape = "model.embed_tokens_per_layer.weight", (config.vocab_size, layers * size)
        if len(own) == layers:
            self.table = loader.on_device(loader.tensors.table(name, *shape))
        else:
            columns = widened(loader.tensors.weight(name, *shape)[:, own.start * size : own.stop * size])
            self.table = columns.to(kernels.device, copy=True, memory_format=torch.contiguous_format)
        part = Projection.whole("model.per_layer_model_projection", layers * size, hidden).with_outputs(own, size)
        weight = loader.weight(part)
        self.project = kernels.linear(weight, quantize=loader.scheme(weight, sensitive=True), fp32_output=True)
        loader.adaptable(self.project, part)
        self.norm = loader.norm(norm(config, "model.per_layer_projection_norm", size))
        self.inputs = torch.empty(0)  # [rows, layers, size], for the pass that is running
        self.layers = [self.layer(config, loader, f"model.layers.{layer}") for layer in own]

    def layer(self, config: Any, loader: WeightLoader, prefix: str) -> tuple[RowOp, RowOp, RowOp]:
        """The gate is a gated linear layer whose up projection only passes the embedding on."""
        hidden, size = config.hidden_size, self.size
        gate = widened(loader.weight(part := Projection.whole(f"{prefix}.per_layer_input_gate", size, hidden)))
        weight = torch.block_diag(gate, torch.eye(size).to(gate))
        gated = self.kernels.linear(weight, gated=True, activation=activation_of(config))
        return (
            loader.adaptable(gated, part, more_inputs=size),
            loader.linear(Projection.whole(f"{prefix}.per_layer_projection", hidden, size), fp32_output=True),
            self.kernels.norm(loader.norm(norm(config, f"{prefix}.post_per_layer_input_norm"))),
        )

    def begin(self, tokens: Tokens, embedded: Tensor) -> None:
        projected = (self.project(embedded) * embedded.shape[1] ** -0.5).view(-1, self.size)
        looked_up = self.kernels.gather(Pick(self.table, tokens)).view(-1, self.size) * self.size**0.5
        both = self.kernels.rms_norm(projected, self.norm).float() + looked_up
        self.inputs = (both * 0.5**0.5).view(len(embedded), -1, self.size)

    def add(self, layer: int, residual: Tensor) -> None:
        gate, out, post_norm = self.layers[layer]
        post_norm(out(gate(torch.cat([residual, self.inputs[:, layer]], 1))), residual)


@dataclass
class Gemma4Block(Block):
    index: int
    embedding: PerLayerEmbedding | None
    scale: Tensor

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> None:
        super().__call__(x, residual, batch)
        if self.embedding:
            self.embedding.add(self.index, residual)
        residual.mul_(self.scale)


class Gemma4Model(Model):
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, max_len: int, quantize: str, config: Any) -> None:
        self.config = config
        super().__init__(checkpoint, kernels, max_len, quantize)

    def load(self, loader: WeightLoader) -> None:
        self.reads_embedding = bool(getattr(self.config, "hidden_size_per_layer_input", 0))
        own = range(first := self.architecture.first_layer, first + self.architecture.layers)
        # It comes first, as the largest tensor.
        self.per_layer = PerLayerEmbedding(self.config, loader, own) if self.reads_embedding else None
        super().load(loader)
        self.scales = [loader.floats(f"model.layers.{layer}.layer_scalar", 1) for layer in own]

    def block(self, index: int) -> Block:
        plain = super().block(index)
        return Gemma4Block(plain.mixer, plain.feed_forward, index, self.per_layer, self.scales[index])

    def begin_pass(self, tokens: Tokens, embedded: Tensor) -> None:
        if self.per_layer:
            self.per_layer.begin(tokens, embedded)
