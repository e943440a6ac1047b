"""A dense SwiGLU, as a block's feed-forward part."""

import math
from dataclasses import dataclass, replace

from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.layers.weights import Projection, RMSNorm, portion
from draftwood.verify_kernels.interface import KVCache, Linear, Sublayer

QUANTIZATION_BLOCK = 128  # ranks cut at multiples of this where the size allows it


@dataclass(frozen=True, kw_only=True)
class MLPConfig:
    norm: RMSNorm
    gate: Projection
    up: Projection
    down: Projection

    @property
    def intermediate_size(self) -> int:
        return len(self.up.rows)

    @property
    def weight_count(self) -> int:
        return sum(part.weight_count for part in (self.gate, self.up, self.down))

    def shard(self, rank: int, ranks: int) -> "MLPConfig":
        block = math.gcd(self.intermediate_size, QUANTIZATION_BLOCK)
        block = block if self.intermediate_size >= block * ranks else 1
        own = portion(self.intermediate_size // block, rank, ranks)
        gate, up = self.gate.with_outputs(own, block), self.up.with_outputs(own, block)
        return replace(self, gate=gate, up=up, down=self.down.with_inputs(own, block))

    def load(self, loader: WeightLoader) -> "MLPLayer":
        return MLPLayer(loader.linear(self.gate, self.up, norm=self.norm, gated=True), loader.linear(self.down))


@dataclass
class MLPLayer:
    gate_up: Linear
    down: Linear

    def bind(self, cache: KVCache, index: int) -> Sublayer:
        return Sublayer(self.gate_up, None, self.down)
