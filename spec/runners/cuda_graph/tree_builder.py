"""Growing trees on the device, a depth to a draft pass, straight after the step that they follow."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from draftwood.spec.runners.cuda_graph.input_buffers import CALIBRATION_KNOTS, HASH_FACTOR, InputBuffers
from draftwood.spec.runners.cuda_graph.packed_buffer import PackedBuffer
from draftwood.spec.speculation.drafter import Observer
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
    kept_slots: Tensor  # the same for the row's own key


@runtime_checkable
class DeviceDrafter(Observer, Protocol):
    """A drafter whose passes go into graphs, so they may not read a tensor's value."""

    feature_size: int
    max_depth: int
    root_keys: int  # that its pass at a root writes

    def follow(self, step: Verified) -> Tensor:
        """Bring the drafter's own cache up to date. Returns [rows, feature_size], to draft on from any row."""

    def guess(
        self, features: Tensor, tokens: Tensor, batch: Batch, draws: Tensor, depth: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For rows shared evenly between the sequences: the next features, [rows, GUESSES] tokens, and confidences."""


def slots_of(pages: Tensor, batch_indices: Tensor, keys: Tensor) -> Tensor:
    return pages[batch_indices, keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS


def calibrated(confidence: Tensor, calibration_table: Tensor) -> Tensor:
    """Interpolate each sequence's row of [batch, guesses] confidences in its row of [batch, CALIBRATION_KNOTS]."""
    place = confidence.sqrt().clamp_(max=0.9999) * (CALIBRATION_KNOTS - 1)
    knot = place.long()
    return calibration_table.gather(1, knot).lerp_(calibration_table[:, 1:].gather(1, knot), place.frac())


class DeviceTreeBuilder:
    def __init__(self, drafter: DeviceDrafter, inputs: InputBuffers, width: int) -> None:
        self.drafter, self.inputs, self.width = drafter, inputs, min(width, GUESSES)
        self.depths = min(DEEPEST, (MAX_TREE_ROWS - 1) // self.width + 1, drafter.max_depth)
        self.kept = GUESSES if width > 1 else 1
        batch_size, device = len(inputs.pages), inputs.pages.device
        shape = (batch_size, self.depths, self.kept)  # the likeliest first, and the first `width` are expanded next
        ints, floats = (
            dict.fromkeys(("tokens", "names", "parents"), shape),
            dict.fromkeys(("path_prob", "confidence"), shape),
        )
        self.guesses = PackedBuffer(device, ints, floats)
        # What the next pass starts from.
        self.features = torch.zeros(batch_size, self.width, drafter.feature_size, device=device)
        self.branches = torch.zeros(batch_size, self.width, dtype=torch.int64, device=device)
        self.root_tokens, self.roots = torch.zeros(2, batch_size, dtype=torch.int64, device=device)
        self.counting = torch.arange(max(batch_size + 1, MAX_TREE_ROWS), device=device)

    def follow(self, batch_size: int, rows: int, states: dict[int, Tensor], moves: tuple[Tensor, Tensor]) -> None:
        on, batch = self.inputs.device, self.inputs.batch(batch_size, rows)
        drawn, ends = on.drawn[:rows].clamp(min=0), on.ends[:batch_size].clamp(max=rows - 1)
        slots = (
            torch.where(on.kept[:rows] > 0, slots_of(batch.pages, on.owners[:rows], keys), -1)
            for keys in (batch.positions + 1, batch.positions)
        )
        features = self.drafter.follow(Verified(on.tokens[:rows], batch, states, moves, drawn, *slots))
        self.features[:batch_size, 0] = features[ends]
        self.root_tokens[:batch_size], self.roots[:batch_size] = drawn[ends], batch.positions[ends] + 1

    def deepen(self, batch_size: int, depth: int) -> None:
        """Expand the nodes at this depth, the root's being 0."""
        on, found, count = self.inputs.device, self.guesses.device, self.width if depth else 1
        batch_index, first_bit = self.counting[:batch_size, None], (depth - 1) * self.width + 1 if depth else 0
        bits, roots = self.counting[first_bit : first_bit + count], self.roots[:batch_size, None]
        # A sequence with no tree, or no room in its pages, runs too, but stores nothing and gets probabilities of 0.
        fits = roots + max(first_bit + count, self.drafter.root_keys) <= on.capacity[:batch_size, None]
        roots = roots * fits
        if depth:
            tokens, names, path_prob = (
                x[:batch_size, depth - 1, :count] for x in (found.tokens, found.names, found.path_prob)
            )
            branches = self.branches[:batch_size] | 1 << bits
        else:
            tokens, names = self.root_tokens[:batch_size, None], torch.zeros_like(roots)
            path_prob, branches = torch.ones_like(roots, dtype=torch.float32), torch.ones_like(roots)

        trunks = roots.expand(batch_size, count).contiguous().view(-1)
        slots = torch.where(fits, slots_of(self.inputs.pages, batch_index, roots + bits), -1)
        batch = Batch(
            trunks, branches.flatten(), trunks + depth, slots.flatten(),
            self.counting[: batch_size + 1] * count, self.inputs.pages[:batch_size], count, self.inputs.most_keys,
        )  # fmt: skip
        features = self.features[:batch_size, :count].flatten(0, 1).contiguous()
        features, children, confidence = self.drafter.guess(features, tokens.flatten(), batch, on.draws, depth)

        confidence = confidence.nan_to_num(0, 0, 0).view(batch_size, count, GUESSES)
        chance = calibrated(confidence.flatten(1), on.calibration_table[:batch_size, min(depth, 1)]).view_as(confidence)
        # As in `Calibration.rate`, a child stays below its parent, so the best nodes always form a tree.
        share = path_prob * fits * 0.999 / chance.sum(2).clamp(min=1)
        path_prob, best = (chance * share[:, :, None]).flatten(1).topk(self.kept)
        parent, at = best // GUESSES, (slice(batch_size), depth)
        found.path_prob[at], found.confidence[at] = path_prob, confidence.flatten(1).gather(1, best)
        found.tokens[at], found.parents[at] = children.view(batch_size, -1).gather(1, best), names.gather(1, parent)
        found.names[at] = (found.parents[at] + found.tokens[at] + 1) * HASH_FACTOR
        self.branches[:batch_size] = branches.gather(1, parent[:, : self.width])
        self.features[:batch_size] = features.view(batch_size, count, -1)[batch_index, parent[:, : self.width]]


def tree_builder_for(drafters: Iterable[Observer], inputs: InputBuffers, width: int) -> DeviceTreeBuilder | None:
    return next((DeviceTreeBuilder(d, inputs, width) for d in drafters if isinstance(d, DeviceDrafter)), None)
