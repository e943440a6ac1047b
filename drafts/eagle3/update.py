"""A head stored as an update: its changes to a shipped head, its parent, rounded until they fit a given size.

The tensors are int8 with scales, as in any head. But they use few of the 256 values, so they are deflated.
"""

import zlib
from bisect import bisect_left
from dataclasses import replace

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from draftwood.drafts.eagle3 import difference
from draftwood.drafts.eagle3.config import Eagle3Checkpoint
from draftwood.drafts.files.weights_file import from_int8
from draftwood.spec.errors import UserError

ERRORS = [0.01 * 1.04**n for n in range(106)]  # that rounding may add, as shares of each change's norm: up to 0.6
NEGLIGIBLE = 1e-3  # of a change's largest singular value
MOST_BYTES = 2**31  # once inflated


def pack(head: Eagle3Checkpoint, parent: Eagle3Checkpoint, most_bytes: float) -> Tensor:
    places = parent.vocabulary.argsort()[head.vocabulary]
    exact = {"vocabulary_skips": (places.diff(prepend=torch.tensor([-1])) - 1).int()}  # mostly zeros
    exact |= {name: weight for name, weight in head.weights.items() if weight.dim() == 1}
    factored = {}
    for name in head.weights.keys() - exact.keys():
        if (change := head.weights[name] - parent.weights[name]).any():
            columns = change.square().mean(0).sqrt().clamp(min=1e-20)  # those of `fc` differ a thousandfold
            left, values, right = torch.linalg.svd(change / columns, full_matrices=False)
            rank = int((values > NEGLIGIBLE * values[0]).sum())
            factored[name] = left[:, :rank], values[:rank], right[:rank], columns

    def packed(error: float) -> bytes:
        tensors = dict(exact)
        for name, (left, values, right, columns) in factored.items():
            # Rounding by `step` adds step² / 12 for each number. Weak directions get coarser steps, and so fewer bits.
            step = error * values.norm() * (12 / (left.numel() + right.numel())) ** 0.5
            tensors |= _rounded(f"{name}.left", left, torch.ones(len(left)), step / values, values)
            tensors |= _rounded(f"{name}.right", right, step / values, torch.ones_like(columns), columns)
        deflater = zlib.compressobj(strategy=zlib.Z_RLE)  # longer matches are chance, and cost more than they save
        return deflater.compress(save(tensors)) + deflater.flush()

    fitting = bisect_left(ERRORS, True, key=lambda error: len(packed(error)) <= most_bytes)
    if fitting == len(ERRORS):
        raise UserError(f"the changes need {len(packed(ERRORS[-1])) / 1e6:.2g} MB or more; raise update_mb")
    return torch.frombuffer(bytearray(packed(ERRORS[fitting])), dtype=torch.uint8)


def _rounded(name: str, matrix: Tensor, row_steps: Tensor, column_steps: Tensor, gains: Tensor) -> dict[str, Tensor]:
    """`matrix * gains`, as `from_int8` reads it."""
    row_steps = torch.maximum(row_steps, (matrix / column_steps).abs().amax(1) / 127).clamp(min=1e-20)[:, None]
    values = (matrix / column_steps / row_steps).round().to(torch.int8).contiguous()
    return {name: values, f"{name}.group_scale": row_steps, f"{name}.column_scale": column_steps * gains}


def unpack(packed: Tensor, parent: Eagle3Checkpoint) -> Eagle3Checkpoint:
    try:
        stored = from_int8(load(zlib.decompressobj().decompress(packed.numpy().tobytes(), MOST_BYTES)))
    except (zlib.error, SafetensorError):
        raise ValueError("its changes are damaged") from None
    vocabulary = parent.vocabulary[(stored.pop("vocabulary_skips") + 1).cumsum(0) - 1]
    return replace(parent, weights=difference.add(stored, parent.weights), vocabulary=vocabulary)
