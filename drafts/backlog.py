"""The target's states that a drafter has not yet turned into keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit
from draftwood.verify_kernels.batch import Rows

MOST_ROWS = 128


class Entries(NamedTuple):
    states: list[Tensor]  # for each auxiliary layer
    rows_by_key: dict[Sequence, dict[int, int]]  # the row of the states that each new key is made from

    @property
    def rows(self) -> list[int]:
        return [row for rows in self.rows_by_key.values() for row in rows.values()]

    @property
    def chains(self) -> list[Rows]:
        return [Rows(sequence.pages, list(keys), [1] * len(keys)) for sequence, keys in self.rows_by_key.items()]


class Backlog:
    """Keys are written just before the next guess, so a drafter that is not being asked costs next to nothing."""

    def __init__(self, aux_layers: tuple[int, ...], shift: int) -> None:
        """The states at a position make the key that is `shift` later."""
        self.aux_layers, self.shift = aux_layers, shift
        self.steps: list[tuple[list[Commit], list[Tensor]]] = []
        self.rows = 0

    @property
    def is_full(self) -> bool:
        return self.rows >= MOST_ROWS

    def add(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        self.steps.append((commits, [states[layer] for layer in self.aux_layers]))
        self.rows += states[self.aux_layers[0]].shape[0]

    def take(self) -> Entries | None:
        steps, self.steps, self.rows, offset = self.steps, [], 0, 0
        kept: dict[Sequence, dict[int, int]] = {}
        for commits, states in steps:
            for sequence, start, rows in commits:
                # There is no key for a token that is not known yet.
                keys = range(start + self.shift, min(start + self.shift + len(rows), len(sequence.tokens)))
                kept.setdefault(sequence, {}).update(zip(keys, (offset + row for row in rows), strict=False))
            offset += states[0].shape[0]
        if not (kept := {sequence: rows for sequence, rows in kept.items() if rows}):
            return None
        layers = zip(*(states for _, states in steps), strict=True)
        return Entries([torch.cat(layer) if len(layer) > 1 else layer[0] for layer in layers], kept)
