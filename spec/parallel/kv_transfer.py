"""Prompts computed by one engine and continued by another, as requests and outputs. This does not import torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftwood.spec.outputs import Output
from draftwood.spec.scheduling.request import Request

PageData = NDArray[np.uint8]  # [layers, pages, bytes]


class KVPayload(NamedTuple):
    """The whole pages of a prompt, from its start."""

    layout: str  # bytes mean the same to two engines only if this is the same
    parts: list[PageData]  # each tensor rank's share of the target's, then each drafter's


@dataclass(frozen=True, kw_only=True)
class Export(Request):
    """Compute the prompt, and finish with an `Exported`."""

    max_tokens: int = 0


@dataclass
class Exported(Output):
    payload: KVPayload | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Import(Request):
    """Put the prompt's pages in the prefix cache. The output's `cached_tokens` is how many tokens that added."""

    payload: KVPayload = field(repr=False)
    max_tokens: int = 0
