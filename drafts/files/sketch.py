"""Knowing a model again in a quantised GGUF file, where rounding has changed the signs that a fingerprint hashes.

Such a file keeps the norms as they were, so those must be equal. A few weights of the embedding must be as near as
the rounding allows.
"""

import hashlib
from typing import Any

import torch

from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.verify_kernels.codes import Blocks, widened

SAMPLED_WEIGHTS = 128
ERROR_STEPS = 4  # GGUF's types are off by 1.6 to 2.5 parts in 2 ** bits


def sketch(target: Checkpoint) -> dict[str, Any]:
    base, shape = target.base, target.base.architecture
    norms = [base.last_norm(), *(base.tensor(name).float() for mixer, _ in shape.blocks if (name := mixer.norm.weight))]
    digest = hashlib.sha256(torch.cat(norms).bfloat16().view(torch.uint8).numpy().tobytes()).hexdigest()[:16]
    table, places = base.token_table(), torch.arange(SAMPLED_WEIGHTS)
    weights = widened(table[places * len(table) // SAMPLED_WEIGHTS])[places, places * 37 % shape.hidden_size]
    return {
        "norms": digest,
        "embedding": " ".join(f"{weight:.4g}" for weight in weights.tolist()),
        "quantized_bits": table.bits if isinstance(table, Blocks) else None,
    }


def may_be_rounded(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two sketches are of one model, of which one at least is a quantised copy."""
    bits = [own["quantized_bits"] for own in (one, other)]
    if not any(bits) or one["norms"] != other["norms"]:
        return False
    first, second = (torch.tensor(list(map(float, own["embedding"].split()))) for own in (one, other))
    return bool((first - second).norm() <= ERROR_STEPS * sum(2.0**-own for own in bits if own) * first.norm())
