"""The EAGLE-3 head as a drafter.

The head's entry for (feature t, token t + 1) is kept at key t + 1 of the sequence's own pages, and is written from the
target's true features, whether or not it is drafting. So prefix sharing, preemption and pauses in speculation need no
care here.
"""

from itertools import accumulate

import torch
from torch import Tensor

from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.drafts.scratch import Scratch, considered, make_proposals
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Drafter, Proposal
from draftwood.spec.speculation.tree import Node
from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.interface import Pick

MOST_UNWRITTEN_ROWS = 128


class Eagle3Drafter(Drafter):
    name = "head"
    costly = True

    def __init__(self, model: Eagle3Model, width: int) -> None:
        self.model, self.kernels, self.width, self.aux_layers = model, model.kernels, width, model.config.aux_layers
        self.positions: dict[Sequence, int] = {}  # of the last token that each has drawn
        self.written = torch.empty(0)  # the features of the last write, which covered every decoding sequence
        self.latest: dict[Sequence, int] = {}  # the row in those of the token before that one
        self.unwritten: list[tuple[list[Commit], list[Tensor]]] = []  # steps, each with its auxiliary states
        self.unwritten_rows = 0
        self.included: dict[Sequence, int] = {}  # how many of its tokens the vocabulary has seen
        self.scratch = Scratch()
        self.features = torch.empty(0)  # that the last pass gave
        self.row_of: dict[Node, int] = {}  # in those

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        """Entries are written before the next guess, so a head that is not being asked costs next to nothing."""
        self.scratch.clear()
        self.row_of.clear()
        for sequence, start, rows in commits:
            self.positions[sequence] = start + len(rows)
        self.unwritten.append((commits, [states[layer] for layer in self.aux_layers]))
        self.unwritten_rows += states[self.aux_layers[0]].shape[0]
        if self.unwritten_rows >= MOST_UNWRITTEN_ROWS:
            self.write()

    def write(self) -> None:
        steps, self.unwritten, self.unwritten_rows, offset = self.unwritten, [], 0, 0
        kept: dict[Sequence, dict[int, int]] = {}  # the row of each position
        for commits, states in steps:
            for sequence, start, rows in commits:
                # A token has no entry until the one after it is known.
                positions = range(start + 1, min(start + 1 + len(rows), len(sequence.tokens)))
                kept.setdefault(sequence, {}).update(zip(positions, (offset + row for row in rows), strict=False))
            offset += states[0].shape[0]
        if not (kept := {sequence: rows for sequence, rows in kept.items() if rows}):
            return
        states = [
            torch.cat(layer) if len(layer) > 1 else layer[0] for layer in zip(*(step[1] for step in steps), strict=True)
        ]
        self.written = self.model.features(states, [row for rows in kept.values() for row in rows.values()])
        self.latest = {s: end - 1 for s, end in zip(kept, accumulate(map(len, kept.values())), strict=True)}
        tokens = [sequence.tokens[position] for sequence, rows in kept.items() for position in rows]
        chains = [Rows(sequence.pages, list(rows), [1] * len(rows)) for sequence, rows in kept.items()]
        self.model.remember(self.written, tokens, Batch.of(chains, self.kernels.device))

    def release(self, sequence: Sequence) -> None:
        self.write()  # while its pages are still its own
        for known in (self.positions, self.latest, self.included):
            known.pop(sequence, None)

    def can_expand(self, node: Node) -> bool:
        if node.parent:
            return self.scratch.has_room(node, self.width)
        return self.positions.get(node.tree.sequence) == node.tree.position

    def expand(self, nodes: list[Node]) -> list[list[Proposal]]:
        if parents := [self.row_of[node.parent] for node in nodes if node.parent]:
            features = self.kernels.gather(Pick(self.features, parents))
        else:
            self.write()
            sequences = [node.tree.sequence for node in nodes]
            features = self.kernels.gather(Pick(self.written, [self.latest[sequence] for sequence in sequences]))
            self.model.vocabulary.include(t for s in sequences for t in s.tokens[self.included.get(s, 0) :])
            self.included |= {sequence: len(sequence.tokens) for sequence in sequences}
        batch = Batch.of(self.scratch.place(nodes), self.kernels.device)
        self.features, logits = self.model(features, [node.token for node in nodes], batch)
        self.row_of = {node: row for row, node in enumerate(nodes)}
        ranking, tokens = self.kernels.rank(logits, considered(nodes)), self.model.vocabulary.tokens
        ranking = ranking._replace(tokens=[[tokens[row] for row in rows] for rows in ranking.tokens])
        return make_proposals(nodes, ranking)
