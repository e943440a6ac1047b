"""One adapter's update to a linear layer, laid out as `native/lora.h` reads it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.verify_kernels.interface import LoraWeights

HALF_PANEL, TILE_RANKS = 16, 4


class PackedLora(NamedTuple):
    a: Tensor  # [rank, inputs], both padded
    b: Tensor  # [panels, window, 2, HALF_PANEL, ranks in a word]: only the ranks that each half of a panel reads
    windows: Tensor  # [panels * 2, 2]: the first of those words, and the bits of the half's scale


def pack_lora(parts: Sequence[LoraWeights], outputs: int, gated: bool, dtype: torch.dtype) -> PackedLora:
    """`outputs` counts a gated layer's gates alone. In int8, each rank of A and each half panel of B has a scale."""
    a = torch.cat([part.a.float() for part in parts])
    a = F.pad(a, (0, -a.shape[1] % (2 * HALF_PANEL), 0, -len(a) % TILE_RANKS))
    b, rank = torch.zeros((1 + gated) * outputs, len(a)), 0
    for _, own, first in parts:
        b[first : first + len(own), rank : rank + own.shape[1]] = own
        rank += own.shape[1]
    if dtype == torch.int8:
        a, steps = rounded(a)
        b *= steps
    # A gated panel is half gates, and half the up projections that they multiply.
    b = F.pad(b.view(1 + gated, outputs, -1), (0, 0, 0, -outputs % (HALF_PANEL if gated else 2 * HALF_PANEL)))
    word = 2 if dtype == torch.int8 else 1
    words = len(a) // word
    halves = b.view(1 + gated, -1, HALF_PANEL, words, word).permute(1, 0, 3, 2, 4).flatten(0, 1).flatten(2)
    read = halves.any(2).int()
    firsts, ends, scales = read.argmax(1), words - read.flip(1).argmax(1), read.amax(1).float()
    window = max(int(((ends - firsts) * scales).max()), 1)
    firsts = firsts.clamp(max=words - window)
    halves = halves[torch.arange(len(halves))[:, None], firsts[:, None] + torch.arange(window)].flatten(1)
    if dtype == torch.int8:
        halves, steps = rounded(halves)
        scales *= steps
    windows = torch.stack([firsts.int(), scales.view(torch.int32)], 1)
    return PackedLora(a.to(dtype), halves.view(-1, 2, window, HALF_PANEL, word).transpose(1, 2).to(dtype), windows)


def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers up to 127, and each row's step."""
    steps = rows.abs().amax(1) / 127
    return (rows / steps.clamp(min=1e-30)[:, None]).round(), steps
