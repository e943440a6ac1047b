"""The device's side of a step. Everything here only queues work, and never waits for it."""

import torch
from torch import Tensor

from draftwood.spec.models.model import Model
from draftwood.spec.runners.cuda_graph.graphs import Graphs
from draftwood.spec.runners.cuda_graph.input_buffers import InputBuffers, Shape
from draftwood.spec.runners.cuda_graph.selection import pick, place_roots
from draftwood.spec.runners.cuda_graph.tree_builder import DeviceTreeBuilder
from draftwood.spec.speculation.drafter import RECYCLED_TOKENS
from draftwood.verify_kernels.batch import MAX_TREE_ROWS, Batch
from draftwood.verify_kernels.graph_kernels import Walked


class GraphedModel:
    def __init__(self, model: Model, inputs: InputBuffers, tree_builder: DeviceTreeBuilder | None) -> None:
        assert model.kernels.graphs
        self.model, self.kernels, self.caches = model, model.kernels.graphs, model.caches
        self.inputs, self.tree_builder, device = inputs, tree_builder, model.kernels.device
        self.graphs = Graphs(device, self.kernels.capture)
        self.hidden = torch.zeros(inputs.spare_row + 1, model.architecture.hidden_size, device=device)
        self.states: dict[int, Tensor] = {}  # like `hidden`, for each layer that has ever been read
        self.moves = torch.full((2, len(inputs.pages), MAX_TREE_ROWS), -1, dtype=torch.int64, device=device)

    def place_roots(self, batch_size: int) -> None:
        self.graphs.run(self._place_roots, batch_size)

    def pick(self, shape: Shape) -> None:
        self.graphs.run(self._pick, shape.batch_size, shape.rows)

    def forward(self, shape: Shape, aux_layers: frozenset[int]) -> None:
        self.states |= {layer: torch.zeros_like(self.hidden) for layer in aux_layers - self.states.keys()}
        self.graphs.run(self._forward, shape.batch_size, shape.rows, aux_layers)

    def collect(self) -> None:
        """After `forward`, have `hidden` and `states` whole. They are already, unless the pass goes on elsewhere."""

    def accept(self, shape: Shape) -> None:
        self.graphs.run(self._accept, shape.batch_size, shape.draws, shape.ranks)

    def follow(self, shape: Shape) -> None:
        self.graphs.run(self._follow, shape.batch_size, shape.rows)

    def draft(self, batch_size: int, depth: int) -> None:
        assert self.tree_builder
        for level in range(depth):
            self.graphs.run(self.tree_builder.deepen, batch_size, level)

    def logits(self, draws: int, ranks: bool = False) -> Tensor:
        on = self.inputs.device
        rows = on.draw_rows[:draws]
        logits = self.model.lm_head(self.hidden.index_select(0, rows), self.lora_ids(rows))
        if ranks:
            on.best_logprobs[:draws], on.best_tokens[:draws] = self.kernels.top_logprobs(logits, RECYCLED_TOKENS)
        return logits

    def lora_ids(self, rows: Tensor | slice) -> Tensor | None:
        on = self.inputs.device
        return on.lora_ids[on.owners[rows]] if self.model.loras else None

    def accept_logits(self, batch_size: int, logits: Tensor) -> Tensor:
        """As `accept`, with no graph, for logits that have been adjusted."""
        return self._draw_and_keep(batch_size, logits)

    def forget_graphs(self) -> None:
        self.graphs.clear()

    def _draw_and_keep(self, batch_size: int, logits: Tensor) -> Tensor:
        """Draw at every row, walk each tree, and commit its path. Returns the tokens drawn."""
        on, sources, targets = self.inputs.device, *self.moves[:, :batch_size]
        rows, batch = on.draw_rows[: len(logits)], self.inputs.batch(batch_size, self.inputs.spare_row)
        tokens = self.kernels.draw_rows(logits, on.draws, on.owners[rows], on.positions[rows] + 1)
        on.drawn.index_copy_(0, rows, tokens)
        self.kernels.walk(on.tokens, on.drawn, on.roots, batch, Walked(on.kept, on.ends, sources, targets))
        ends = on.ends[:batch_size]
        self.inputs.next_roots[:batch_size] = on.positions[ends] + 1
        self.inputs.next_tokens[:batch_size] = on.drawn[ends].clamp(min=0)
        for cache in self.caches:
            self.kernels.move_paths(cache, sources, targets)
        if self.model.recurrences:
            self._commit_states(batch, on.branches[ends])
        return tokens

    def _commit_states(self, batch: Batch, paths: Tensor) -> None:
        self.model.commit_states(batch, paths)

    def _place_roots(self, batch_size: int) -> None:
        place_roots(self.kernels, self.inputs, batch_size)

    def _pick(self, batch_size: int, rows: int) -> None:
        pick(self.kernels, self.inputs, self.tree_builder, batch_size, rows)

    def _forward(self, batch_size: int, rows: int, aux_layers: frozenset[int]) -> None:
        self.hidden[:rows], states = self.model(
            self.inputs.device.tokens[:rows],
            self.inputs.batch(batch_size, rows),
            aux_layers,
            self.lora_ids(slice(rows)),
        )
        for layer, state in states.items():
            self.states[layer][:rows] = state

    def _accept(self, batch_size: int, draws: int, ranks: bool) -> None:
        self._draw_and_keep(batch_size, self.logits(draws, ranks))

    def _follow(self, batch_size: int, rows: int) -> None:
        assert self.tree_builder
        self.tree_builder.follow(batch_size, rows, [self.states[at][:rows] for at in self.tree_builder.aux_layers])
