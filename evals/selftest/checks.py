"""The list of checks, and how much error each may have."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from draftwood.evals.selftest.generation import generation_error
from draftwood.evals.selftest.kernels import attention_error, linear_error, sampling_error
from draftwood.evals.selftest.layers import (
    block_attention_error,
    delta_prompts_error,
    experts_error,
    gated_delta_error,
    lora_error,
    norm_error,
)
from draftwood.verify_kernels.interface import GELU_TANH, Activation, Kernels

ROUNDING = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
QUANTISING = {"int8": 0.02, "fp8": 0.05, "int4": 0.2}
CLAMPED = Activation(slope=1.702, limit=1.5, up_offset=1.0)
LATE_WINDOW = {"window": 140, "late_window": 70}
ROLES = {
    "qkv": "norm, product and bias",
    "gate": "norm, product and gate",
    "down": "product and residual",
    "logits": "norm and logits",
}


class Check(NamedTuple):
    name: str
    limit: float
    error: Callable[[], float]  # raises `UnsupportedError` if the back end lacks the feature


def checks(kernels: Kernels) -> Iterator[Check]:
    rounding = ROUNDING[kernels.dtype]

    def worst_linear(role: str, quantize: str = "none") -> float:
        return max(linear_error(kernels, rows, role, quantize, inputs=576) for rows in (1, 13, 70, 300))

    for role, name in ROLES.items():
        yield Check(name, rounding, partial(worst_linear, role))
    for scheme, limit in QUANTISING.items():
        yield Check(f"{scheme} weights", limit + rounding, partial(worst_linear, "down", scheme))
    attention = partial(attention_error, kernels)
    yield Check("RoPE, tree attention and commit", rounding, attention)
    yield Check("the same on a long context", rounding, partial(attention, ((1500, 3),), heads=(4, 1, 128)))
    yield Check("the same with a window and q, k norms", rounding, partial(attention, normed=True, window=70))
    yield Check("the same with no RoPE and a late window", rounding, partial(attention, rotates=False, **LATE_WINDOW))
    yield Check("int16 KV cache", 0.003 + rounding, partial(attention, kv_dtype="int16"))
    yield Check("int8 KV cache", 0.03 + rounding, partial(attention, kv_dtype="int8"))
    yield Check("fp8 KV cache", 0.09 + rounding, partial(attention, kv_dtype="fp8"))
    yield Check("sinks, gates, shared keys and blocks", rounding, partial(block_attention_error, kernels))
    yield Check("a norm by itself", rounding, partial(norm_error, kernels))
    experts = partial(experts_error, kernels)
    yield Check("experts with biases and a clamp", rounding, partial(experts, 3, activation=CLAMPED))
    yield Check("GELU experts, one of them shared", rounding, partial(experts, 70, 1, GELU_TANH))
    yield Check("int8 experts", 2 * QUANTISING["int8"] + rounding, partial(experts, 13, quantize="int8"))
    yield Check("experts on a prompt", rounding, partial(experts, 300, 1))
    yield Check("fp8 experts on a prompt", 2 * QUANTISING["fp8"] + rounding, partial(experts, 150, quantize="fp8"))
    lora = partial(lora_error, kernels)
    yield Check("adapters, several in a step", rounding, lambda: max(lora(13, "qkv"), lora(70, "gate")))
    yield Check("adapters on a prompt, beside int8", QUANTISING["int8"] + rounding, partial(lora, 300, "down", "int8"))
    yield Check("adapters of experts", rounding, partial(experts, 3, 1, ranks=(8, 16)))
    yield Check("gated delta, its trees and commit", rounding, partial(gated_delta_error, kernels))
    yield Check("gated delta on prompts", rounding, partial(delta_prompts_error, kernels))
    yield Check("sampling and ranking", 0.0, partial(sampling_error, kernels))
    yield Check("generation, drafted by a head", 8 * rounding, partial(generation_error, kernels, "head"))
    yield Check("generation, drafted by a model", 8 * rounding, partial(generation_error, kernels, "itself"))
