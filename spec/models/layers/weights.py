"""Where a layer's weights lie in a checkpoint, and how tensor ranks divide them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

QUANTIZATION_BLOCK = 128  # ranks cut at multiples of this where the size allows it


@dataclass(frozen=True)
class RMSNorm:
    """It multiplies by `scale * (offset + weight)`."""

    weight: str | None  # the tensor's name. Without one, the weight is 1
    width: int
    eps: float
    offset: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Projection:
    """A stored linear layer, or some of its outputs and inputs."""

    weight: str  # the tensors' names
    bias: str | None
    shape: tuple[int, int]  # the outputs and inputs of the whole layer
    rows: Sequence[int]  # the outputs that are ours
    columns: range  # and the inputs
    expert: int | None = None  # its index, where the tensors hold every expert's layer
    transposed: bool = False  # stored as [inputs, outputs]

    @classmethod
    def whole(cls, module: str, outputs: int, inputs: int, bias: bool = False) -> "Projection":
        return cls(
            f"{module}.weight", f"{module}.bias" if bias else None, (outputs, inputs), range(outputs), range(inputs)
        )

    @property
    def weight_count(self) -> int:
        return len(self.rows) * len(self.columns)

    def with_outputs(self, units: range, unit_size: int = 1) -> "Projection":
        return replace(self, rows=self.rows[units.start * unit_size : units.stop * unit_size])

    def with_inputs(self, units: range, unit_size: int = 1) -> "Projection":
        """The results of all such parts are summed, so only the first keeps the bias."""
        columns = self.columns[units.start * unit_size : units.stop * unit_size]
        return replace(self, columns=columns, bias=self.bias if units.start == 0 else None)

    def split(self, *sizes: int) -> list["Projection"]:
        """Layers that are stored as one."""
        return [self.with_outputs(range(sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(len(sizes))]

    def of_each_head(self, outputs: Sequence[int], head_dim: int) -> "Projection":
        starts = range(0, len(self.rows), head_dim)
        return replace(self, rows=tuple(self.rows[start + output] for start in starts for output in outputs))


def portion(count: int, rank: int, ranks: int) -> range:
    """Rank 0's is never the smaller, so a KV pool that fits there fits on every rank."""
    size, extra = divmod(count, ranks)
    start = rank * size + min(rank, extra)
    return range(start, start + size + (rank < extra))


def portion_in_blocks(count: int, rank: int, ranks: int) -> range:
    block = math.gcd(count, QUANTIZATION_BLOCK)
    block = block if count >= block * ranks else 1
    own = portion(count // block, rank, ranks)
    return range(own.start * block, own.stop * block)
