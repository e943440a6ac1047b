"""The parts that a block is built from.

Each has a frozen config, which holds its settings and the names of its weights and knows how tensor ranks share it.
Loading a config gives a `Layer`.
"""

from typing import Protocol

from draftwood.verify_kernels.interface import KVCache, Sublayer


class Layer(Protocol):
    """A mixer or a feed-forward part, with its weights on the device."""

    def bind(self, cache: KVCache, index: int) -> Sublayer:
        """Its operations, as part of the block with that index."""
