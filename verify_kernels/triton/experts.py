"""A mixture of experts. Grids depend on shapes alone, so a CUDA graph can replay it for any routing.

A route is one row's use of one expert, and is numbered `rank * rows + row`. A product's programs each take one tile of
one expert's routes, so a busy expert is spread over the card, and one that no row wakes is never read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.verify_kernels.interface import ExpertsSpec, Linear, LoraMapping, Loras
from draftwood.verify_kernels.triton.device import DeviceProperties
from draftwood.verify_kernels.triton.lora import StackedLoras
from draftwood.verify_kernels.triton.quantized import BLOCK, Packed, decoding, weight_tile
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
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, SCHEME: tl.constexpr, NATIVE: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    every = tl.arange(0, WIDTH)
    tiles = (tl.load(counts + every, every < EXPERTS, 0) + ROWS - 1) // ROWS
    before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32))
    if expert < EXPERTS:
        column, count = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), tl.load(counts + expert)
        output, blocks = expert.to(tl.int64) * outputs + tl.minimum(column, outputs - 1), (inputs + BLOCK - 1) // BLOCK
        place = (tl.program_id(0) - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)[None, :]
        route = tl.load(lists + expert * rows + place, place < count, 0)
        own = x + (route % x_rows).to(tl.int64) * inputs
        # The weights are the left operand: it is the one that tensor cores can take from registers.
        y = tl.full([OUTPUTS, ROWS], 0, tl.float32)
        step: tl.constexpr = BLOCK // 2 if SCHEME == "none" and ROWS > 32 else BLOCK  # so that more stages fit
        for block in range((inputs + step - 1) // step):
            k = block * step + tl.arange(0, step)
            b = tl.load(own + k[:, None], (place < count) & (k < inputs)[:, None], 0.0)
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
        at = route.to(tl.int64) * outputs + column[:, None]
        tl.store(out + at, y, (place < count) & (column < outputs)[:, None])


class StackedLinear(NamedTuple):
    """One layer of every expert, end to end by their outputs."""

    codes: Tensor
    scales: Tensor | None
    bias: Tensor | None
    outputs: int  # of each
    scheme: str
    loras: StackedLoras | None = None


def stacked(layers: Sequence[tuple[Tensor | Packed, Tensor | None]], scheme: str) -> StackedLinear:
    """From each expert's stored weight and bias."""
    parts = [weight if isinstance(weight, Packed) else (weight,) for weight, _ in layers]
    codes, *scales = map(torch.cat, zip(*parts, strict=True))
    biases = [bias for _, bias in layers if bias is not None]
    bias = torch.cat(biases).to(codes.device, torch.float32) if biases else None
    return StackedLinear(codes, scales[0] if scales else None, bias, len(codes) // len(layers), scheme)


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


def choose_tile(gpu: DeviceProperties, rows: int, routes_each: float, itemsize: int) -> Tile:
    """Few rows are limited by reading weights, which narrow tiles spread best. Hopper's wgmma needs 64 outputs."""
    if rows <= 64 and routes_each <= 16:
        return Tile(16, 32, 4, gpu.stages(BLOCK.value * (16 + 32) * itemsize))
    if routes_each <= 32 or itemsize > 2:
        return Tile(32, 64, 4, gpu.stages(BLOCK.value * (32 + 64) * itemsize))
    return Tile(128 if gpu.wgmma else 64, 128, 8, min(4, gpu.shared_bytes >> 15))  # a stage takes up to 32 KB


@dataclass
class TritonExperts:
    gpu: DeviceProperties
    dtype: torch.dtype
    spec: ExpertsSpec
    router: Linear
    gate_up: StackedLinear
    down: StackedLinear
    tile: Tile | None = None  # in place of the usual choice, to time it

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        x = x.to(self.dtype).contiguous()
        weights, lists, counts, chosen = self.route(x)
        inner = x.new_empty(len(weights), self.gate_up.outputs // 2)
        gates = self.product(self.gate_up, x, lists, counts, None)
        self.update(self.gate_up, x, gates, chosen, None)
        finish(self.gpu, gates[None], None, inner, self.spec.activation, adds=False)
        results = self.product(self.down, inner, lists, counts, weights)
        self.update(self.down, inner, results, chosen, weights)
        out = torch.empty_like(x, dtype=torch.float32) if add_to is None else add_to
        finish(self.gpu, results.view(-1, *x.shape), None, out, None, adds=add_to is not None)
        return out

    def add_loras(self, mapping: LoraMapping, gate_ups: Sequence[Loras], downs: Sequence[Loras]) -> None:
        def adapted(layer: StackedLinear, each: Sequence[Loras]) -> StackedLinear:
            loras = {at * len(each) + expert: parts for expert, own in enumerate(each) for at, parts in own.items()}
            place = layer.outputs, self.dtype, layer.codes.device, len(each)
            return layer._replace(loras=StackedLoras.of(self.gpu, mapping, loras, *place)) if loras else layer

        self.gate_up, self.down = adapted(self.gate_up, gate_ups), adapted(self.down, downs)

    def update(self, layer: StackedLinear, x: Tensor, out: Tensor, chosen: Tensor, weights: Tensor | None) -> None:
        """Each route takes its row's adapter of its expert."""
        if layer.loras and (ids := layer.loras.mapping.ids) is not None:
            pairs = torch.add(chosen.view(-1, len(ids)), ids, alpha=self.spec.routed + self.spec.shared)
            layer.loras.add(x, out, pairs.flatten(), weights)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each route's weight, each expert's routes and their number, and each route's expert."""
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
        return weights, lists, counts, chosen

    def product(self, layer: StackedLinear, x: Tensor, lists: Tensor, counts: Tensor, weights: Tensor | None) -> Tensor:
        """[routes, outputs]. `x` has a row for each route, or one for all the routes of a row."""
        gpu, spec, (experts, rows) = self.gpu, self.spec, lists.shape
        out = x.new_empty(rows * (spec.top_k + spec.shared), layer.outputs, dtype=torch.float32)
        tile = self.tile or choose_tile(gpu, rows, len(out) / experts, x.itemsize)
        outputs = max(tile.outputs, 32 * gpu.widen)
        most_tiles = (len(out) + min(experts, len(out)) * (tile.rows - 1)) // tile.rows  # each expert's last is short
        # Left alone, NVIDIA's assembler spills from a narrow tile so that one more program fits on a processor.
        registers = {"maxnreg": 128} if gpu.wgmma and tile.rows == 16 and x.itemsize == 2 else {}
        gpu.launch(
            _expert_product, (most_tiles, triton.cdiv(layer.outputs, outputs)),
            x, layer.codes, layer.scales, layer.bias, weights, out, lists, counts, rows, *x.shape, layer.outputs,
            EXPERTS=experts, WIDTH=triton.next_power_of_2(experts), **decoding(gpu, layer.scheme),
            ROWS=tile.rows, OUTPUTS=outputs, num_warps=tile.warps, num_stages=tile.stages, **registers,
        )  # fmt: skip
        return out
