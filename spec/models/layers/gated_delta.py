"""Gated DeltaNet, as a block's mixer. It keeps a state of fixed size in place of keys and values."""

from dataclasses import dataclass

from draftwood.spec.models.layers import Memory
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.layers.weights import Projection, RMSNorm
from draftwood.verify_kernels.interface import GatedDeltaSpec, Linear, Sublayer


@dataclass(frozen=True, kw_only=True)
class GatedDeltaConfig:
    norm: RMSNorm
    module: str
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    conv_taps: int

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def inputs(self) -> list[Projection]:
        sizes = {"qkv": self.channels, "z": self.heads * self.value_dim, "b": self.heads, "a": self.heads}
        return [
            Projection.whole(f"{self.module}.in_proj_{name}", size, self.norm.width) for name, size in sizes.items()
        ]

    @property
    def out(self) -> Projection:
        return Projection.whole(f"{self.module}.out_proj", self.norm.width, self.heads * self.value_dim)

    def weights_read(self, rows: float) -> float:
        return sum(part.weight_count for part in (*self.inputs, self.out))

    def shard(self, rank: int, ranks: int) -> "GatedDeltaConfig":
        raise ValueError("its recurrent layers cannot be shared out")

    def load(self, loader: WeightLoader) -> "GatedDeltaLayer":
        module = self.module
        spec = GatedDeltaSpec(
            *(self.key_heads, self.heads, self.key_dim, self.value_dim),
            conv=loader.floats(f"{module}.conv1d.weight", self.channels, 1, self.conv_taps)[:, 0].T.contiguous(),
            decay_rates=loader.floats(f"{module}.A_log", self.heads).exp(),
            dt_bias=loader.floats(f"{module}.dt_bias", self.heads),
            norm=loader.norm(RMSNorm(f"{module}.norm.weight", self.value_dim, self.norm.eps)),
        )
        return GatedDeltaLayer(
            loader.linear(*self.inputs, norm=self.norm, sensitive=True), spec, loader.linear(self.out)
        )


@dataclass
class GatedDeltaLayer:
    project: Linear
    spec: GatedDeltaSpec
    out: Linear

    def bind(self, memory: Memory, index: int) -> Sublayer:
        return Sublayer(self.project, memory.gated_delta(self.spec), self.out)
