"""Rank 0's model. To the engine it is an ordinary one, and whatever it is asked to do, the other ranks do too."""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from draftwood.spec.config import EngineConfig
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.layers.loader import caching_weights
from draftwood.spec.models.layers.lora import LoraAdapter
from draftwood.spec.models.model import LoraIds, Tokens
from draftwood.spec.parallel.ranks import Ranks, rank_configs
from draftwood.spec.parallel.shard import Shard, ShardModel, check_ranks
from draftwood.verify_kernels.backends import load_kernels
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import Attention, AttentionSpec, KVCache


@dataclass
class MirroredCache:
    own: KVCache
    ranks: Ranks
    data: Tensor

    def attention(self, layer: int, spec: AttentionSpec) -> Attention:
        return self.own.attention(layer, spec)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.ranks.order("move", sources, targets)
        self.own.move(sources, targets)


class LeaderModel(ShardModel):
    """The controller decides by the clock, so ranks that each ran an engine would soon disagree. Only this one does."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, dtype: torch.dtype, max_len: int) -> None:
        check_ranks(checkpoint, config.tensor_parallel_size)
        own, *others = rank_configs(config, config.tensor_parallel_size)
        kernels, self.ranks = load_kernels(own.backend, own.device, dtype, own.threads), Ranks("tensor rank")
        self.close = weakref.finalize(self, self.ranks.close)
        try:
            for rank, other in enumerate(others, 1):
                self.ranks.start(Shard.of(checkpoint, rank, config.tensor_parallel_size), other, dtype, max_len)
            with caching_weights(kernels):
                shard = Shard.of(checkpoint, 0, config.tensor_parallel_size)
                super().__init__(shard, kernels, max_len, config.quantize)
            self.ranks.join("nccl" if kernels.device.type == "cuda" else "gloo")
        except BaseException:
            self.close()
            raise
        self.checkpoint = checkpoint  # drafts are made for the whole model

    def add_loras(self, adapters: Sequence[LoraAdapter]) -> None:
        super().add_loras(adapters)  # first, since only this rank can report one that does not fit
        self.ranks.order("add_loras", adapters)

    def allocate(self, pages: int, kv_dtype: str = "auto", state_slots: int = 1) -> None:
        self.ranks.order("allocate", pages, kv_dtype)
        super().allocate(pages, kv_dtype)
        self.caches = [MirroredCache(self.cache, self.ranks, self.cache.data)]

    def __call__(
        self, tokens: Tokens, batch: Batch, aux_layers: Collection[int] = (), lora_ids: LoraIds = None
    ) -> tuple[Tensor, dict[int, Tensor]]:
        if batch.sequences:  # or it lies on the device alone, and the ranks are replaying its graph
            self.ranks.order("forward", batch.sequences, lora_ids)
        self.use_loras(lora_ids)
        dist.broadcast(self.embed(tokens), 0)
        return super().__call__(tokens, batch, aux_layers, lora_ids)
