"""Grouped-query attention, as a block's mixer."""

from dataclasses import dataclass, replace

from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.layers.weights import Projection, RMSNorm, portion
from draftwood.spec.models.rope import Rope
from draftwood.verify_kernels.interface import AttentionSpec, KVCache, Linear, Sublayer


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    norm: RMSNorm
    q: Projection
    k: Projection
    v: Projection
    out: Projection
    head_dim: int
    rope: Rope | None
    window: int | None = None
    q_norm: RMSNorm | None = None  # over each head
    k_norm: RMSNorm | None = None

    @property
    def heads(self) -> int:
        return len(self.q.rows) // self.head_dim

    @property
    def kv_heads(self) -> int:
        return len(self.k.rows) // self.head_dim

    @property
    def weight_count(self) -> int:
        return sum(part.weight_count for part in (self.q, self.k, self.v, self.out))

    def shard(self, rank: int, ranks: int) -> "AttentionConfig":
        """Some of the KV heads, with their query heads."""
        own, group_size = portion(self.kv_heads, rank, ranks), self.heads // self.kv_heads * self.head_dim
        return replace(
            self,
            q=self.q.with_outputs(own, group_size),
            k=self.k.with_outputs(own, self.head_dim),
            v=self.v.with_outputs(own, self.head_dim),
            out=self.out.with_inputs(own, group_size),
        )

    def load(self, loader: WeightLoader) -> "AttentionLayer":
        spec = AttentionSpec(
            self.heads,
            self.kv_heads,
            self.head_dim,
            rope=loader.rope(self.rope) if self.rope else None,
            window=self.window,
            q_norm=loader.norm(self.q_norm) if self.q_norm else None,
            k_norm=loader.norm(self.k_norm) if self.k_norm else None,
        )
        qkv = loader.linear(self.q, self.k, self.v, norm=self.norm, sensitive=True)
        return AttentionLayer(qkv, spec, loader.linear(self.out))


@dataclass
class AttentionLayer:
    qkv: Linear
    spec: AttentionSpec
    out: Linear

    def bind(self, cache: KVCache, index: int) -> Sublayer:
        return Sublayer(self.qkv, cache.attention(index, self.spec), self.out)
