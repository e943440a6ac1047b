import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from draftwood.verify_kernels.batch import Batch, Rows, slot_of
from draftwood.verify_kernels.cpu.backend import CpuKernels
from draftwood.verify_kernels.interface import AttentionSpec, Norm
from draftwood.verify_kernels.reference import ReferenceKernels

PAGES = 48
CASES = {  # heads, kv_heads, head_dim, options, each sequence's (context, tree rows)
    "ragged": (6, 2, 64, {}, [(0, 1), (37, 9), (16, 3)]),
    "widest tree": (2, 1, 16, {}, [(31, 64)]),
    "odd head": (7, 1, 80, {}, [(70, 5)]),
    "window": (2, 2, 32, {"window": 24}, [(90, 7), (5, 2)]),
    "draft": (2, 1, 32, {"first_key": 1}, [(1, 4), (33, 6)]),
    "late window": (2, 1, 32, {"window": 40, "late_window": 20}, [(90, 7), (40, 5), (41, 3)]),
    "no rope": (4, 2, 32, {"rotates": False}, [(40, 6)]),
    "normed": (4, 2, 128, {"normed": True}, [(20, 6)]),
}


def make_spec(heads, kv_heads, head_dim, normed=False, rotates=True, **options):
    angles = torch.outer(torch.arange(400.0), 100 ** -torch.linspace(0, 1, head_dim // 2))
    q_norm, k_norm = (Norm(torch.randn(head_dim), 1e-6) if normed else None for _ in range(2))
    rope = torch.cat([angles.cos(), angles.sin()], 1) if rotates else None
    return AttentionSpec(heads, kv_heads, head_dim, rope, q_norm=q_norm, k_norm=k_norm, **options)


def random_branches(rng, rows):
    branches = [1]
    for row in range(1, rows):
        branches.append(rng.choice(branches[-3:] if rows < 20 else branches) | 1 << row)
    return branches


def open_cache(kernels, spec, kv_dtype="auto"):
    """Layer 1 of a cache whose every slot starts as NaN."""
    cache = kernels.kv_cache(2, PAGES, spec.kv_heads, spec.head_dim, kv_dtype)
    cache.data.view(torch.uint8).fill_(255)
    norms = {name: getattr(spec, name) for name in ("q_norm", "k_norm")}
    norms = {name: norm._replace(weight=norm.weight.to(kernels.device)) for name, norm in norms.items() if norm}
    rope = None if spec.rope is None else spec.rope.to(kernels.device)
    return cache, cache.attention(1, replace(spec, rope=rope, **norms))


def attend(kernels, name, kv_dtype="auto", scale=1.0):
    """Prompts, then trees, on shuffled pages."""
    heads, kv_heads, head_dim, options, sequences = CASES[name]
    torch.manual_seed(1)
    rng, spec = random.Random(0), make_spec(heads, kv_heads, head_dim, **options)
    pages, first = rng.sample(range(PAGES), PAGES), spec.first_key
    tables = [pages[8 * i : 8 * i + 8] for i in range(len(sequences))]
    prompts = [Rows.chain(t, first, n - first) for t, (n, _) in zip(tables, sequences, strict=True) if n > first]
    trees = [Rows(t, [n] * rows, random_branches(rng, rows)) for t, (n, rows) in zip(tables, sequences, strict=True)]
    _, attention = open_cache(kernels, spec, kv_dtype)
    outputs = []
    for rows in (prompts, trees):
        batch = Batch.of(rows, kernels.device)
        qkv = torch.randn(len(batch.slots), (heads + 2 * kv_heads) * head_dim) * scale
        outputs.append(attention(qkv.to(kernels.device), batch).cpu())
    return torch.cat(outputs)


@pytest.mark.parametrize("name", CASES)
def test_attention_matches_the_reference(kernels, name):
    assert_close(attend(kernels, name), attend(ReferenceKernels(), name), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("scale", [0.0, 1e-15, 1e3, 1e12])
def test_attention_holds_on_extreme_values(kernels, scale):
    expected = attend(ReferenceKernels(), "ragged", scale=scale)
    assert_close(attend(kernels, "ragged", scale=scale), expected, atol=1e-4 * scale, rtol=1e-4)


NARROW = [(torch.bfloat16, "auto", 4e-3), (torch.float16, "auto", 5e-4), (torch.float32, "int8", 1.2e-2)]
NARROW += [(torch.float32, "int16", 1e-3)]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "kv_dtype", "most"), NARROW)
def test_a_narrow_cache_is_as_close_as_its_bits_allow(isa, name, dtype, kv_dtype, most):
    got, expected = attend(CpuKernels(dtype, 1, isa), name, kv_dtype), attend(ReferenceKernels(), name)
    assert (got - expected).norm() < most * expected.norm()


@pytest.mark.parametrize(("dtype", "kv_dtype"), [case[:2] for case in NARROW])
@pytest.mark.parametrize("scale", [0.0, 1e-15, 1e12])
def test_a_narrow_cache_stays_finite(isa, dtype, kv_dtype, scale):
    assert attend(CpuKernels(dtype, 1, isa), "ragged", kv_dtype, scale).isfinite().all()


@pytest.mark.parametrize(("dtype", "kv_dtype"), [(torch.float32, "auto"), *(case[:2] for case in NARROW)])
@pytest.mark.parametrize("seed", range(4))
def test_a_node_has_the_bits_of_plain_decoding_down_its_path(isa, dtype, kv_dtype, seed):
    rng, kernels = random.Random(seed), CpuKernels(dtype, 2, isa)
    spec, context = make_spec(6, 2, 48, window=rng.choice([None, 40])), rng.randrange(1, 150)
    branches, pages = random_branches(rng, 19), rng.sample(range(PAGES), 12)
    qkv, (_, attention) = torch.randn(context + 19, 480) * 2, open_cache(kernels, spec, kv_dtype)
    prompt = attention(qkv[:context], Batch.of([Rows.chain(pages, 0, context)], kernels.device))
    tree = attention(qkv[context:], Batch.of([Rows(pages, [context] * 19, branches)], kernels.device))
    kernels.native.set_threads(1)
    path = [context + row for row in range(19) if branches[-1] >> row & 1]
    _, attention = open_cache(kernels, spec, kv_dtype)
    for position, row in enumerate([*range(context), *path]):
        alone = attention(qkv[row : row + 1], Batch.of([Rows.chain(pages, position, 1)], kernels.device))
        assert torch.equal(alone[0], prompt[row] if row < context else tree[row - context])


def test_stored_and_moved_keys_are_seen_in_their_new_place(kernels):
    spec, pages, kv, qkv = make_spec(4, 2, 32), [5, 2, 7], torch.randn(20, 128), torch.randn(1, 256)

    def run(kernels):
        cache, attention = open_cache(kernels, spec)
        attention.store(kv.to(kernels.device), Batch.of([Rows.chain(pages, 0, 20)], kernels.device))
        cache.move([slot_of(pages, key) for key in (15, 16, 19)], [slot_of(pages, key) for key in (14, 15, 16)])
        return attention(qkv.to(kernels.device), Batch.of([Rows.chain(pages, 17, 1)], kernels.device)).cpu()

    assert_close(run(kernels), run(ReferenceKernels()), atol=2e-5, rtol=2e-5)
