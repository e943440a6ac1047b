"""The device's side of a step. Everything here only queues work, and never waits for it."""

from collections.abc import Callable

import torch
from torch import Tensor

from draftwood.spec.graphs.buckets import GRAPHED_ROWS
from draftwood.spec.graphs.graphs import Graphs
from draftwood.spec.graphs.growth import Growth
from draftwood.spec.graphs.picking import pick
from draftwood.spec.graphs.stage import Shape, Stage
from draftwood.spec.model import Model
from draftwood.verify_kernels.batch import MAX_TREE_ROWS
from draftwood.verify_kernels.triton.backend import TritonKernels
from draftwood.verify_kernels.triton.cache import TritonCache
from draftwood.verify_kernels.triton.sampling import draw_rows
from draftwood.verify_kernels.triton.tree import Walked, walk


class Passes:
    def __init__(self, model: Model, stage: Stage, growth: Growth | None) -> None:
        assert isinstance(model.kernels, TritonKernels) and isinstance(model.cache, TritonCache)
        self.model, self.card, self.cache = model, model.kernels.card, model.cache
        self.stage, self.growth, device = stage, growth, model.kernels.device
        self.graphs = Graphs(device)
        self.hidden = torch.zeros(stage.spare_row + 1, model.architecture.hidden_size, device=device)
        self.states: dict[int, Tensor] = {}  # like `hidden`, for each layer that has ever been tapped
        self.moves = torch.zeros(2, len(stage.pages), MAX_TREE_ROWS, dtype=torch.int64, device=device)

    def pick(self, shape: Shape) -> None:
        self.run(self._pick, shape.seats, shape.rows)

    def forward(self, shape: Shape, taps: frozenset[int]) -> None:
        self.states |= {tap: torch.zeros_like(self.hidden) for tap in taps - self.states.keys()}
        self.run(self._forward, shape.seats, shape.rows, taps)

    def accept(self, shape: Shape) -> None:
        self.run(self._accept, shape.seats, shape.draws)

    def follow(self, shape: Shape) -> None:
        self.run(self._follow, shape.seats, shape.rows)

    def draft(self, seats: int, depth: int) -> None:
        assert self.growth
        for level in range(depth):
            self.graphs.run(self.growth.deepen, seats, level)

    def run(self, work: Callable[..., None], seats: int, rows: int, *more: object) -> None:
        if rows > GRAPHED_ROWS[-1]:
            work(seats, rows, *more)
        else:
            self.graphs.run(work, seats, rows, *more)

    def logits(self, draws: int) -> Tensor:
        return self.model.head(self.hidden.index_select(0, self.stage.device.draw_rows[:draws]))

    def draw_and_keep(self, seats: int, logits: Tensor) -> Tensor:
        """Draw at every row, walk each tree, and commit its path. Returns the tokens drawn."""
        on, sources, targets = self.stage.device, *self.moves[:, :seats]
        rows, batch = on.draw_rows[: len(logits)], self.stage.batch(seats, self.stage.spare_row)
        tokens = draw_rows(self.card, logits, on.draws, on.owners[rows], on.positions[rows] + 1)
        on.drawn.index_copy_(0, rows, tokens)
        walk(self.card, on.tokens, on.drawn, on.roots, batch, Walked(on.kept, on.ends, sources, targets))
        self.cache.move_paths(sources, targets)
        return tokens

    def _pick(self, seats: int, rows: int) -> None:
        pick(self.card, self.stage, self.growth, seats, rows)

    def _forward(self, seats: int, rows: int, taps: frozenset[int]) -> None:
        self.hidden[:rows], states = self.model(self.stage.device.tokens[:rows], self.stage.batch(seats, rows), taps)
        for tap, state in states.items():
            self.states[tap][:rows] = state

    def _accept(self, seats: int, draws: int) -> None:
        self.draw_and_keep(seats, self.logits(draws))

    def _follow(self, seats: int, rows: int) -> None:
        assert self.growth
        states = {tap: self.states[tap][:rows] for tap in self.growth.drafter.taps}
        self.growth.follow(seats, rows, states, (self.moves[0, :seats], self.moves[1, :seats]))
