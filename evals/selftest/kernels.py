"""Each kernel beside the reference, on awkward sizes. A function returns its error: 0 is a perfect match."""

import math
import random
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftwood.verify_kernels.batch import PAGE_TOKENS, Batch, Rows
from draftwood.verify_kernels.interface import AttentionSpec, Kernels, Norm, SamplingMetadata
from draftwood.verify_kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()


def relative_error(got: Tensor, expected: Tensor) -> float:
    """Of the worst row. NaN counts as infinite."""
    errors = (got.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.nan_to_num(math.inf, math.inf).max())


def random_norm(width: int) -> Norm:
    return Norm(torch.rand(width) + 0.5, 1e-5)


def moved(norm: Norm | None, device: torch.device) -> Norm | None:
    return norm and Norm(norm.weight.to(device), norm.eps)


def random_tree(rows: int, rng: random.Random) -> list[int]:
    """The branches of a tree in which each node hangs from a recent one."""
    branches = [1]
    for node in range(1, rows):
        branches.append(rng.choice(branches[-4:]) | 1 << node)
    return branches


def rope_table(positions: int, head_dim: int) -> Tensor:
    angles = torch.outer(torch.arange(positions), 1e4 ** -(torch.arange(0, head_dim, 2) / head_dim))
    return torch.cat([angles.cos(), angles.sin()], 1)


def linear_error(
    kernels: Kernels, rows: int, role: str, quantize: str = "none", inputs: int = 320, outputs: int = 200
) -> float:
    """`role` is the layer's place in a model: qkv, gate, down or logits."""
    torch.manual_seed(rows)
    weight = (torch.randn(outputs * (2 if role == "gate" else 1), inputs) / inputs**0.5).to(kernels.dtype)
    bias, norm = torch.randn(outputs) if role == "qkv" else None, None if role == "down" else random_norm(inputs)
    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs) / 8

    def run(on: Kernels, scheme: str) -> Tensor:
        gated, wide = role == "gate", role == "logits"
        layer = on.linear(weight, bias, norm=moved(norm, on.device), gated=gated, quantize=scheme, fp32_output=wide)
        return layer(x.to(on.device), residual.to(on.device, copy=True) if role == "down" else None)

    return relative_error(run(kernels, quantize), run(REFERENCE, "none"))


def attention_error(
    kernels: Kernels,
    trees: tuple[tuple[int, int], ...] = ((150, 64), (1, 1), (37, 5)),
    kv_dtype: str = "auto",
    heads: tuple[int, int, int] = (6, 2, 64),
    normed: bool = False,
    rotates: bool = True,
    **options: Any,
) -> float:
    """A prompt for each (context, rows), a tree on it, and a token after each tree's last path has been committed.

    Pages are shuffled, and the slots that nothing wrote hold NaN.
    """
    torch.manual_seed(0)
    rng, (q_heads, kv_heads, head_dim) = random.Random(0), heads
    counts = [(context + rows) // PAGE_TOKENS + 1 for context, rows in trees]
    free = rng.sample(range(sum(counts)), sum(counts))
    passes: list[list[Rows]] = [[], [], []]
    sources, targets = [], []
    for count, (context, rows) in zip(counts, trees, strict=True):
        pages, branches = [free.pop() for _ in range(count)], random_tree(rows, rng)
        slots = [page * PAGE_TOKENS + offset for page in pages for offset in range(PAGE_TOKENS)][context:]
        path = [node for node in range(rows) if branches[-1] >> node & 1]
        sources += [slots[node] for node in path]
        targets += slots[: len(path)]
        passes[0].append(Rows.chain(pages, 0, context))
        passes[1].append(Rows(pages, [context] * rows, branches))
        passes[2].append(Rows.chain(pages, context + len(path), 1))
    width = (q_heads + 2 * kv_heads) * head_dim
    inputs = [torch.randn(sum(len(rows.trunks) for rows in batch), width) for batch in passes]
    rope = rope_table(max(counts) * PAGE_TOKENS, head_dim)
    spec = AttentionSpec(*heads, None, **options)
    q_norm, k_norm = (random_norm(head_dim), random_norm(head_dim)) if normed else (None, None)

    def run(on: Kernels, storage: str) -> Tensor:
        cache, device = on.kv_cache(2, sum(counts), kv_heads, head_dim, storage), on.device
        cache.data.fill_(math.nan if cache.data.is_floating_point() else -1)
        table = rope.to(device) if rotates else None
        placed = replace(spec, rope=table, q_norm=moved(q_norm, device), k_norm=moved(k_norm, device))
        attend = cache.attention(1, placed)
        prompts, tree, token = ((x.to(device), Batch.of(rows, device)) for x, rows in zip(inputs, passes, strict=True))
        results = [attend(*prompts), attend(*tree)]
        cache.move(sources, targets)
        return torch.cat([*results, attend(*token)])

    return relative_error(run(kernels, kv_dtype), run(REFERENCE, "auto"))


def sampling_error(kernels: Kernels, vocab: int = 50_003) -> float:
    """The share of draws and rankings that differ."""
    torch.manual_seed(0)
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 0.8, 0), (1.5, 0, 0.5, 0), (2, 0, 1, 0.1), (5, 3, 1, 0)]
    draws = [SamplingMetadata(*settings, seed) for settings in filters for seed in (1, 2**64 - 1)]
    logits = torch.randn(len(draws), vocab) * 3
    same = [
        kernels.sample(row.to(kernels.device), how, position) == REFERENCE.sample(row, how, position)
        for position, (row, how) in enumerate(zip(logits, draws, strict=True))
    ]
    same.append(kernels.rank(logits.to(kernels.device), 5).tokens == REFERENCE.rank(logits, 5).tokens)
    return same.count(False) / len(same)
