"""Tensor ranks under the CUDA-graph runner.

Rank 0 picks the trees on its device, so the others get their inputs and moves from there, by broadcasts that the host
only queues. NCCL needs every rank to capture and replay its collectives together, so all key their graphs alike.
"""

from typing import cast

import torch
import torch.distributed as dist

from draftwood.spec.parallel.leader import LeaderModel, MirroredCache
from draftwood.spec.parallel.shard import ShardModel
from draftwood.spec.runners.cuda_graph.graphed_model import GraphedModel
from draftwood.spec.runners.cuda_graph.input_buffers import InputBuffers, Shape
from draftwood.spec.runners.cuda_graph.tree_builder import DeviceTreeBuilder


class RankGraphs(GraphedModel):
    def forward(self, shape: Shape, aux_layers: frozenset[int]) -> None:
        dist.broadcast(self.inputs.block, 0)
        dist.broadcast(self.inputs.pages[: shape.batch_size], 0)
        super().forward(shape, aux_layers)


class LeaderGraphs(RankGraphs):
    def __init__(self, model: LeaderModel, inputs: InputBuffers, tree_builder: DeviceTreeBuilder | None) -> None:
        super().__init__(model, inputs, tree_builder)
        self.ranks, self.caches = model.ranks, [cast(MirroredCache, model.cache).own]
        self.ranks.order("open_graphs", *inputs.sizes)
        self.ranks.graphs.add(self.graphs)

    def forward(self, shape: Shape, aux_layers: frozenset[int]) -> None:
        self.ranks.order("replay", shape, aux_layers)
        super().forward(shape, aux_layers)

    def accept(self, shape: Shape) -> None:
        super().accept(shape)
        self.share_moves(shape.batch_size)

    def accept_logits(self, batch_size: int, logits: torch.Tensor) -> torch.Tensor:
        tokens = super().accept_logits(batch_size, logits)
        self.share_moves(batch_size)
        return tokens

    def share_moves(self, batch_size: int) -> None:
        self.ranks.order("move_paths", batch_size)
        dist.broadcast(self.moves, 0)

    def forget_graphs(self) -> None:
        self.ranks.order("forget_graphs")
        super().forget_graphs()


class FollowerGraphs(RankGraphs):
    def __init__(self, model: ShardModel, batch_size: int, rows: int, max_len: int) -> None:
        super().__init__(model, InputBuffers(model.kernels.device, batch_size, rows, max_len), None)

    def move_paths(self, batch_size: int) -> None:
        dist.broadcast(self.moves, 0)
        self.kernels.move_paths(self.caches[0], *self.moves[:, :batch_size])

    def _forward(self, batch_size: int, rows: int, aux_layers: frozenset[int]) -> None:
        dist.broadcast(x := self.hidden[:rows], 0)
        self.model.use_loras(self.lora_ids(slice(rows)))
        self.model.stack(x, x, self.inputs.batch(batch_size, rows))
