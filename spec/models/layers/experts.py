"""A mixture of experts, as a block's feed-forward part."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from torch import Tensor

from draftwood.spec.models.layers import RowLayer
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.layers.lora import LoraSet
from draftwood.spec.models.layers.mlp import MLPConfig
from draftwood.spec.models.layers.weights import Projection, RMSNorm, portion_in_blocks
from draftwood.verify_kernels.interface import SILU, Activation, ExpertsSpec, ExpertWeights, Linear, RowOp


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    norm: RMSNorm
    router: Projection
    top_k: int
    renormalize: bool
    module: str  # holds a module for each expert, or all experts in the tensors `gate_up_proj` and `down_proj`
    expert_size: int
    activation: Activation = SILU
    interleaved: bool = False  # each gate beside its up projection, stored as [inputs, outputs], and with biases
    shared: MLPConfig | None = None  # an expert for every row, whose size is a multiple of the others'
    shared_gate: Projection | None = None
    place: tuple[int, int] = (0, 1)  # the tensor rank, and their number

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.routed:
            raise ValueError(f"a token cannot use {self.top_k} of {self.routed} experts")
        if self.shared and self.shared.intermediate_size % self.expert_size:
            raise ValueError("shared_expert_intermediate_size must be a multiple of moe_intermediate_size")

    @property
    def routed(self) -> int:
        return len(self.router.rows)

    @property
    def shared_parts(self) -> int:
        """The shared expert runs as this many of the usual size."""
        return self.shared.intermediate_size // self.expert_size if self.shared else 0

    @property
    def intermediate_size(self) -> int:
        """The size of a dense layer that would do as much work for a row."""
        return (self.top_k + self.shared_parts) * self.expert_size

    def weights_read(self, rows: float) -> float:
        """How many weights a pass over that many rows reads, if the rows choose their experts independently."""
        awake = self.routed * (1 - (1 - self.top_k / self.routed) ** rows) + self.shared_parts
        return awake * 3 * self.norm.width * len(portion_in_blocks(self.expert_size, *self.place))

    def shard(self, rank: int, ranks: int) -> "ExpertsConfig":
        """A slice of every expert."""
        return replace(self, place=(rank, ranks))

    def load(self, loader: WeightLoader) -> RowLayer:
        parts = [self.router, *filter(None, [self.shared_gate])]
        router = loader.kernels.linear(loader.weight(*parts), loader.bias(*parts), fp32_output=True)
        loader.adaptable(router, *parts)
        return RowLayer(loader.kernels.norm(loader.norm(self.norm)), self.mixture(loader, router, self.weights(loader)))

    def mixture(
        self,
        loader: WeightLoader,
        router: Linear,
        weights: Iterator[ExpertWeights],
        gain: Tensor | float = 1.0,
        scales: Tensor | None = None,
    ) -> RowOp:
        """`gain`, of the inputs, and `scales`, of each expert's result, are what was folded into `weights`."""
        spec = ExpertsSpec(self.routed, self.top_k, self.renormalize, self.shared_parts, self.activation)
        first = next(weights)
        shared = (
            [loader.weight(self.shared.gate, self.shared.up), loader.weight(self.shared.down)] if self.shared else []
        )
        scheme = loader.scheme(first.gate_up, beside=[first.down, *shared])
        mixture = loader.kernels.experts(spec, router, chain([first], weights), scheme)

        def add_loras(loras: LoraSet) -> None:
            experts = self.experts(loader)
            downs = [loras.of(own.down, gain=1.0 if scales is None else scales[i]) for i, own in enumerate(experts)]
            mixture.add_loras(loras.mapping, [loras.of(own.gate, own.up, gain=gain) for own in experts], downs)

        loader.lora_hooks.append(add_loras)
        return mixture

    def experts(self, loader: WeightLoader) -> list[MLPConfig]:
        size, stacked = self.expert_size, self.interleaved or loader.tensors.has(f"{self.module}.gate_up_proj")
        transposed = self.interleaved or (stacked and self.is_transposed(loader))
        experts = [self.stacked(i, transposed) if stacked else self.separate(i) for i in range(self.routed)]
        if self.shared:
            experts += [self.shared.narrowed(range(i * size, (i + 1) * size)) for i in range(self.shared_parts)]
        return [own.shard(*self.place) for own in experts]

    def weights(self, loader: WeightLoader) -> Iterator[ExpertWeights]:
        for gate, up, down in ((own.gate, own.up, own.down) for own in self.experts(loader)):
            yield ExpertWeights(loader.weight(gate, up), loader.weight(down), loader.bias(gate, up), loader.bias(down))

    def separate(self, index: int) -> MLPConfig:
        module, size, hidden = f"{self.module}.{index}", self.expert_size, self.norm.width
        gate, up = (Projection.whole(f"{module}.{name}", size, hidden) for name in ("gate_proj", "up_proj"))
        return MLPConfig(norm=self.norm, gate=gate, up=up, down=Projection.whole(f"{module}.down_proj", hidden, size))

    def is_transposed(self, loader: WeightLoader) -> bool:
        """Qwen3-VL was published with [inputs, outputs]. One of an expert's two weights may be square, but not both."""
        size, hidden = self.expert_size, self.norm.width
        name, flipped = ("gate_up_proj", (hidden, 2 * size)) if size == hidden else ("down_proj", (size, hidden))
        stored = loader.tensors.stored(f"{self.module}.{name}")
        return stored is not None and stored.shape[1:] == flipped

    def stacked(self, index: int, transposed: bool) -> MLPConfig:
        def layer(name: str, outputs: int, inputs: int) -> Projection:
            weight, bias = f"{self.module}.{name}", f"{self.module}.{name}_bias" if self.interleaved else None
            return Projection(weight, bias, (outputs, inputs), range(outputs), range(inputs), index, transposed)

        size, hidden = self.expert_size, self.norm.width
        both = layer("gate_up_proj", 2 * size, hidden)
        gate, up = [replace(both, rows=both.rows[i::2]) for i in (0, 1)] if self.interleaved else both.split(size, size)
        return MLPConfig(norm=self.norm, gate=gate, up=up, down=layer("down_proj", hidden, size))
