"""What a model is made of. A family builds one from a config, and nothing else knows which family that was."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch

from draftwood.spec.models.layers import RowLayer
from draftwood.spec.models.layers.attention import AttentionConfig
from draftwood.spec.models.layers.gated_delta import GatedDeltaConfig
from draftwood.spec.models.layers.loader import WeightLoader
from draftwood.spec.models.layers.weights import Projection, RMSNorm


class FeedForwardConfig(Protocol):
    @property
    def intermediate_size(self) -> int: ...

    def weights_read(self, rows: float) -> float:
        """How many weights a pass over that many rows reads."""

    def shard(self, rank: int, ranks: int) -> "FeedForwardConfig":
        """Raises `ValueError` if ranks cannot share it."""

    def load(self, loader: WeightLoader) -> RowLayer: ...


class BlockConfig(NamedTuple):
    mixer: AttentionConfig | GatedDeltaConfig
    feed_forward: FeedForwardConfig


class MtpConfig(NamedTuple):
    """A model's own layer for multi-token prediction. A checkpoint may lack its weights."""

    token_norm: RMSNorm
    hidden_norm: RMSNorm
    fc: Projection  # over the normed embedding, then the normed hidden state
    mixer: AttentionConfig
    feed_forward: FeedForwardConfig
    norm: RMSNorm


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
    embedding_scale: float = 1.0
    logit_soft_cap: float | None = None
    mtp: MtpConfig | None = None
    renames: tuple[tuple[str, str], ...] = ()  # patterns in stored tensors' names, and what we call them
    unused: tuple[str, ...] = ()  # patterns of tensors that a checkpoint may hold, but that no pass reads
    transposed: frozenset[str] = frozenset()  # linear layers' weights that are stored as [inputs, outputs]
    model_class: Callable[..., Any] | None = None  # a subclass of `Model`, where blocks alone cannot describe the pass
    first_layer: int = 0  # the number of `blocks[0]` in the whole model

    def renamed(self, name: str) -> str:
        for pattern, ours in self.renames:
            name = re.sub(pattern, ours, name)
        return name

    @property
    def tables(self) -> tuple[str, str]:
        """The names of the embedding's weight and the output layer's."""
        return f"{self.embedding}.weight", f"{self.lm_head}.weight"

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def hidden_size(self) -> int:
        return self.norm.width

    @property
    def attentions(self) -> dict[int, AttentionConfig]:
        return {layer: mixer for layer, (mixer, _) in enumerate(self.blocks) if isinstance(mixer, AttentionConfig)}

    @property
    def is_recurrent(self) -> bool:
        return len(self.attentions) < self.layers

    @property
    def kv_layers(self) -> dict[tuple[int, int], list[int]]:
        """The layers that store keys, by their number of KV heads and the size of those."""
        layers: dict[tuple[int, int], list[int]] = {}
        for layer, mixer in self.attentions.items():
            if mixer.kv_from is None:
                layers.setdefault((mixer.kv_heads, mixer.head_dim), []).append(layer)
        return layers

    @property
    def shortest_window(self) -> int:
        """A tree must be shallower than this."""
        return min(mixer.window or self.max_positions for mixer in self.attentions.values())

    @property
    def block_weight_count(self) -> int:
        return round(self.weights_read(math.inf))

    def weights_read(self, rows: float) -> float:
        """How many of the blocks' weights a pass over that many rows reads. More rows use more experts."""
        return sum(part.weights_read(rows) for block in self.blocks for part in block)

    def shard(self, rank: int, ranks: int) -> "Architecture":
        """One tensor rank's part, as a narrower model. Only rank 0 reads every tensor, so only it accounts for them."""
        blocks = (BlockConfig(mixer.shard(rank, ranks), mlp.shard(rank, ranks)) for mixer, mlp in self.blocks)
        return replace(self, blocks=tuple(blocks), unused=(".*",) if rank else self.unused)

    def stage(self, layers: range) -> "Architecture":
        """One pipeline stage's part, as a shallower model."""
        blocks = list(self.blocks[layers.start : layers.stop])
        for at, (mixer, feed_forward) in enumerate(blocks):
            if isinstance(mixer, AttentionConfig) and mixer.kv_from is not None:
                blocks[at] = BlockConfig(replace(mixer, kv_from=mixer.kv_from - layers.start), feed_forward)
        return replace(self, blocks=tuple(blocks), first_layer=layers.start)
