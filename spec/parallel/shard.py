"""One rank's part of a model: some KV heads with their query heads, and a slice of each MLP."""

from dataclasses import dataclass, fields, replace

import torch
import torch.distributed as dist
from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.layers import Layer
from draftwood.spec.models.layers.lora import LoraSet
from draftwood.spec.models.model import Model
from draftwood.verify_kernels.codes import Stored, Table
from draftwood.verify_kernels.interface import Kernels, RowOp, Sublayer


def most_ranks(architecture: Architecture) -> int:
    can_share = not (architecture.is_recurrent or architecture.model_class)
    return min(kv_heads for kv_heads, _ in architecture.kv_layers) if can_share else 1


def check_ranks(checkpoint: Checkpoint, ranks: int) -> None:
    architecture = checkpoint.architecture
    if architecture.is_recurrent or architecture.model_class:
        why = "its recurrent layers" if architecture.is_recurrent else "a model of its family"
        raise UserError(f"tensor_parallel_size must be 1 for {checkpoint.name}: ranks cannot share out {why}")
    if ranks > (most := most_ranks(architecture)):
        raise UserError(f"tensor_parallel_size is {ranks}, but {checkpoint.name} has only {most} KV heads to share out")


@dataclass(kw_only=True)
class Shard(Checkpoint):
    """The checkpoint of a narrower model. Tensors are mapped from their files, so only the slices are read."""

    whole: Checkpoint
    rank: int
    ranks: int

    @classmethod
    def of(cls, whole: Checkpoint, rank: int, ranks: int, architecture: Architecture | None = None) -> "Shard":
        """A tensor rank's, unless it is given another part of the architecture."""
        parts = {field.name: getattr(whole, field.name) for field in fields(Checkpoint)}
        parts["architecture"] = architecture or whole.architecture.shard(rank, ranks)
        return cls(**parts, whole=whole, rank=rank, ranks=ranks)

    def weight(self, name: str, *shape: int, expert: int | None = None, transposed: bool = False) -> Stored:
        return self.whole.weight(name, *shape, expert=expert, transposed=transposed)

    def token_table(self, output: bool = False) -> Table:
        """Only rank 0 embeds tokens and samples them."""
        return torch.zeros(1, self.architecture.hidden_size) if self.rank else super().token_table(output)


@dataclass
class SummedLinear:
    """A layer whose inputs are spread over the ranks. Each ends with the same residual stream."""

    part: RowOp
    rank: int
    ranks: int

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        add_to = self.part(x, add_to.zero_() if self.rank and add_to is not None else add_to)
        if add_to.is_cuda:
            dist.all_reduce(add_to)
            return add_to
        # A ring sums each element in an order set by its place in the batch, which would let drafts change answers.
        parts = [torch.empty_like(add_to) for _ in range(self.ranks)]
        dist.all_gather(parts, add_to)
        return add_to.copy_(sum(parts[1:], parts[0]))


class ShardModel(Model):
    def __init__(self, shard: Shard, kernels: Kernels, max_len: int, quantize: str) -> None:
        self.place = shard.rank, shard.ranks
        super().__init__(shard, kernels, max_len, quantize)

    def adapt_tables(self, loras: LoraSet) -> None:
        if self.place[0]:
            loras.asked.update(self.architecture.tables)
        else:
            super().adapt_tables(loras)

    def bind(self, layer: Layer, index: int) -> Sublayer:
        sublayer = super().bind(layer, index)
        return replace(sublayer, out=SummedLinear(sublayer.out, *self.place))
