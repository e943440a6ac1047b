"""Products of 8-bit weights and 8-bit activations, for steps so large that arithmetic is the limit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.verify_kernels.triton.device import DeviceProperties
from draftwood.verify_kernels.triton.fp8 import FP8_MAX, to_fp8
from draftwood.verify_kernels.triton.quantized import BLOCK, Packed

GROUP_TILES = tl.constexpr(8)  # row tiles that run together, and so share their weights in the card's cache


def has_w8a8(gpu: DeviceProperties, scheme: str) -> bool:
    return scheme == "int8" or (scheme == "fp8" and gpu.native_fp8)


@triton.jit(do_not_specialize=["rows"])
def _round_inputs(
    x: tl.tensor, codes: tl.tensor, steps: tl.tensor, rows: tl.tensor, inputs: tl.tensor,
    FP8: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each block of each row has its own step, so an outlier coarsens only its neighbours."""
    row, block = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    k = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * inputs + k, (row < rows) & (k < inputs), 0.0).to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(values), 1), 1e-30)[:, None] / (FP8_MAX if FP8 else 127.0)
    rounded = to_fp8(values / step) if FP8 else tl.floor(values / step + 0.5).to(tl.int8)
    tl.store(codes + row * tl.num_programs(1) * BLOCK + k, rounded, row < rows)
    tl.store(steps + block * rows + row, step, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _w8a8_product(
    x: tl.tensor, steps: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor,
    rows: tl.tensor, blocks: tl.tensor, outputs: tl.tensor, FP8: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    first_row = (tl.program_id(2) * GROUP_TILES + tl.program_id(0)).to(tl.int64) * TILE
    if first_row >= rows:
        return
    row, column = first_row + tl.arange(0, TILE), tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    own_row, output = tl.minimum(row, rows - 1), tl.minimum(column, outputs - 1)
    y, k = tl.full([TILE, TILE], 0, tl.float32), tl.arange(0, BLOCK)
    for block in range(blocks):
        a = tl.load(x + (own_row[:, None] * blocks + block) * BLOCK + k[None, :])
        b = tl.load(codes + (output[None, :] * blocks + block) * BLOCK + k[:, None])
        if FP8:
            part = tl.dot(a.to(tl.float8e4nv, bitcast=True), b.to(tl.float8e4nv, bitcast=True))
        else:
            part = tl.dot(a, b, out_dtype=tl.int32).to(tl.float32)
        y += part * tl.load(steps + block * rows + own_row)[:, None]
    y *= tl.load(scales + output)[None, :]
    tl.store(out + row[:, None] * outputs + column[None, :], y, (row < rows)[:, None] & (column < outputs)[None, :])


def w8a8_product(gpu: DeviceProperties, x: Tensor, weight: Packed, scheme: str) -> Tensor:
    """[1, rows, outputs]"""
    (rows, inputs), (outputs, padded), fp8 = x.shape, weight.codes.shape, scheme == "fp8"
    blocks, tile, rounded_rows = padded // BLOCK.value, 128 * min(gpu.widen, 4), 16 * gpu.widen
    codes, steps = x.new_empty(rows, padded, dtype=torch.int8), x.new_empty(blocks, rows, dtype=torch.float32)
    grid = triton.cdiv(rows, rounded_rows), blocks
    gpu.launch(_round_inputs, grid, x, codes, steps, rows, inputs, FP8=fp8, ROWS=rounded_rows)
    out, row_tiles = x.new_empty(1, rows, outputs), triton.cdiv(rows, tile)
    gpu.launch(
        _w8a8_product,
        (min(row_tiles, GROUP_TILES.value), triton.cdiv(outputs, tile), triton.cdiv(row_tiles, GROUP_TILES.value)),
        codes, steps, *weight, out, rows, blocks, outputs,
        FP8=fp8, TILE=tile, num_warps=8, num_stages=gpu.stages(2 * tile * BLOCK.value),
    )  # fmt: skip
    return out
