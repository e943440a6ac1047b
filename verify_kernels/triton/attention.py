"""Tree attention over paged keys and values.

A tile holds a few rows of one sequence with all the query heads of one KV head, so a key is read once for the lot.
Long trunks are split between programs, and a second launch joins them. The grid depends on shapes alone, so a CUDA
graph can replay it for any tree and context. A tile decides from the batch's real lengths how many programs work on it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.verify_kernels.batch import MAX_TREE_ROWS, PAGE_TOKENS, Batch
from draftwood.verify_kernels.interface import AttentionSpec
from draftwood.verify_kernels.triton.device import DeviceProperties
from draftwood.verify_kernels.triton.fp8 import FP8_MAX, as_float16
from draftwood.verify_kernels.triton.rope import rotate_and_store

PAGE, BITS = tl.constexpr(PAGE_TOKENS), tl.constexpr(MAX_TREE_ROWS)
NOTHING = tl.constexpr(-3e38)  # the log of the total of a split that saw no key
TREE_KEYS = tl.constexpr(32)  # in a tile with a tree mask, which takes many registers
MOST_SPLITS = 32
PROMPT_ROWS = 256  # a step of so many is mostly prompts, whose rows fill taller tiles


@triton.jit
def _absorb(
    query: tl.tuple, state: tl.tuple, head: tl.tuple, key: tl.tensor, read: tl.tensor, seen: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, SLOT: tl.constexpr, FP8: tl.constexpr, NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One step of online softmax, in base 2. Only keys that some row sees are `read`: the others may hold NaN.

    An fp8 cache is multiplied in float16, to which it converts in pairs. No scale touches its values: a key's goes on
    its score, and a value's on its weight, which `top` then keeps within float16's range.
    """
    q, score_scale = query
    top, total, mixed = state
    cache, scales, pages = head
    slot = tl.load(pages + key // PAGE, read, 0) * PAGE + key % PAGE
    d = tl.arange(0, q.shape[1])[None, :]
    at, live = cache + slot[:, None] * SLOT + d, read[:, None] & (d < DIM)
    k, v = tl.load(at, live, 0), tl.load(at + KV_HEADS * DIM, live, 0)
    if FP8:
        k, v = as_float16(k, NATIVE), as_float16(v, NATIVE)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * score_scale[:, None]
    if FP8:
        value_scales = tl.load(scales + slot * (SLOT // 4) + KV_HEADS, read, 1.0)[None, :]
        value_tops = tl.maximum(value_scales * FP8_MAX, 1e-30)  # start-up rehearses on blank pages
        scores = scores * tl.load(scales + slot * (SLOT // 4), read, 0.0)[None, :] + tl.log2(value_tops)
    scores = tl.where(seen, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(q.dtype), v, mixed * kept[:, None], input_precision="ieee")
    return new_top, total * kept + tl.sum(weights * (1 / value_tops) if FP8 else weights, 1), mixed


@triton.jit(
    do_not_specialize=["sequences", "programs", "most_pages", "window", "late_window", "first_key"],
    do_not_specialize_on_alignment=["trunks", "branches", "positions", "row_starts", "pages"],
)
def _attend(
    queries: tl.tensor, cache: tl.tensor, scales: tl.tensor, out: tl.tensor, parts: tl.tensor, log_totals: tl.tensor,
    sinks: tl.tensor,
    trunks: tl.tensor, branches: tl.tensor, positions: tl.tensor, row_starts: tl.tensor, pages: tl.tensor,
    sequences: tl.tensor, programs: tl.tensor, most_pages: tl.tensor,
    window: tl.tensor, late_window: tl.tensor, first_key: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SLOT: tl.constexpr, NATIVE: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = LANES // GROUP
    FP8: tl.constexpr = scales is not None
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)

    # Sequence s owns the tiles from row_starts[s] // ROWS + s, which is always enough of them.
    sequence, all_keys = -1, 0  # that the batch's tiles read for one head
    for first in range(0, sequences, 128):
        s = first + tl.arange(0, 128)
        starts = tl.load(row_starts + s, s < sequences, 0).to(tl.int32)
        sequence += tl.sum(((s < sequences) & (starts // ROWS + s <= tile)).to(tl.int32))
        sizes = tl.load(row_starts + s + 1, s < sequences, 0).to(tl.int32) - starts
        lengths = tl.minimum(tl.load(trunks + starts, sizes > 0, 0).to(tl.int32), window)
        all_keys += tl.sum((sizes + ROWS - 1) // ROWS * lengths)
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    start += (tile - sequence - start // ROWS) * ROWS
    if start >= end:
        return

    lane, d = tl.arange(0, LANES), tl.arange(0, WIDTH)[None, :]
    live = (lane < ROWS * GROUP) & (start + lane // GROUP < end)
    row = tl.where(live, start + lane // GROUP, start)  # spare lanes repeat the first row, and store nothing
    unit = (row * KV_HEADS + kv_head) * GROUP + lane % GROUP
    trunk, branch = tl.load(trunks + row).to(tl.int32), tl.load(branches + row)
    own_window = tl.where(trunk > window, late_window, window)
    oldest = tl.maximum(tl.load(positions + row).to(tl.int32) - own_window + 1, first_key)

    # Keys below every row's trunk need no tree mask. They are split so that `programs` share the batch's keys evenly.
    low, shared = tl.min(oldest), tl.min(trunk)
    length = tl.maximum(shared - low, 1)
    used = tl.minimum(tl.cdiv(length, tl.maximum(all_keys // programs, 2 * KEYS)), splits)
    share, part = tl.cdiv(length, used * KEYS) * KEYS, unit * splits + split
    if (splits > 1) & ((split >= used) | (used == 1)):
        tl.store(log_totals + part, NOTHING, live)
    if split >= used:
        return

    q = tl.load(queries + unit[:, None] * DIM + d, d < DIM, 0.0)
    score_scale = tl.full([LANES], 1.4426950408889634 / DIM**0.5, tl.float32)
    if FP8:
        size = tl.maximum(tl.max(tl.abs(q), 1).to(tl.float32), 1e-30)
        q, score_scale = (q / size[:, None]).to(tl.float16), score_scale * size * (1.0 if NATIVE else 256.0)
    query = (q, score_scale)
    head = (cache + kv_head * DIM, scales + kv_head if FP8 else cache, pages + sequence * most_pages)
    state = (tl.full([LANES], -1e38, tl.float32), tl.full([LANES], 0, tl.float32), tl.full(q.shape, 0, tl.float32))
    if sinks is not None:  # the first split starts as if it had seen that key
        sink = tl.load(sinks + kv_head * GROUP + lane % GROUP) * 1.4426950408889634
        state = (tl.where(split == 0, sink, state[0]), tl.where(split == 0, 1.0, state[1]), state[2])

    high = tl.minimum(shared, low + (split + 1) * share)
    for first in range(low + split * share, high, KEYS):
        key = first + tl.arange(0, KEYS)
        seen = (key < high)[None, :] & (key[None, :] >= oldest[:, None])
        state = _absorb(query, state, head, key, key < high, seen, KV_HEADS, DIM, SLOT, FP8, NATIVE)

    if split == used - 1:  # its share is the shortest
        last = tl.max(trunk + (tl.log2(branch.to(tl.uint64).to(tl.float32)) + 0.5).to(tl.int32))  # or one more
        for first in tl.range(shared, last + 1, TREE_KEYS, num_stages=1):
            key = first + tl.arange(0, TREE_KEYS)
            bit = key[None, :] - trunk[:, None]
            on_branch = (bit < BITS) & ((branch[:, None] >> (bit & (BITS - 1))) & 1 != 0)
            seen = tl.where(bit < 0, key[None, :] >= oldest[:, None], on_branch)
            read = tl.max(seen.to(tl.int32), 0) != 0
            state = _absorb(query, state, head, key, read, seen, KV_HEADS, DIM, SLOT, FP8, NATIVE)

    top, total, mixed = state
    saw_keys, total = total > 0, tl.maximum(total, 1e-30)
    if FP8:
        mixed *= (1.0 if NATIVE else 256.0) / FP8_MAX
    if used == 1:
        tl.store(out + unit[:, None] * DIM + d, mixed / total[:, None], live[:, None] & (d < DIM))
    else:
        tl.store(parts + part[:, None] * DIM + d, mixed / total[:, None], (live & saw_keys)[:, None] & (d < DIM))
        tl.store(log_totals + part, tl.where(saw_keys, top + tl.log2(total), NOTHING), live)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["row_end"])
def _join(
    parts: tl.tensor, log_totals: tl.tensor, out: tl.tensor, row_end: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, UNITS: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[:, None]
    split, d = tl.arange(0, SPLITS)[None, :], tl.arange(0, WIDTH)[None, :]
    real = unit < tl.load(row_end) * HEADS
    part = unit * splits + split
    log_total = tl.load(log_totals + part, real & (split < splits), NOTHING)
    weights, live = tl.exp2(log_total - tl.max(log_total, 1)[:, None]), log_total > NOTHING
    was_split = tl.max(log_total, 1) > NOTHING
    values = tl.load(parts + part[:, :, None] * DIM + d[:, None, :], live[:, :, None] & (d < DIM)[:, None, :], 0.0)
    mixed = tl.sum(values * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + unit * DIM + d, mixed, was_split[:, None] & (d < DIM))


@dataclass
class TritonAttention:
    gpu: DeviceProperties
    dtype: torch.dtype
    spec: AttentionSpec
    cache: Tensor  # [slots, slot]
    scales: Tensor | None  # [slots, 2 kv_heads], inside the slots of an fp8 cache

    def store(self, kv: Tensor, batch: Batch) -> None:
        no_queries = kv.new_empty(1, dtype=self.dtype)
        rotate_and_store(self.gpu, kv, no_queries, self.cache, self.scales, batch, self.spec)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        if not self.spec.output_gate:
            return self.attend(qkv, batch)
        width = self.spec.heads * self.spec.head_dim
        return self.attend(qkv[:, :-width], batch).mul_(qkv[:, -width:].sigmoid())

    def attend(self, qkv: Tensor, batch: Batch) -> Tensor:
        """Rows past the last sequence's are padding. They come back as their own queries, which are finite."""
        gpu, spec, rows, sequences = self.gpu, self.spec, len(qkv), len(batch.pages)
        # A program reads its queries before it writes their results, and no other needs them by then.
        out = qkv.new_empty(rows, spec.heads * spec.head_dim, dtype=self.dtype)
        rotate_and_store(gpu, qkv, out, self.cache, self.scales, batch, spec)

        group, width = spec.heads // spec.kv_heads, max(16, triton.next_power_of_2(spec.head_dim))
        lanes = 16 if rows * group <= 16 * sequences else max(64, triton.next_power_of_2(group))
        prompts = rows >= PROMPT_ROWS and rows * group >= 32 * sequences
        if prompts and width * self.dtype.itemsize <= 256 and gpu.shared_bytes >= 128 << 10:
            lanes = max(lanes, 128)
        keys = max(16, min(64, (16 << 10) // (width * self.dtype.itemsize)))
        # Looking up pages takes up half of the stages. Wide tiles get fewer, so that two fit on a processor.
        stages = 2 if gpu.shared_bytes <= 64 << 10 else 5 if lanes == 16 else 3
        whole_tiles = rows // (lanes // group)
        busy = max(whole_tiles, sequences) * spec.kv_heads
        # Spare programs end at once. They are there for a long context among short ones.
        splits = max(1, min(8 * gpu.processors // busy, triton.cdiv(batch.most_keys, 2 * keys), MOST_SPLITS))
        units = rows * spec.heads
        parts = qkv.new_empty(units * splits if splits > 1 else 1, spec.head_dim, dtype=torch.float32)
        log_totals = parts.new_empty(len(parts))
        gpu.launch(
            _attend, (whole_tiles + sequences, spec.kv_heads, splits),
            out, self.cache, self.scales, out, parts, log_totals, spec.sinks,
            batch.trunks, batch.branches, batch.positions, batch.row_starts, batch.pages,
            sequences, triton.cdiv(2 * gpu.processors, spec.kv_heads), batch.pages.stride(0),
            *spec.windows, spec.first_key,
            GROUP=group, KV_HEADS=spec.kv_heads, DIM=spec.head_dim, SLOT=self.cache.shape[1],
            NATIVE=gpu.native_fp8 and self.scales is not None, LANES=lanes, KEYS=keys, WIDTH=width,
            num_stages=stages, num_warps=8 if lanes >= 128 else 4,
        )  # fmt: skip
        if splits > 1:
            gpu.launch(
                _join, (triton.cdiv(units, gpu.widen),), parts, log_totals, out, batch.row_starts[-1:], splits,
                HEADS=spec.heads, DIM=spec.head_dim, UNITS=gpu.widen, SPLITS=MOST_SPLITS, WIDTH=width,
            )  # fmt: skip
        return out
