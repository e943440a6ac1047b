"""A mixture of experts. Grids depend on shapes alone, so a CUDA graph can replay it for any routing.

A route is one row's use of one expert, and is numbered `rank * rows + row`. The programs of an expert that no row wakes
end without reading its weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.verify_kernels.interface import ExpertsSpec, Linear
from draftwood.verify_kernels.triton.device import DeviceProperties
from draftwood.verify_kernels.triton.quantized import BLOCK, Packed, weight_tile
from draftwood.verify_kernels.triton.rowwise import finish


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: tl.tensor, chosen: tl.tensor, weights: tl.tensor, rows: tl.tensor,
    ROUTED: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    own = logits + tl.minimum(row, rows - 1) * (ROUTED + 1 if SHARED else ROUTED)
    scores = tl.load(own + expert, expert < ROUTED, float("-inf"))
    left = tl.where(expert < ROUTED, tl.where(scores > -3e38, scores, -3e38), scores)  # even a row of NaN gets experts
    ranks = tl.full([ROWS, WIDTH], TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = expert == tl.argmax(left, 1, tie_break_left=True)[:, None]
        ranks, left = tl.where(best, rank, ranks), tl.where(best, float("-inf"), left)
    odds, taken = tl.exp(scores - tl.max(scores, 1)[:, None]), ranks < TOP_K
    total = tl.sum(tl.where(taken, odds, 0.0) if RENORMALIZE else odds, 1)[:, None]
    tl.store(chosen + ranks * rows + row, expert, taken & (row < rows))
    tl.store(weights + ranks * rows + row, odds / total, taken & (row < rows))
    for shared in tl.static_range(SHARED):
        tl.store(chosen + (TOP_K + shared) * rows + row, ROUTED + shared, row < rows)
        tl.store(weights + (TOP_K + shared) * rows + row, tl.sigmoid(tl.load(own + ROUTED)), row < rows)


@triton.jit(do_not_specialize=["rows", "routes"])
def _group(
    chosen: tl.tensor, lists: tl.tensor, counts: tl.tensor, rows: tl.tensor, routes: tl.tensor, ROUTES: tl.constexpr
) -> None:
    """Lists each expert's routes. It has at most one for each row."""
    expert, count = tl.program_id(0), 0
    for first in range(0, routes, ROUTES):
        route = first + tl.arange(0, ROUTES)
        own = (tl.load(chosen + route, route < routes, -1) == expert).to(tl.int32)
        tl.store(lists + expert * rows + count + tl.cumsum(own, 0) - 1, route, own != 0)
        count += tl.sum(own)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows", "x_rows"])
