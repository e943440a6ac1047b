"""The layers that Llama lacks, and adapters, in decoding steps and on a prompt."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from draftwood.evals.gpu.clock import kernel_s, read_rate
from draftwood.evals.gpu.random_model import Case, RandomCheckpoint, random_lora, random_weight
from draftwood.evals.gpu.workload import Workload
from draftwood.evals.results import Record
from draftwood.evals.selftest.roofline import QUANTISED_BITS
from draftwood.spec.models.model import Model
from draftwood.verify_kernels.batch import MAX_TREE_ROWS, Batch, upload
from draftwood.verify_kernels.interface import ExpertsSpec, ExpertWeights, GatedDeltaSpec, Kernels, Norm
from draftwood.verify_kernels.triton.experts import TritonExperts

ADAPTERS, RANK = 8, 16


def experts_layer(kernels: Kernels, work: Workload) -> TritonExperts:
    (routed, chosen, hidden, inner), weight = work.experts, partial(random_weight, device=kernels.device)
    router = kernels.linear(weight("router", (routed, hidden)), fp32_output=True)
    shapes = (2 * inner, hidden), (hidden, inner)
    experts = (ExpertWeights(*(weight(str(expert), shape) for shape in shapes)) for expert in range(routed))
    layer = kernels.experts(ExpertsSpec(routed, chosen, renormalize=True), router, experts, work.quantize)
    assert isinstance(layer, TritonExperts)
    return layer


@torch.inference_mode()
def experts_rows(kernels: Kernels, work: Workload) -> Iterator[Record]:
    (_, chosen, hidden, inner), device = work.experts, kernels.device
    layer, rate = experts_layer(kernels, work), read_rate(kernels, work.bandwidth_bytes)
    weights, weight_bytes = 3 * inner * hidden, QUANTISED_BITS.get(work.quantize, 8 * kernels.dtype.itemsize) / 8
    for rows in (sequences * each for sequences, each in work.layer_rows):
        x = torch.randn(rows, hidden, device=device, dtype=kernels.dtype)
        seconds = kernel_s(partial(layer, x), device, work.repeats)
        floor_s = len(layer.router(x).topk(chosen).indices.unique()) * weights * weight_bytes / rate
        speed = {"over_floor": seconds / floor_s, "TFLOP/s": 2 * rows * chosen * weights / seconds / 1e12}
        yield {"rows": rows, "us": 1e6 * seconds, "floor_us": 1e6 * floor_s, **speed}


def gated_delta_step(
    kernels: Kernels, work: Workload, sequences: int, rows: int, **changes: object
) -> Callable[[], None]:
    """`changes` are to the layer's own settings."""
    (key_heads, heads, key_dim, value_dim), device = work.gated_delta, kernels.device
    conv = torch.randn(4, 2 * key_heads * key_dim + heads * value_dim, device=device) / 2
    rates, bias, gain = (torch.rand(size, device=device) for size in (heads, heads, value_dim))
    spec = GatedDeltaSpec(key_heads, heads, key_dim, value_dim, conv, rates, bias, Norm(gain, 1e-6))
    layer, case = kernels.gated_delta(spec, sequences), Case(sequences, rows, work.prompt.context)
    vars(layer).update(changes)
    trees = [tree._replace(state_slot=slot) for slot, tree in enumerate(case.trees(range(case.pages)))]
    batch, paths = Batch.of(trees, device), upload([tree.branches[-1] for tree in trees], device)
    x = torch.randn(sequences * rows, spec.inputs, device=device, dtype=kernels.dtype)

    def step() -> None:
        layer(x, batch)
        if rows <= MAX_TREE_ROWS:
            layer.commit(batch, paths)

    return step


@torch.inference_mode()
def gated_delta_rows(kernels: Kernels, work: Workload) -> Iterator[Record]:
    for sequences, rows in work.layer_rows:
        seconds = kernel_s(gated_delta_step(kernels, work, sequences, rows), kernels.device, work.repeats)
        yield {"sequences": sequences, "rows": rows, "us": 1e6 * seconds, "us/row": 1e6 * seconds / (sequences * rows)}


@torch.inference_mode()
def lora_rows(kernels: Kernels, work: Workload) -> Iterator[Record]:
    checkpoint = RandomCheckpoint.shaped(work.model | {"num_hidden_layers": 1, "vocab_size": 256}, kernels.device)
    cases = [Case(*size, 0) for size in work.lora_rows]
    base, adapted = (Model(checkpoint, kernels, max(case.rows for case in cases), work.quantize) for _ in range(2))
    adapted.add_loras([random_lora(1 + at, checkpoint.architecture, RANK, kernels.device) for at in range(ADAPTERS)])
    for model in (base, adapted):
        model.allocate(max(case.pages for case in cases))
    for case in cases:
        batch, rows = Batch.of(case.trees(range(case.pages)), kernels.device), case.sequences * case.rows
        adapted.use_loras([row // case.rows % ADAPTERS + 1 for row in range(rows)])
        x = torch.randn(rows, checkpoint.architecture.hidden_size, device=kernels.device)
        base_s, own_s = (kernel_s(partial(m.stack, x, x, batch), kernels.device, work.repeats) for m in (base, adapted))
        times = {"us": 1e6 * own_s, "base_us": 1e6 * base_s, "ratio": own_s / base_s}
        yield {"sequences": case.sequences, "rows": case.rows, "adapters": min(case.sequences, ADAPTERS), **times}
