"""Where a layer's weights lie in a checkpoint, and how tensor ranks divide them."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class RMSNorm:
    module: str  # the weight's name, without `.weight`
    width: int
    eps: float


@dataclass(frozen=True)
class Projection:
    """A stored linear module, or a rectangle of one."""

    module: str
    shape: tuple[int, int]  # of the whole stored weight
    rows: range  # the outputs that are ours
    columns: range  # and the inputs
    bias: bool

    @classmethod
    def whole(cls, module: str, outputs: int, inputs: int, bias: bool = False) -> "Projection":
        return cls(module, (outputs, inputs), range(outputs), range(inputs), bias)

    @property
    def weight_count(self) -> int:
        return len(self.rows) * len(self.columns)

    def with_outputs(self, units: range, unit_size: int = 1) -> "Projection":
        return replace(self, rows=self.rows[units.start * unit_size : units.stop * unit_size])

    def with_inputs(self, units: range, unit_size: int = 1) -> "Projection":
        """The results of all such parts are summed, so only the first keeps the bias."""
        columns = self.columns[units.start * unit_size : units.stop * unit_size]
        return replace(self, columns=columns, bias=self.bias and units.start == 0)


def portion(count: int, rank: int, ranks: int) -> range:
    """Rank 0's is never the smaller, so a KV pool that fits there fits on every rank."""
    size, extra = divmod(count, ranks)
    start = rank * size + min(rank, extra)
    return range(start, start + size + (rank < extra))
