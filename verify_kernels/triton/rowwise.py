"""The small steps on either side of a matrix product: the norm before it; the bias, gate and residual after it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.verify_kernels.interface import SILU, Activation, Norm
from draftwood.verify_kernels.triton.device import DeviceProperties


@triton.jit(do_not_specialize=["rows", "parts"])
def _norm(
    x: tl.tensor, products: tl.tensor, weight: tl.tensor, out: tl.tensor,
    rows: tl.tensor, width: tl.tensor, parts: tl.tensor, eps: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    live = (row < rows) & (column < width)
    values = tl.load(x + row * width + column, live, 0.0).to(tl.float32)
    if products is not None:
        for part in range(parts):
            values += tl.load(products + (part * rows + row) * width + column, live, 0.0).to(tl.float32)
        tl.debug_barrier()  # in a narrow model several threads hold one value, and all must have read it
        tl.store(x + row * width + column, values, live)
    scale = tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None]
    tl.store(out + row * width + column, values * scale * tl.load(weight + column, column < width, 0.0), live)


def rms_norm(
    gpu: DeviceProperties, x: Tensor, norm: Norm, dtype: torch.dtype, products: Tensor | None = None
) -> Tensor:
    """Any `products`, of [parts, rows, width], are first added to `x` in place."""
    (rows, width), out = x.shape, x.new_empty(x.shape, dtype=dtype)
    gpu.launch(
        _norm, (triton.cdiv(rows, gpu.widen),),
        x.contiguous(), products, norm.weight, out, rows, width, 0 if products is None else len(products), norm.eps,
        ROWS=gpu.widen, WIDTH=triton.next_power_of_2(width), num_warps=8,
    )  # fmt: skip
    return out


@dataclass
class TritonNorm:
    gpu: DeviceProperties
    dtype: torch.dtype
    norm: Norm

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        if add_to is None:
            return rms_norm(self.gpu, x, self.norm, self.dtype)
        return add_to.add_(rms_norm(self.gpu, x, self.norm, torch.float32))


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if LIMIT < 1e30:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    z = gate * (SLOPE + CUBIC * gate * gate)
    return gate / (1 + tl.exp(tl.minimum(-z, 80.0))) * (up + UP_OFFSET)


def constants(activation: Activation) -> dict[str, float]:
    return {name.upper(): value for name, value in activation._asdict().items()}


@triton.jit(do_not_specialize=["rows", "parts", "adds"])
def _finish(
    products: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, width: tl.tensor, parts: tl.tensor, adds: tl.tensor,
    GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < width)
    y = tl.full([ROWS, COLUMNS], 0, tl.float32)
    up = y
    for part in range(parts):
        at = products + (part * rows + row) * (2 * width if GATED else width) + column
        y += tl.load(at, live, 0.0).to(tl.float32)
        if GATED:
            up += tl.load(at + width, live, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, column < width, 0.0)
        if GATED:
            up += tl.load(bias + width + column, column < width, 0.0)
    if GATED:
        y = activate(y, up, SLOPE, CUBIC, LIMIT, UP_OFFSET)
    if adds:
        y += tl.load(out + row * width + column, live, 0.0).to(tl.float32)
    tl.store(out + row * width + column, y, live)


def finish(
    gpu: DeviceProperties,
    products: Tensor,
    bias: Tensor | None,
    out: Tensor,
    activation: Activation | None,
    *,
    adds: bool,
) -> None:
    """Sum products of [parts, rows, outputs], add the bias, apply the gate, and store to or add to `out`."""
    rows, width = out.shape
    grid = (triton.cdiv(rows, gpu.widen), triton.cdiv(width, 1024))
    sizes = (rows, width, len(products), int(adds))
    gate = {"GATED": activation is not None, **constants(activation or SILU)}
    gpu.launch(_finish, grid, products, bias, out, *sizes, **gate, ROWS=gpu.widen, COLUMNS=1024)
