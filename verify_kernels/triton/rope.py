"""The q and k norms, RoPE and the write to the KV cache, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import AttentionSpec
from draftwood.verify_kernels.triton.device import DeviceProperties
from draftwood.verify_kernels.triton.fp8 import FP8_MAX, to_fp8


@triton.jit
def _head_norm(
    a: tl.tensor, b: tl.tensor, weight: tl.tensor, eps: tl.tensor, chosen: tl.tensor, d: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / DIM + eps)[:, None]
    first, second = tl.load(weight + d, d < DIM // 2, 0.0), tl.load(weight + DIM // 2 + d, d < DIM // 2, 0.0)
    return tl.where(chosen, a * scale * first, a), tl.where(chosen, b * scale * second, b)


@triton.jit(do_not_specialize=["rows", "heads"], do_not_specialize_on_alignment=["positions", "slots"])
def _rotate_and_store(
    x: tl.tensor, queries: tl.tensor, cache: tl.tensor, scales: tl.tensor,
    rope: tl.tensor, query_scales: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    q_norm: tl.tensor, q_eps: tl.tensor, k_norm: tl.tensor, k_eps: tl.tensor, v_norm: tl.tensor, v_eps: tl.tensor,
    rows: tl.tensor, heads: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, SLOT: tl.constexpr, HALF: tl.constexpr, UNITS: tl.constexpr,
) -> None:  # fmt: skip
    # A unit is one head of one row. Its halves, a and b, rotate together.
    unit, d = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[:, None], tl.arange(0, HALF)[None, :]
    row, head = unit // (heads + 2 * KV_HEADS), unit % (heads + 2 * KV_HEADS)
    live, is_query, is_value = (row < rows) & (d < DIM // 2), head < heads, head >= heads + KV_HEADS
    at = x + unit.to(tl.int64) * DIM + d
    a, b = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + DIM // 2, live, 0.0).to(tl.float32)
    if q_norm is not None:
        a, b = _head_norm(a, b, q_norm, q_eps, is_query, d, DIM)
    if k_norm is not None:
        a, b = _head_norm(a, b, k_norm, k_eps, ~is_query & ~is_value, d, DIM)
    if v_norm is not None:
        a, b = _head_norm(a, b, v_norm, v_eps, is_value, d, DIM)
    if rope is not None:
        angle = rope + tl.load(positions + row, row < rows, 0) * DIM + d
        cos, sin = tl.load(angle, live & ~is_value, 1.0), tl.load(angle + DIM // 2, live & ~is_value, 0.0)
        a, b = a * cos - b * sin, b * cos + a * sin
    if query_scales is not None:
        factor = tl.load(query_scales + tl.load(positions + row, row < rows, 0), is_query, 1.0)
        a, b = a * factor, b * factor

    at = queries + (row.to(tl.int64) * heads + head) * DIM + d
    tl.store(at, a, live & is_query)
    tl.store(at + DIM // 2, b, live & is_query)

    slot = tl.load(slots + row, row < rows, -1)
    stored = (slot >= 0) & ~is_query
    if scales is not None:
        scale = tl.maximum(tl.max(tl.maximum(tl.abs(a), tl.abs(b)), 1), 1e-30)[:, None] / FP8_MAX
        tl.store(scales + slot * (SLOT // 4) + (head - heads), scale, stored)
        a, b = to_fp8(a / scale), to_fp8(b / scale)
    at = cache + slot * SLOT + (head - heads) * DIM + d
    tl.store(at, a, live & stored)
    tl.store(at + DIM // 2, b, live & stored)


def rotate_and_store(
    gpu: DeviceProperties,
    x: Tensor,
    queries: Tensor,
    cache: Tensor,
    scales: Tensor | None,
    batch: Batch,
    spec: AttentionSpec,
) -> None:
    """`x` is [rows, any queries, then keys and values]. A row with a negative slot is padding, and stores nothing."""
    all_heads, units = x.shape[1] // spec.head_dim, 16 * gpu.widen
    kv_heads = 0 if spec.shares_kv else spec.kv_heads
    gpu.launch(
        _rotate_and_store, (triton.cdiv(len(x) * all_heads, units),),
        x.contiguous(), queries, cache, scales, spec.rope, spec.query_scales, batch.positions, batch.slots,
        *(spec.q_norm or (None, 0.0)), *(spec.k_norm or (None, 0.0)), *(spec.v_norm or (None, 0.0)),
        len(x), all_heads - 2 * kv_heads, KV_HEADS=kv_heads, DIM=spec.head_dim, SLOT=cache.shape[1],
        HALF=triton.next_power_of_2(spec.head_dim // 2), UNITS=units,
    )  # fmt: skip
