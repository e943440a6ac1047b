"""A weight on its way from a checkpoint to a kernel: as it was quantised there, or still in its parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

Rows = slice | list[int] | Tensor


@dataclass(frozen=True)
class Codes:
    """The weight is `(values - zeros) * scales`."""

    kind: str  # fp8, fp4 or mxfp4; int8, whose values are signed; or int2, int4 or uint8, whose values start at 0
    values: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, groups], float32
    zeros: Tensor | None  # like the scales
    group_size: int  # the inputs that share a scale. The last group may be short

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def is_mxfp4(self) -> bool:
        """Whether every 32 inputs share a power of two, as they no longer do in a slice that cuts a group."""
        return self.kind == "mxfp4" and self.group_size == 32

    def __len__(self) -> int:
        return len(self.values)

    def widened(self) -> Tensor:
        groups = torch.arange(self.shape[1]) // self.group_size
        values = self.values.float() if self.zeros is None else self.values - self.zeros[:, groups]
        return values * self.scales[:, groups]

    def __getitem__(self, index: tuple[slice | list[int], slice]) -> "Codes":
        rows, columns = index
        start, stop, _ = columns.indices(self.shape[1])
        size = self.group_size if start % self.group_size == 0 or self.scales.shape[1] == 1 else 1
        groups = torch.arange(start, stop, size) // self.group_size
        zeros = None if self.zeros is None else self.zeros[rows][:, groups]
        return Codes(self.kind, self.values[rows, columns], self.scales[rows][:, groups], zeros, size)


@dataclass(frozen=True, eq=False)
class Blocks:
    """Rows in one of GGUF's quantised types. They are decoded only when they are widened, so a few cost only a few."""

    kind: str  # such as Q4_K
    data: np.ndarray  # [outputs, bytes]
    width: int  # the weights in each of those rows
    columns: Tensor | None = None  # which of them are our inputs, if not all
    factor: Tensor | None = None  # multiplies each row, once it has those columns

    device = torch.device("cpu")

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self.width if self.columns is None else len(self.columns)])

    @property
    def bits(self) -> float:
        return 8 * self.data.shape[1] / self.width

    def __len__(self) -> int:
        return len(self.data)

    def widened(self) -> Tensor:
        from gguf import GGMLQuantizationType, dequantize

        wide = torch.from_numpy(dequantize(self.data, GGMLQuantizationType[self.kind]))
        wide = wide if self.columns is None else wide[:, self.columns]
        return wide if self.factor is None else wide * self.factor

    def __getitem__(self, index: Rows | tuple[Rows, Rows]) -> "Blocks":
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        own = replace(self, data=self.data[rows.numpy() if isinstance(rows, Tensor) else rows])
        if isinstance(columns, slice) and len(range(self.shape[1])[columns]) == self.shape[1]:
            return own
        return replace(own, columns=(torch.arange(self.width) if self.columns is None else self.columns)[columns])


Stored = Tensor | Codes | Blocks
Table = Tensor | Blocks  # a row for each token


@dataclass(frozen=True)
class Stacked:
    """Parts that follow one another by their outputs. A back end that packs each from its file saves a copy."""

    parts: Sequence[Stored]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self.parts[0].shape[1]])

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def widened(self) -> Tensor:
        return torch.cat([widened(part) for part in self.parts])


Weight = Stored | Stacked


def widened(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.widened()


def times(weight: Weight, factor: Tensor) -> Weight:
    """With each row multiplied by `factor`. Blocks stay blocks."""
    if isinstance(weight, Stacked):
        return Stacked([part for own in weight.parts for part in parts_of(times(own, factor))])
    return replace(weight, factor=factor) if isinstance(weight, Blocks) else widened(weight) * factor


def parts_of(weight: Weight) -> Sequence[Stored]:
    return weight.parts if isinstance(weight, Stacked) else [weight]


def joined(parts: Sequence[Stored]) -> Weight:
    """Stacked by their outputs. They stay codes if all are alike."""
    codes = [part for part in parts if isinstance(part, Codes)]
    if len(codes) < len(parts) or len({(c.kind, c.group_size, c.zeros is None) for c in codes}) > 1:
        return Stacked(parts)
    zeros = [part.zeros for part in codes if part.zeros is not None]
    values, scales = torch.cat([part.values for part in codes]), torch.cat([part.scales for part in codes])
    return replace(codes[0], values=values, scales=scales, zeros=torch.cat(zeros) if zeros else None)
