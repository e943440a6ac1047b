"""A head as a drafter: EAGLE-3, or a model's own MTP layer.

The head's entry for (feature t, token t + 1) is kept at key t + 1 of the sequence's own pages, and is written from the
target's true features, whether or not it is drafting. So prefix sharing, preemption and pauses in speculation need no
care here.
"""

from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from draftwood.drafts.backlog import Backlog
from draftwood.drafts.scratch import Scratch, considered, make_proposals
from draftwood.drafts.vocabulary import Vocabulary
from draftwood.spec.build import Paged
from draftwood.spec.models.model import Tokens
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Drafter, Proposal
from draftwood.spec.speculation.tree import Node
from draftwood.verify_kernels.batch import Batch
from draftwood.verify_kernels.interface import Kernels, Pick


class HeadModel(Paged, Protocol):
    """It turns a feature and the next token into the next feature."""

    kernels: Kernels
    aux_layers: tuple[int, ...]
    feature_size: int
    vocabulary: Vocabulary

    def features(self, states: list[Tensor], rows: list[int] | None = None) -> Tensor:
        """Those rows of the auxiliary states -> [rows, feature_size]"""

    def remember(self, features: Tensor, tokens: Tokens, batch: Batch) -> None:
        """Only store their keys and values."""

    def __call__(self, features: Tensor, tokens: Tokens, batch: Batch) -> tuple[Tensor, Tensor]:
        """The next features, and logits over `vocabulary.tokens`. May overwrite `features`."""


class HeadDrafter(Drafter):
    name = "head"
    costly = True

    def __init__(self, model: HeadModel, width: int) -> None:
        self.model, self.kernels, self.width, self.aux_layers = model, model.kernels, width, model.aux_layers
        self.positions: dict[Sequence, int] = {}  # of the last token that each has drawn
        self.written = torch.empty(0)  # the features of the last write, which covered every decoding sequence
        self.latest: dict[Sequence, int] = {}  # the row in those of the token before that one
        self.backlog, self.scratch = Backlog(self.aux_layers, shift=1), Scratch()
        self.features = torch.empty(0)  # that the last pass gave
        self.row_of: dict[Node, int] = {}  # in those

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        self.scratch.clear()
        self.row_of.clear()
        for sequence, start, rows in commits:
            self.positions[sequence] = start + len(rows)
        self.backlog.add(commits, states)
        if self.backlog.is_full:
            self.write()

    def write(self) -> None:
        if not (entries := self.backlog.take()):
            return
        kept = entries.rows_by_key
        self.written = self.model.features(entries.states, entries.rows)
        self.latest = {s: end - 1 for s, end in zip(kept, accumulate(map(len, kept.values())), strict=True)}
        tokens = [sequence.tokens[key] for sequence, keys in kept.items() for key in keys]
        self.model.remember(self.written, tokens, Batch.of(entries.chains, self.kernels.device))

    def release(self, sequence: Sequence) -> None:
        self.write()  # while its pages are still its own
        for known in (self.positions, self.latest, self.model.vocabulary.followed):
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
            self.model.vocabulary.follow(sequences)
        batch = Batch.of(self.scratch.place(nodes), self.kernels.device)
        self.features, logits = self.model(features, [node.token for node in nodes], batch)
        self.row_of = {node: row for row, node in enumerate(nodes)}
        return make_proposals(nodes, self.model.vocabulary.rank(logits, considered(nodes)))
