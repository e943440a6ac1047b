"""The layers that Llama lacks, beside the reference. A function returns its error: 0 is a perfect match."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftwood.evals.selftest.kernels import REFERENCE, moved, random_norm, random_tree, relative_error, rope_table
from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.interface import (
    SILU,
    Activation,
    AttentionSpec,
    ExpertsSpec,
    ExpertWeights,
    GatedDeltaSpec,
    Kernels,
    LoraMapping,
    Loras,
    LoraWeights,
    Norm,
    Recurrence,
)


def norm_error(kernels: Kernels, rows: int = 13, width: int = 200) -> float:
    torch.manual_seed(0)
    norm, x, residual = random_norm(width), torch.randn(rows, width), torch.randn(rows, width)

    def run(on: Kernels) -> Tensor:
        op, placed = on.norm(Norm(norm.weight.to(on.device), norm.eps)), x.to(on.device)
        return torch.cat([op(placed).float(), op(placed, residual.to(on.device, copy=True))])

    return relative_error(run(kernels), run(REFERENCE))


def random_loras(ranks: Sequence[int], parts: Sequence[int], inputs: int) -> Loras:
    """A rank of 0 leaves the layer alone, and the adapter with the id 2 leaves its first part alone if it has more."""
    return {
        index: [
            LoraWeights(torch.randn(rank, inputs) / inputs**0.5, torch.randn(size, rank) / rank**0.5, sum(parts[:at]))
            for at, size in enumerate(parts)
        ][index == 2 and len(parts) > 1 :]
        for index, rank in enumerate(ranks, 1)
        if rank
    }


def lora_error(
    kernels: Kernels,
    rows: int,
    role: str,
    quantize: str = "none",
    ranks: Sequence[int] = (16, 3, 0, 16),
    inputs: int = 600,
) -> float:
    """Short runs of rows take each adapter or none. `role` is the layer's place in a model: qkv, gate or down."""
    torch.manual_seed(rows)
    parts = {"qkv": [136, 40, 24], "gate": [200, 200], "down": [200]}[role]
    weight, loras = (
        (torch.randn(sum(parts), inputs) / inputs**0.5).to(kernels.dtype),
        random_loras(ranks, parts, inputs),
    )
    bias, norm = torch.randn(200) if role == "qkv" else None, None if role == "down" else random_norm(inputs)
    ids = torch.randint(len(ranks) + 1, [rows]).repeat_interleave(torch.randint(1, 7, [rows]))[:rows]
    x, residual = torch.randn(rows, inputs), torch.randn(rows, 200) / 8

    def run(on: Kernels, scheme: str) -> Tensor:
        layer = on.linear(weight, bias, norm=moved(norm, on.device), gated=role == "gate", quantize=scheme)
        layer.add_loras(LoraMapping(len(ranks), ids.to(on.device)), loras)
        return layer(x.to(on.device), residual.to(on.device, copy=True) if role == "down" else None)

    return relative_error(run(kernels, quantize), run(REFERENCE, "none"))


def experts_error(
    kernels: Kernels,
    rows: int,
    shared: int = 0,
    activation: Activation = SILU,
    quantize: str = "none",
    ranks: Sequence[int] = (),
) -> float:
    """With a shared expert, the softmax is over all the others. Without, it is over the chosen, which have biases.

    `ranks` are those of adapters, as in `lora_error`.
    """
    torch.manual_seed(rows)
    spec, hidden, inner = ExpertsSpec(6, 2, not shared, shared, activation), 160, 72

    def weight(outputs: int, inputs: int) -> Tensor:
        return (torch.randn(outputs, inputs) / inputs**0.5).to(kernels.dtype)

    biases = [() if shared else (torch.randn(2 * inner), torch.randn(hidden)) for _ in range(spec.routed + shared)]
    weights = [ExpertWeights(weight(2 * inner, hidden), weight(hidden, inner), *own) for own in biases]
    router = torch.eye(spec.routed + bool(shared), hidden)  # so that no rounding changes a row's experts
    x = torch.randn(rows, hidden).to(kernels.dtype).float()
    loras = [[random_loras(ranks, *shape) for _ in weights] for shape in (([inner] * 2, hidden), ([hidden], inner))]
    ids = torch.randint(len(ranks) + 1, [rows])

    def run(on: Kernels, scheme: str) -> Tensor:
        layer = on.experts(spec, on.linear(router, fp32_output=True), weights, scheme)
        if ranks:
            layer.add_loras(LoraMapping(len(ranks), ids.to(on.device)), *loras)
        return layer(x.to(on.device))

    return relative_error(run(kernels, quantize), run(REFERENCE, "none"))


def random_gated_delta(key_heads: int, heads: int, key_dim: int, value_dim: int) -> GatedDeltaSpec:
    conv, norm = torch.randn(4, 2 * key_heads * key_dim + heads * value_dim) / 2, random_norm(value_dim)
    return GatedDeltaSpec(key_heads, heads, key_dim, value_dim, conv, torch.rand(heads), torch.randn(heads), norm)


