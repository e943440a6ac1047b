"""Adapters' updates to a product, in two launches as in Punica: shrink the rows by A, then expand them by B.

A program takes the rows of one adapter within one tile, which it finds from the rows' ids. So nothing is sorted, and
grids depend on shapes alone, which lets a CUDA graph replay them for any mix of adapters.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.verify_kernels.interface import LoraMapping, Loras
from draftwood.verify_kernels.triton.device import DeviceProperties

FEW_ROWS = 256  # up to here a launch is bound by latency, so its work is spread over many programs
MOST_SPLITS, SPLIT_INPUTS, TILE_RANKS = 8, 512, 32


@triton.jit
def tile_adapters(
    ids: tl.tensor, places: tl.tensor, row: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's place in the stacks or -1; for the first row of each adapter, its number in the tile; their count."""
    place = tl.load(places + tl.load(ids + row, row < rows, 0))
    twins = (place[:, None] == place[None, :]) & (row[None, :] < row[:, None])
    leads = ((place >= 0) & (tl.max(twins.to(tl.int32), 1) == 0)).to(tl.int32)
    return place, tl.cumsum(leads, 0) * leads - 1, tl.sum(leads)


@triton.jit(do_not_specialize=["rows", "x_rows", "lanes"])
def _lora_shrink(
    x: tl.tensor, a: tl.tensor, out: tl.tensor, ids: tl.tensor, places: tl.tensor, ranks: tl.tensor,
    rows: tl.tensor, x_rows: tl.tensor, lanes: tl.tensor, inputs: tl.tensor, width: tl.tensor, padded: tl.tensor,
    ROWS: tl.constexpr, RANKS: tl.constexpr, INPUTS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row, split = tl.program_id(0) // lanes * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    place, number, count = tile_adapters(ids, places, row, rows)
    rank, steps = tl.program_id(2) * RANKS + tl.arange(0, RANKS)[None, :], tl.cdiv(inputs, SPLITS * INPUTS)
    sources = x + (row % x_rows).to(tl.int64)[:, None] * inputs
    for nth in range(tl.program_id(0) % lanes, count, lanes):
        own = tl.max(tl.where(number == nth, place, 0))
        if tl.program_id(2) * RANKS % padded < tl.load(ranks + own):
            live, weights = (place == own)[:, None], a + (own.to(tl.int64) * width + rank) * inputs
            y = tl.full([ROWS, RANKS], 0, tl.float32)
            for step in range(steps):
                k = (split * steps + step) * INPUTS + tl.arange(0, INPUTS)
                left = tl.load(sources + k[None, :], live & (k < inputs)[None, :], 0.0)
                y = tl.dot(left, tl.load(weights + k[:, None], (k < inputs)[:, None], 0.0), y, input_precision="ieee")
            tl.store(out + (split * rows + row[:, None]) * width + rank, y, live)


@triton.jit(do_not_specialize=["rows", "lanes"])
def _lora_expand(
    shrunk: tl.tensor, b: tl.tensor, out: tl.tensor, ids: tl.tensor, places: tl.tensor, ranks: tl.tensor,
    parts: tl.tensor, row_weights: tl.tensor,
    rows: tl.tensor, lanes: tl.tensor, outputs: tl.tensor, width: tl.tensor, padded: tl.tensor,
    ROWS: tl.constexpr, RANKS: tl.constexpr, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // lanes * ROWS + tl.arange(0, ROWS)
    place, number, count = tile_adapters(ids, places, row, rows)
    column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    real, part = (column < outputs)[None, :], tl.load(parts + tl.minimum(column, outputs - 1))
    for nth in range(tl.program_id(0) % lanes, count, lanes):
        own = tl.max(tl.where(number == nth, place, 0))
        live, weights = (place == own)[:, None], b + (own.to(tl.int64) * outputs + column[None, :]) * padded
        y = tl.full([ROWS, OUTPUTS], 0, tl.float32)
        for each in range(tl.min(part), tl.max(part) + 1):
            for block in range(tl.cdiv(tl.load(ranks + own), RANKS)):
                rank, left = block * RANKS + tl.arange(0, RANKS), tl.full([ROWS, RANKS], 0, tl.float32)
                for split in tl.static_range(SPLITS):
                    left += tl.load(shrunk + (split * rows + row[:, None]) * width + each * padded + rank, live, 0.0)
                right = tl.load(weights + rank[:, None], real & (part == each)[None, :], 0.0)
                y = tl.dot(left.to(right.dtype), right, y, input_precision="ieee")
        if row_weights is not None:
            y *= tl.load(row_weights + row[:, None], live, 0.0)
        at = out + row.to(tl.int64)[:, None] * outputs + column[None, :]
        tl.store(at, tl.load(at, live & real, 0.0).to(tl.float32) + y, live & real)


@dataclass
class StackedLoras:
    """One layer's, of every adapter that changes it, with ranks padded to the largest."""

    gpu: DeviceProperties
    mapping: LoraMapping
    a: Tensor  # [places, parts * padded, inputs]
    b: Tensor  # [places, outputs, padded]
    places: Tensor  # [ids], or -1 for one that leaves the layer alone, as 0 does
    ranks: Tensor  # [places]
    parts: Tensor  # [outputs], the part of a joined layer that each belongs to

    @classmethod
    def of(
        cls,
        gpu: DeviceProperties,
        mapping: LoraMapping,
        loras: Loras,
        outputs: int,
        dtype: torch.dtype,
        device: torch.device,
        experts: int = 1,
    ) -> "StackedLoras":
        """With experts, `loras` goes by `id * experts + expert`."""
        firsts = sorted({part.first_output for parts in loras.values() for part in parts})
        ranks = [max(len(part.a) for part in parts) for parts in loras.values()]
        tile = min(max(triton.next_power_of_2(max(ranks)), 16), TILE_RANKS)
        padded, inputs = triton.cdiv(max(ranks), tile) * tile, next(iter(loras.values()))[0].a.shape[1]
        a = torch.zeros(len(loras), len(firsts), padded, inputs, dtype=dtype, device=device)
        b, places = a.new_zeros(len(loras), outputs, padded), torch.full([(mapping.count + 1) * experts], -1)
        for place, (index, parts) in enumerate(loras.items()):
            places[index] = place
            for own_a, own_b, first in parts:
                a[place, firsts.index(first), : len(own_a)] = own_a
                b[place, first : first + len(own_b), : len(own_a)] = own_b
        part_of = torch.bucketize(torch.arange(outputs), torch.tensor(firsts[1:], dtype=torch.int64), right=True)
        tensors = a.flatten(1, 2), b, places.int(), torch.tensor(ranks).int(), part_of.int()
        return cls(gpu, mapping, *(tensor.to(device) for tensor in tensors))

    def add(self, x: Tensor, out: Tensor, ids: Tensor, row_weights: Tensor | None = None) -> None:
        """Adds to `out`, of [rows, outputs]. Where `x` has fewer rows, they repeat."""
        assert out.is_contiguous()
        gpu, (rows, outputs), (adapters, width, inputs), padded = self.gpu, out.shape, self.a.shape, self.b.shape[2]
        # A lane takes every so many of a tile's adapters. A prompt's tile nearly always has one.
        height, lanes, splits = 64, 1, 1
        if rows <= FEW_ROWS:
            height, lanes, splits = 16, min(adapters, rows, 16), min(triton.cdiv(inputs, SPLIT_INPUTS), MOST_SPLITS)
        ranks, programs = min(padded, TILE_RANKS), triton.cdiv(rows, height) * lanes
        shrunk, tables = x.new_empty(splits, rows, width, dtype=torch.float32), (ids, self.places, self.ranks)
        tile = {"ROWS": height, "RANKS": ranks, "SPLITS": splits}
        side = 256 // x.itemsize * min(gpu.widen, 4)
        gpu.launch(
            _lora_shrink, (programs, splits, width // ranks),
            x.contiguous(), self.a, shrunk, *tables, rows, len(x), lanes, inputs, width, padded,
            **tile, INPUTS=side, num_stages=gpu.stages(256 * (height + ranks)),
        )  # fmt: skip
        gpu.launch(
            _lora_expand, (programs, triton.cdiv(outputs, side)),
            shrunk, self.b, out, *tables, self.parts, row_weights, rows, lanes, outputs, width, padded,
            **tile, OUTPUTS=side, num_stages=1, num_warps=8,
        )  # fmt: skip
