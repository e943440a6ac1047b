"""The few best logprobs of each row, in two launches. torch's softmax and `topk` would take about ten."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.verify_kernels.triton.device import DeviceProperties
from draftwood.verify_kernels.triton.sampling import INF, LOWEST

NO_KEY = tl.constexpr(-(2**63))


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts as the float does."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _highest(keys: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """[rows, LANES]: each row's COUNT highest keys, in order."""
    best, lane = tl.full([keys.shape[0], LANES], NO_KEY, tl.int64), tl.arange(0, LANES)[None, :]
    for at in range(COUNT):
        top = tl.max(keys, 1)[:, None]
        best, keys = tl.where(lane == at, top, best), tl.where(keys == top, NO_KEY, keys)
    return best


@triton.jit(do_not_specialize=["rows"])
def _block_tops(
    logits: tl.tensor, keys: tl.tensor, log_totals: tl.tensor, rows: tl.tensor, vocab: tl.tensor,
    COUNT: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A key holds a logit above its column, so that of equal logits the first wins."""
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(logits + row[:, None] * vocab + column, column < vocab, LOWEST)
    x = tl.where((x > LOWEST) & (x < INF), x, LOWEST)  # drops NaN too
    top, at = tl.max(x, 1), row * tl.num_programs(1) + tl.program_id(1)
    tl.store(log_totals + at, top + tl.log(tl.sum(tl.exp(x - top[:, None]), 1)))
    own = _flip(x.to(tl.int32, bitcast=True)).to(tl.int64) << 32 | (0x7FFFFFFF - column)
    tl.store(keys + at[:, None] * LANES + tl.arange(0, LANES)[None, :], _highest(own, COUNT, LANES))


@triton.jit(do_not_specialize=["rows", "blocks"])
def _row_tops(
    keys: tl.tensor, log_totals: tl.tensor, logprobs: tl.tensor, columns: tl.tensor, rows: tl.tensor, blocks: tl.tensor,
    COUNT: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    block, entry, lane = tl.arange(0, BLOCKS)[None, :], tl.arange(0, BLOCKS * LANES)[None, :], tl.arange(0, LANES)
    parts = tl.load(log_totals + row * blocks + block, block < blocks, -INF)
    top = tl.max(parts, 1)[:, None]
    log_total = top + tl.log(tl.sum(tl.exp(parts - top), 1))[:, None]
    best = _highest(tl.load(keys + row * blocks * LANES + entry, entry < blocks * LANES, NO_KEY), COUNT, LANES)
    logit, live = _flip((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True), lane[None, :] < COUNT
    tl.store(logprobs + row * COUNT + lane[None, :], logit - log_total, live)
    tl.store(columns + row * COUNT + lane[None, :], 0x7FFFFFFF - (best & 0x7FFFFFFF), live)


def top_logprobs(gpu: DeviceProperties, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[rows, count] logprobs and their columns, the best first. `logits` are float32, and at least `count` wide."""
    (rows, vocab), lanes = logits.shape, triton.next_power_of_2(count)
    block = min(2048 * gpu.widen, triton.next_power_of_2(vocab))
    blocks, programs = triton.cdiv(vocab, block), triton.cdiv(rows, gpu.widen)
    parts = logits.new_empty(rows, blocks, lanes, dtype=torch.int64), logits.new_empty(rows, blocks)
    out = logits.new_empty(rows, count), logits.new_empty(rows, count, dtype=torch.int64)
    tile = {"COUNT": count, "LANES": lanes, "ROWS": gpu.widen}
    gpu.launch(_block_tops, (programs, blocks), logits.contiguous(), *parts, rows, vocab, **tile, BLOCK=block)
    gpu.launch(
        _row_tops, (programs,), *parts, *out, rows, blocks, **tile, BLOCKS=triton.next_power_of_2(blocks), num_warps=1
    )
    return out