def unused_recurrence(on: Kernels, spec: GatedDeltaSpec, slots: int) -> Recurrence:
    """Its states hold NaN, which a sequence that starts at position 0 must not read."""
    tensors = {name: getattr(spec, name).to(on.device) for name in ("conv", "decay_rates", "dt_bias")}
    norm = spec.norm._replace(weight=spec.norm.weight.to(on.device))
    layer = on.gated_delta(replace(spec, **tensors, norm=norm), slots)
    layer.states.fill_(torch.nan)
    return layer


def gated_delta_error(kernels: Kernels, trees: tuple[tuple[int, int], ...] = ((21, 12), (1, 1), (2, 5))) -> float:
    """A prompt for each (context, rows), a tree on it, and a token after each tree's last path has been committed."""
    torch.manual_seed(0)
    rng, spec = random.Random(0), random_gated_delta(2, 4, 32, 48)
    passes: list[list[Rows]] = [[], [], []]
    paths = []
    for slot, (context, rows) in enumerate(trees):
        pages, branches = range(8), random_tree(rows, rng)
        paths.append(branches[-1])
        passes[0].append(Rows.chain(pages, 0, context, slot))
        passes[1].append(Rows(pages, [context] * rows, branches, slot))
        passes[2].append(Rows.chain(pages, context + paths[-1].bit_count(), 1, slot))
    inputs = [torch.randn(sum(len(rows.trunks) for rows in batch), spec.inputs) for batch in passes]

    def run(on: Kernels) -> Tensor:
        layer = unused_recurrence(on, spec, len(trees))
        placed = ((x.to(on.device), Batch.of(rows, on.device)) for x, rows in zip(inputs, passes, strict=True))
        prompts, tree, token = placed
        results = [layer(*prompts), layer(*tree)]
        layer.commit(tree[1], torch.tensor(paths, device=on.device))
        return torch.cat([*results, layer(*token)])

    return relative_error(run(kernels), run(REFERENCE))


def delta_prompts_error(kernels: Kernels) -> float:
    """Heads of Qwen3.5's size, one slow to forget and one quick. A prompt goes on beside a new one and a tree."""
    torch.manual_seed(0)
    spec, pages = replace(random_gated_delta(1, 2, 128, 128), decay_rates=torch.tensor([0.01, 16])), range(16)
    tree = Rows(pages, [9] * 3, [1, 3, 5], 0)
    passes = (
        [Rows.chain(pages, 0, 9, 0), Rows.chain(pages, 0, 70, 1)],
        [Rows.chain(pages, 70, 130, 1), Rows.chain(pages, 0, 20, 2), tree],
        [Rows.chain(pages, start, 1, slot) for slot, start in enumerate((10, 200, 20))],
    )
    inputs = [torch.randn(sum(len(rows.trunks) for rows in batch), spec.inputs) for batch in passes]
    inputs = [x.to(kernels.dtype).float() for x in inputs]

    def run(on: Kernels) -> Tensor:
        layer, steps = unused_recurrence(on, spec, 3), zip(inputs, passes, strict=True)
        return torch.cat([layer(x.to(on.device), Batch.of(rows, on.device)) for x, rows in steps])

    return relative_error(run(kernels), run(REFERENCE))


def block_attention_error(kernels: Kernels, context: int = 70, rows: int = 8) -> float:
    """A prompt and a bidirectional block on it, with sinks and an output gate, and a layer that shares their keys."""
    torch.manual_seed(0)
    heads, kv_heads, head_dim, pages = 4, 2, 64, range(8)
    rope, sinks, scales, v_norm = (
        rope_table(128, head_dim),
        torch.randn(heads) + 2,
        torch.rand(128) + 1,
        random_norm(64),
    )
    passes = Rows.chain(pages, 0, context), Rows.chain(pages, context, rows)._replace(bidirectional=True)
    inputs = [torch.randn(len(own.trunks), 2 * (heads + kv_heads) * head_dim) for own in passes]

    def run(on: Kernels) -> Tensor:
        cache, device, results = on.kv_cache(1, len(pages), kv_heads, head_dim), on.device, []
        plain = AttentionSpec(heads, kv_heads, head_dim, rope.to(device), query_scales=scales.to(device))
        first = replace(plain, sinks=sinks.to(device), v_norm=moved(v_norm, device), output_gate=True)
        for x, own in zip(inputs, passes, strict=True):
            batch, queries = Batch.of([own], device), x[:, : heads * head_dim].contiguous().to(device)
            results.append(cache.attention(0, first)(x.to(device), batch))
            results.append(cache.attention(0, replace(plain, shares_kv=True))(queries, batch))
        return torch.cat(results)

    return relative_error(run(kernels), run(REFERENCE))
