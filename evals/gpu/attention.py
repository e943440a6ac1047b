"""Tree attention beside torch's two ways of masking."""

import random

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import FlexKernelOptions, create_block_mask, flex_attention

from draftwood.evals.gpu.clock import kernel_s
from draftwood.evals.gpu.random_model import Case
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import AttentionSpec, Kernels
from draftwood.verify_kernels.reference import visible


def attention_s(kernels: Kernels, spec: AttentionSpec, case: Case, repeats: int) -> tuple[float, float, float]:
    """Ours, masked SDPA and FlexAttention. Only ours also applies RoPE, stores the keys and looks up pages."""
    device, (sequences, rows, context) = kernels.device, case

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=kernels.dtype)

    pages = random.Random(0).sample(range(case.pages), case.pages)
    cache, batch = kernels.kv_cache(1, case.pages, spec.kv_heads, spec.head_dim), Batch.of(case.trees(pages), device)
    cache.data.normal_()
    attend, qkv = cache.attention(0, spec), noise(sequences * rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)

    seen = visible(batch, slice(rows), spec)  # every sequence has the same tree
    q = noise(sequences, spec.heads, rows, spec.head_dim)
    k, v = noise(2, sequences, spec.kv_heads, context + rows, spec.head_dim)
    padded = F.pad(seen, (0, 128, 0, 128))  # FlexAttention's tiles may ask about places past the end
    blocks = create_block_mask(lambda _b, _h, i, j: padded[i, j], None, None, rows, context + rows, device=device)

    def flex() -> object:
        # Its decoding kernel cannot hold a larger tree's group.
        options: FlexKernelOptions = {"FORCE_USE_FLEX_ATTENTION": rows > 16}
        return flex_attention(q, k, v, block_mask=blocks, enable_gqa=True, kernel_options=options)

    return (
        kernel_s(lambda: attend(qkv, batch), device, repeats),
        kernel_s(lambda: F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True), device, repeats),
        kernel_s(torch.compile(flex, dynamic=False) if device.type == "cuda" else flex, device, repeats),
    )
