"""The parts that a block is built from.

Each has a frozen config, which holds its settings and the names of its weights and knows how tensor ranks share it.
Loading a config gives a `Layer`.
"""

from dataclasses import dataclass
from typing import Protocol

from draftwood.verify_kernels.interface import Attention, AttentionSpec, GatedDeltaSpec, Recurrence, RowOp, Sublayer


class Memory(Protocol):
    """Where mixers keep what they know of earlier tokens."""

    def attention(self, layer: int, spec: AttentionSpec) -> Attention: ...

    def gated_delta(self, spec: GatedDeltaSpec) -> Recurrence: ...


class Layer(Protocol):
    """A mixer or a feed-forward part, with its weights on the device."""

    def bind(self, memory: Memory, index: int) -> Sublayer:
        """Its operations, as part of the block with that index."""


@dataclass
class RowLayer:
    """A feed-forward part."""

    project: RowOp
    out: RowOp
    post_norm: RowOp | None = None

    def bind(self, memory: Memory, index: int) -> Sublayer:
        return Sublayer(self.project, None, self.out, self.post_norm)
