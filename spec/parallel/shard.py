"""One rank's part of a model: some KV heads with their query heads, and a slice of each MLP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import Layer, Model
from draftwood.verify_kernels.interface import Kernels, Linear

QUANTIZATION_BLOCK = 128  # MLPs are cut at multiples of this where they allow it


def check_ranks(checkpoint: Checkpoint, ranks: int) -> None:
    if ranks > (most := checkpoint.architecture.kv_heads):
        raise UserError(f"tensor_parallel_size is {ranks}, but {checkpoint.name} has only {most} KV heads to share out")


def portion(count: int, rank: int, ranks: int) -> range:
    """Rank 0's is never the smaller, so a KV pool that fits there fits on every rank."""
    size, extra = divmod(count, ranks)
    start = rank * size + min(rank, extra)
    return range(start, start + size + (rank < extra))


def cuts(arch: Architecture, rank: int, ranks: int) -> dict[str, tuple[int, int, slice]]:
    """For each projection: the dimension that is cut, its whole size, and this rank's slice of it."""

    def cut(count: int, unit: int) -> tuple[int, slice]:
        own = portion(count, rank, ranks)
        return count * unit, slice(own.start * unit, own.stop * unit)

    block = math.gcd(arch.intermediate_size, QUANTIZATION_BLOCK)
    block = block if arch.intermediate_size >= block * ranks else 1
    q, kv = cut(arch.kv_heads, arch.heads // arch.kv_heads * arch.head_dim), cut(arch.kv_heads, arch.head_dim)
    inner = cut(arch.intermediate_size // block, block)
    by_output = {"q_proj": q, "k_proj": kv, "v_proj": kv, "gate_proj": inner, "up_proj": inner}
    return {name: (0, *span) for name, span in by_output.items()} | {"o_proj": (1, *q), "down_proj": (1, *inner)}


@dataclass(kw_only=True)
class Shard(Checkpoint):
    """Looks like the checkpoint of a narrower model. Tensors are mapped from their files, so only the slice is read."""

    whole: Checkpoint
    rank: int
    ranks: int

    @classmethod
    def of(cls, whole: Checkpoint, rank: int, ranks: int) -> "Shard":
        arch = whole.architecture
        kv_heads, inner = len(portion(arch.kv_heads, rank, ranks)), cuts(arch, rank, ranks)["up_proj"][2]
        narrow = replace(
            arch,
            kv_heads=kv_heads,
            heads=kv_heads * arch.heads // arch.kv_heads,
            intermediate_size=inner.stop - inner.start,
        )
        return replace(cls(**vars(whole), whole=whole, rank=rank, ranks=ranks), architecture=narrow)

    def tensor(self, name: str, *shape: int) -> Tensor:
        *_, module, kind = name.split(".")
        if self.rank and module in ("embed_tokens", "lm_head"):  # only rank 0 embeds tokens and draws them
            return torch.zeros(1, self.architecture.hidden_size)
        if (cut := cuts(self.whole.architecture, self.rank, self.ranks).get(module)) is None:
            return self.whole.tensor(name, *shape)
        dimension, size, own = cut
        if kind == "bias" and dimension == 1:  # the ranks' results are summed, so one alone adds it
            return self.whole.tensor(name, *shape) * (self.rank == 0)
        tensor = self.whole.tensor(name, *shape[:dimension], size, *shape[dimension + 1 :])
        return tensor[:, own] if dimension else tensor[own]


@dataclass
class SummedLinear:
    """A layer whose inputs are spread over the ranks. Each ends with the same residual stream."""

    part: Linear
    rank: int
    ranks: int

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        assert add_to is not None, "these layers only ever add to the residual stream"
        self.part(x, add_to.zero_() if self.rank else add_to)
        if add_to.is_cuda:
            dist.all_reduce(add_to)
            return add_to
        # A ring sums each element in an order set by its place in the batch, which would let drafts change answers.
        parts = [torch.empty_like(add_to) for _ in range(self.ranks)]
        dist.all_gather(parts, add_to)
        return add_to.copy_(sum(parts[1:], parts[0]))

    def replace_rows(self, rows: Sequence[int], weight: Tensor) -> None:
        self.part.replace_rows(rows, weight)


class ShardModel(Model):
    def __init__(self, shard: Shard, kernels: Kernels, max_len: int, quantize: str) -> None:
        self.place = shard.rank, shard.ranks
        super().__init__(shard, kernels, max_len, quantize)

    def load_layer(self, prefix: str, window: int | None) -> Layer:
        layer = super().load_layer(prefix, window)
        return replace(layer, out=SummedLinear(layer.out, *self.place), down=SummedLinear(layer.down, *self.place))
