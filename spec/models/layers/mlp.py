"""A dense gated unit, as a block's feed-forward part."""

from dataclasses import dataclass, replace

from draftwood.spec.models.layers import RowLayer
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.layers.weights import Projection, RMSNorm, portion_in_blocks
from draftwood.verify_kernels.interface import SILU, Activation


@dataclass(frozen=True, kw_only=True)
class MLPConfig:
    norm: RMSNorm | None
    gate: Projection
    up: Projection
    down: Projection
    activation: Activation = SILU
    post_norm: RMSNorm | None = None

    @property
    def intermediate_size(self) -> int:
        return len(self.up.rows)

    def weights_read(self, rows: float) -> float:
        return sum(part.weight_count for part in (self.gate, self.up, self.down))

    def narrowed(self, own: range) -> "MLPConfig":
        gate, up = self.gate.with_outputs(own), self.up.with_outputs(own)
        return replace(self, gate=gate, up=up, down=self.down.with_inputs(own))

    def shard(self, rank: int, ranks: int) -> "MLPConfig":
        return self.narrowed(portion_in_blocks(self.intermediate_size, rank, ranks))

    def load(self, loader: WeightLoader) -> RowLayer:
        return RowLayer(
            loader.linear(self.gate, self.up, norm=self.norm, activation=self.activation),
            loader.linear(self.down, fp32_output=bool(self.post_norm)),
            loader.norm_op(self.post_norm),
        )
