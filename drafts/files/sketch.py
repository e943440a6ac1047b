"""Knowing a model again in a quantised GGUF file, where rounding has changed the signs that a fingerprint hashes.

Such a file keeps the norms as they were, so those must be equal. A few weights of the embedding must be as near as
the rounding allows.
"""

import hashlib
import re

import torch

from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.verify_kernels.codes import Blocks, widened

SAMPLED_WEIGHTS = 128
SKETCH = re.compile(rf"\w+( -?\d+(\.\d+)?(e[-+]\d+)?){{{1 + SAMPLED_WEIGHTS}}}")
ERROR_STEPS = 10  # GGUF's types are off by 2 or 3 parts in 2 ** bits, and by 6 beside outliers such as SmolLM3's


def sketch(target: Checkpoint) -> str:
    """A digest of the norms, the embedding's bits a weight (0 for floats), and some of its weights."""
    base, shape = target.base, target.base.architecture
    names = (mixer.norm.weight for mixer, _ in shape.blocks if mixer.norm)
    norms = [base.last_norm(), *(base.tensor(name).float() for name in names if name)]
    digest = hashlib.sha256(torch.cat(norms).bfloat16().view(torch.uint8).numpy().tobytes()).hexdigest()[:16]
    table, places = base.token_table(), torch.arange(SAMPLED_WEIGHTS)
    weights = widened(table[places * len(table) // SAMPLED_WEIGHTS])[places, places * 37 % shape.hidden_size]
    numbers = [table.bits if isinstance(table, Blocks) else 0, *weights.tolist()]
    return " ".join([digest, *(f"{number:.4g}" for number in numbers)])


def is_rounded_copy(known: object, target: Checkpoint) -> bool:
    """Whether the target is the model of the sketch `known`, where one of the two at least is quantised."""
    if not (isinstance(known, str) and SKETCH.fullmatch(known) and target.architecture.blocks):
        return False
    (norms, *theirs), (own_norms, *ours) = known.split(), sketch(target).split()
    numbers = torch.tensor([list(map(float, theirs)), list(map(float, ours))])
    bits, weights = numbers[:, 0], numbers[:, 1:]
    allowed = ERROR_STEPS * (-bits[bits > 0]).exp2().sum() * weights[0].norm()
    return norms == own_norms and bool((weights[0] - weights[1]).norm() < allowed)
