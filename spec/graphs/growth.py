"""Growing trees on the device, a depth to a draft pass, straight after the step that they follow."""

from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from draftwood.spec.drafter import Drafter
from draftwood.spec.graphs.board import Board
from draftwood.spec.graphs.stage import NAME_FACTOR, TRUST_KNOTS, Stage
from draftwood.verify_kernels.batch import MAX_TREE_ROWS, PAGE_TOKENS, Batch

GUESSES = 12  # for each node expanded, and kept at each depth
DEEPEST = 12


class Verified(NamedTuple):
    """A step's rows, after the walk."""

    tokens: Tensor
    batch: Batch
    states: dict[int, Tensor]
    moves: tuple[Tensor, Tensor]  # that brought the kept paths into place
    drawn: Tensor  # the token after each row
    drawn_slots: Tensor  # where that token's key belongs, or -1 if the row was not kept


@runtime_checkable
class DeviceDrafter(Drafter, Protocol):
    """A drafter whose passes go into graphs, so they may not read a tensor's value. The host never expands it."""

    feature_size: int
    max_depth: int

    def follow(self, step: Verified) -> Tensor:
        """Bring the drafter's own cache up to date. Returns [rows, feature_size], to draft on from any row."""

    def guess(self, features: Tensor, tokens: Tensor, batch: Batch, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For rows shared evenly between the sequences: the next features, [rows, GUESSES] tokens, and confidences."""


def slots_of(pages: Tensor, seats: Tensor, keys: Tensor) -> Tensor:
    return pages[seats, keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS


def calibrated(confidence: Tensor, trust: Tensor) -> Tensor:
    """Interpolate each seat's [seats, guesses] confidences in its own row of [seats, TRUST_KNOTS]."""
    place = confidence.sqrt().clamp_(max=0.9999) * (TRUST_KNOTS - 1)
    knot = place.long()
    return trust.gather(1, knot).lerp_(trust[:, 1:].gather(1, knot), place.frac())


class Growth:
    def __init__(self, drafter: DeviceDrafter, stage: Stage, width: int) -> None:
        self.drafter, self.stage, self.width = drafter, stage, min(width, GUESSES)
        self.depths = min(DEEPEST, (MAX_TREE_ROWS - 1) // self.width + 1, drafter.max_depth)
        self.kept = GUESSES if width > 1 else 1
        seats, device = len(stage.pages), stage.pages.device
        shape = (seats, self.depths, self.kept)  # the likeliest first, and the first `width` are expanded next
        ints, floats = (
            dict.fromkeys(("tokens", "names", "parents"), shape),
            dict.fromkeys(("reach", "confidence"), shape),
        )
        self.guesses = Board(device, ints, floats)
        # What the next pass starts from.
        self.features = torch.zeros(seats, self.width, drafter.feature_size, device=device)
        self.branches = torch.zeros(seats, self.width, dtype=torch.int64, device=device)
        self.root_tokens, self.roots = torch.zeros(2, seats, dtype=torch.int64, device=device)
        self.counting = torch.arange(max(seats + 1, MAX_TREE_ROWS), device=device)

    def follow(self, seats: int, rows: int, states: dict[int, Tensor], moves: tuple[Tensor, Tensor]) -> None:
        on, batch = self.stage.device, self.stage.batch(seats, rows)
        drawn, ends = on.drawn[:rows].clamp(min=0), on.ends[:seats].clamp(max=rows - 1)
        slots = torch.where(on.kept[:rows] > 0, slots_of(batch.pages, on.owners[:rows], batch.positions + 1), -1)
        features = self.drafter.follow(Verified(on.tokens[:rows], batch, states, moves, drawn, slots))
        self.features[:seats, 0] = features[ends]
        self.root_tokens[:seats], self.roots[:seats] = drawn[ends], batch.positions[ends] + 1

    def deepen(self, seats: int, depth: int) -> None:
        """Expand the nodes at this depth, the root's being 0."""
        on, found, count = self.stage.device, self.guesses.device, self.width if depth else 1
        seat, first_bit = self.counting[:seats, None], (depth - 1) * self.width + 1 if depth else 0
        bits, roots = self.counting[first_bit : first_bit + count], self.roots[:seats, None]
        # A seat with no tree, or no room in its pages, goes through the motions, stores nothing and reaches nothing.
        fits = roots + (first_bit + count) <= on.capacity[:seats, None]
        roots = roots * fits
        if depth:
            tokens, names, reach = (x[:seats, depth - 1, :count] for x in (found.tokens, found.names, found.reach))
            branches = self.branches[:seats] | 1 << bits
        else:
            tokens, names = self.root_tokens[:seats, None], torch.zeros_like(roots)
            reach, branches = torch.ones_like(roots, dtype=torch.float32), torch.ones_like(roots)

        trunks = roots.expand(seats, count).contiguous().view(-1)
        slots = torch.where(fits, slots_of(self.stage.pages, seat, roots + bits), -1)
        batch = Batch(
            trunks, branches.flatten(), trunks + depth, slots.flatten(),
            self.counting[: seats + 1] * count, self.stage.pages[:seats], count, self.stage.most_keys,
        )  # fmt: skip
        features = self.features[:seats, :count].flatten(0, 1).contiguous()
        features, children, confidence = self.drafter.guess(features, tokens.flatten(), batch, on.draws)

        confidence = confidence.nan_to_num(0, 0, 0).view(seats, count, GUESSES)
        chance = calibrated(confidence.flatten(1), on.trust[:seats, min(depth, 1)]).view_as(confidence)
        # As in `Calibration.rate`, a child stays below its parent, so the best nodes always form a tree.
        share = reach * fits * 0.999 / chance.sum(2).clamp(min=1)
        reach, best = (chance * share[:, :, None]).flatten(1).topk(self.kept)
        parent, at = best // GUESSES, (slice(seats), depth)
        found.reach[at], found.confidence[at] = reach, confidence.flatten(1).gather(1, best)
        found.tokens[at], found.parents[at] = children.view(seats, -1).gather(1, best), names.gather(1, parent)
        found.names[at] = (found.parents[at] + found.tokens[at] + 1) * NAME_FACTOR
        self.branches[:seats] = branches.gather(1, parent[:, : self.width])
        self.features[:seats] = features.view(seats, count, -1)[seat, parent[:, : self.width]]
