"""What a model is made of. A family builds one from a config, and nothing else knows which family that was."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from draftwood.spec.models.layers.attention import AttentionConfig
from draftwood.spec.models.layers.mlp import MLPConfig
from draftwood.spec.models.layers.weights import RMSNorm


class BlockConfig(NamedTuple):
    mixer: AttentionConfig
    feed_forward: MLPConfig


@dataclass(frozen=True, kw_only=True)
class Architecture:
    embedding: str  # the module's name
    blocks: tuple[BlockConfig, ...]
    norm: RMSNorm
    lm_head: str
    tied: bool  # then a checkpoint may hold only one of `embedding` and `lm_head`
    vocab_size: int
    max_positions: int
    dtype: torch.dtype

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def hidden_size(self) -> int:
        return self.norm.width

    @property
    def kv_shape(self) -> tuple[int, int]:
        """The KV heads and their size, which all layers share."""
        [shape] = {(block.mixer.kv_heads, block.mixer.head_dim) for block in self.blocks}
        return shape

    @property
    def shortest_window(self) -> int:
        """A tree must be shallower than this."""
        return min(block.mixer.window or self.max_positions for block in self.blocks)

    @property
    def block_weight_count(self) -> int:
        return sum(part.weight_count for block in self.blocks for part in block)

    def shard(self, rank: int, ranks: int) -> "Architecture":
        """One tensor rank's part, as a narrower model."""
        blocks = (BlockConfig(mixer.shard(rank, ranks), mlp.shard(rank, ranks)) for mixer, mlp in self.blocks)
        return replace(self, blocks=tuple(blocks))
