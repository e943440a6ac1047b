"""Grouped-query attention, as a block's mixer."""

from dataclasses import dataclass, replace

from torch import Tensor

from draftwood.spec.models.layers import Memory
from draftwood.spec.models.layers.loader import WeightLoader, as_index
from draftwood.spec.models.layers.weights import Projection, RMSNorm, portion
from draftwood.spec.models.rope import Rope
from draftwood.verify_kernels.interface import AttentionSpec, Linear, RowOp, Sublayer


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    norm: RMSNorm | None
    q: Projection
    k: Projection
    v: Projection
    out: Projection
    head_dim: int
    rope: Rope | None
    window: int | None = None
    q_norm: RMSNorm | None = None  # over each head
    k_norm: RMSNorm | None = None
    v_norm: RMSNorm | None = None
    output_gate: Projection | None = None
    sinks: str | None = None  # the tensor's name
    kv_from: int | None = None  # the earlier layer whose keys and values it reads. Then `k` and `v` are not loaded
    post_norm: RMSNorm | None = None

    @property
    def heads(self) -> int:
        return len(self.q.rows) // self.head_dim

    @property
    def kv_heads(self) -> int:
        return len(self.k.rows) // self.head_dim

    @property
    def inputs(self) -> list[Projection]:
        kv = [self.k, self.v] if self.kv_from is None else []
        return [self.q, *kv, *filter(None, [self.output_gate])]

    def weights_read(self, rows: float) -> float:
        return sum(part.weight_count for part in (*self.inputs, self.out))

    def shard(self, rank: int, ranks: int) -> "AttentionConfig":
        """Some of the KV heads, with their query heads."""
        own, group_size = portion(self.kv_heads, rank, ranks), self.heads // self.kv_heads * self.head_dim
        return replace(
            self,
            q=self.q.with_outputs(own, group_size),
            k=self.k.with_outputs(own, self.head_dim),
            v=self.v.with_outputs(own, self.head_dim),
            out=self.out.with_inputs(own, group_size),
            output_gate=self.output_gate.with_outputs(own, group_size) if self.output_gate else None,
        )

    def load(self, loader: WeightLoader) -> "AttentionLayer":
        order, rotated = self.rope.head_order if self.rope else None, self
        if order:
            q, k = (part.of_each_head(order, self.head_dim) for part in (self.q, self.k))
            rotated = replace(self, q=q, k=k)
        stores = self.kv_from is None
        spec = AttentionSpec(
            self.heads,
            self.kv_heads,
            self.head_dim,
            rope=loader.rope(self.rope) if self.rope else None,
            window=self.window,
            q_norm=loader.norm(self.q_norm, order) if self.q_norm else None,
            k_norm=loader.norm(self.k_norm, order) if self.k_norm and stores else None,
            v_norm=loader.norm(self.v_norm) if self.v_norm and stores else None,
            shares_kv=not stores,
            sinks=self.own_sinks(loader, self.sinks) if self.sinks else None,
            query_scales=self.rope.query_scales(loader.max_len, loader.kernels.device) if self.rope else None,
            output_gate=self.output_gate is not None,
        )
        qkv = loader.linear(*rotated.inputs, norm=self.norm, sensitive=True)
        out = loader.linear(self.out, fp32_output=bool(self.post_norm))
        return AttentionLayer(qkv, spec, out, loader.norm_op(self.post_norm), self.kv_from)

    def own_sinks(self, loader: WeightLoader, name: str) -> Tensor:
        heads = [column // self.head_dim for column in self.out.columns[:: self.head_dim]]
        return loader.floats(name, self.out.shape[1] // self.head_dim)[as_index(heads)]


@dataclass
class AttentionLayer:
    qkv: Linear
    spec: AttentionSpec
    out: Linear
    post_norm: RowOp | None = None
    kv_from: int | None = None

    def bind(self, memory: Memory, index: int) -> Sublayer:
        attention = memory.attention(index if self.kv_from is None else self.kv_from, self.spec)
        return Sublayer(self.qkv, attention, self.out, self.post_norm)