def _expert_product(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, route_weights: tl.tensor, out: tl.tensor,
    lists: tl.tensor, counts: tl.tensor, rows: tl.tensor, x_rows: tl.tensor, inputs: tl.tensor, outputs: tl.tensor,
    SCHEME: tl.constexpr, NATIVE: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    expert, column = tl.program_id(1), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    output, blocks = expert.to(tl.int64) * outputs + tl.minimum(column, outputs - 1), (inputs + BLOCK - 1) // BLOCK
    count = tl.load(counts + expert)
    for first in range(0, count, ROWS):
        place = first + tl.arange(0, ROWS)[None, :]
        route = tl.load(lists + expert * rows + place, place < count, 0).to(tl.int64)
        y = tl.full([OUTPUTS, ROWS], 0, tl.float32)
        for block in range(blocks):
            k = block * BLOCK + tl.arange(0, BLOCK)
            b = tl.load(x + route % x_rows * inputs + k[:, None], (place < count) & (k < inputs)[:, None], 0.0)
            if SCHEME == "none":
                a = tl.load(codes + output[:, None] * inputs + k[None, :], (k < inputs)[None, :], 0.0)
            else:
                a = weight_tile(codes, scales, output, block, blocks, b.dtype, SCHEME, NATIVE)
            y = tl.dot(a, b, y, input_precision="ieee")
        if SCHEME == "int8" or SCHEME == "fp8":
            y *= tl.load(scales + output)[:, None]
        if bias is not None:
            y += tl.load(bias + output)[:, None]
        if route_weights is not None:
            y *= tl.load(route_weights + route)
        tl.store(out + route * outputs + column[:, None], y, (place < count) & (column < outputs)[:, None])


class StackedLinear(NamedTuple):
    """One layer of every expert, end to end by their outputs."""

    codes: Tensor
    scales: Tensor | None
    bias: Tensor | None
    outputs: int  # of each
    scheme: str


def stacked(layers: Sequence[tuple[Tensor | Packed, Tensor | None]], scheme: str) -> StackedLinear:
    """From each expert's stored weight and bias."""
    parts = [weight if isinstance(weight, Packed) else (weight,) for weight, _ in layers]
    codes, *scales = map(torch.cat, zip(*parts, strict=True))
    biases = [bias for _, bias in layers if bias is not None]
    bias = torch.cat(biases).to(codes.device, torch.float32) if biases else None
    return StackedLinear(codes, scales[0] if scales else None, bias, len(codes) // len(layers), scheme)


@dataclass
class TritonExperts:
    gpu: DeviceProperties
    dtype: torch.dtype
    spec: ExpertsSpec
    router: Linear
    gate_up: StackedLinear
    down: StackedLinear

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        x = x.to(self.dtype).contiguous()
        weights, lists, counts = self.route(x)
        inner = x.new_empty(len(weights), self.gate_up.outputs // 2)
        gates = self.product(self.gate_up, x, lists, counts, None)
        finish(self.gpu, gates[None], None, inner, self.spec.activation, adds=False)
        results = self.product(self.down, inner, lists, counts, weights)
        out = torch.empty_like(x, dtype=torch.float32) if add_to is None else add_to
        finish(self.gpu, results.view(-1, *x.shape), None, out, None, adds=add_to is not None)
        return out

    def route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each route's weight, and each expert's routes and their number."""
        gpu, spec, rows = self.gpu, self.spec, len(x)
        routes, experts = rows * (spec.top_k + spec.shared), spec.routed + spec.shared
        chosen, weights = x.new_empty(routes, dtype=torch.int32), x.new_empty(routes, dtype=torch.float32)
        gpu.launch(
            _route, (triton.cdiv(rows, gpu.widen),), self.router(x), chosen, weights, rows,
            ROUTED=spec.routed, TOP_K=spec.top_k, SHARED=spec.shared, RENORMALIZE=spec.renormalize,
            ROWS=gpu.widen, WIDTH=triton.next_power_of_2(spec.routed),
        )  # fmt: skip
        lists, counts = chosen.new_empty(experts, rows), chosen.new_empty(experts)
        gpu.launch(_group, (experts,), chosen, lists, counts, rows, routes, ROUTES=1024)
        return weights, lists, counts

    def product(self, layer: StackedLinear, x: Tensor, lists: Tensor, counts: Tensor, weights: Tensor | None) -> Tensor:
        """[routes, outputs]. `x` has a row for each route, or one for all the routes of a row."""
        gpu, spec, (experts, rows) = self.gpu, self.spec, lists.shape
        out = x.new_empty(rows * (spec.top_k + spec.shared), layer.outputs, dtype=torch.float32)
        tile_rows, tile = 16 if len(out) <= 16 * experts else 64, 32 * gpu.widen
        gpu.launch(
            _expert_product, (triton.cdiv(layer.outputs, tile), experts),
            x, layer.codes, layer.scales, layer.bias, weights, out, lists, counts, rows, *x.shape, layer.outputs,
            SCHEME=layer.scheme, NATIVE=gpu.native_fp8 and layer.scheme == "fp8", ROWS=tile_rows, OUTPUTS=tile,
            num_stages=gpu.stages(BLOCK.value * (tile + tile_rows) * x.itemsize),
        )  # fmt: skip
        return out
