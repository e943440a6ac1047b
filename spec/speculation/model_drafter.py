"""A draft model as a drafter, for the trees that the controller grows on the host."""

import math
from itertools import accumulate, groupby
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.spec.speculation.drafter import Commit, Drafter, Proposal
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.interface import Pick
from draftwood.verify_kernels.noise import gumbel

PROPOSALS = 5
CONSIDERED = 12  # when sampling, noise may lift any of these into the proposals
MOST_OWED_ROWS = 128

TableRow = tuple[Tensor, int]


class ModelDrafter(Drafter):
    """It follows the kept rows only just before it next guesses, so it costs little while it is not being asked."""

    costly = True

    def __init__(self, model: DraftModel, width: int) -> None:
        self.model, self.kernels, self.width = model, model.kernels, width
        self.name, self.aux_layers = model.name, model.aux_layers
        self.pass_worth = max(min(model.root_keys, model.max_depth) / 2, self.pass_worth)
        self.positions: dict[Sequence, int] = {}  # of the last token that each has drawn
        self.owed: list[tuple[list[Commit], dict[int, Tensor]]] = []  # the steps that have not been followed yet
        self.owed_rows = 0
        self.root_features: dict[Sequence, TableRow] = {}
        # The nodes expanded in this step. Their keys lie after the root's, one for each bit of a branch.
        self.branches: dict[Node, int] = {}
        self.used_bits: dict[Tree, int] = {}
        self.features: dict[Node, TableRow] = {}  # that its children start from

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        """This runs in every step, paused ones too, so it only keeps what it is given."""
        if self.branches:
            self.branches, self.used_bits, self.features = {}, {}, {}
        for sequence, start, rows in commits:
            self.positions[sequence] = start + len(rows)
            self.owed_rows += len(rows)
        self.owed.append((commits, states))
        if self.owed_rows >= MOST_OWED_ROWS:
            self.follow()

    def release(self, sequence: Sequence) -> None:
        self.follow()  # while its pages are still its own
        self.model.vocabulary.release(sequence)
        for known in (self.positions, self.root_features):
            known.pop(sequence, None)

    def follow(self) -> None:
        layers = [[states[layer] for _, states in self.owed] for layer in self.aux_layers]
        if keys := self.take_owed():
            states = [torch.cat(layer) if len(layer) > 1 else layer[0] for layer in layers]
            tokens, batch, last_rows = self.chains(keys)
            features = self.model.follow(states, [row for own in keys.values() for row in own.values()], tokens, batch)
            self.root_features |= {sequence: (features, row) for sequence, row in last_rows.items()}

    def take_owed(self) -> dict[Sequence, dict[int, int]]:
        """For each key that is owed, its row in all those steps' states end to end."""
        keys: dict[Sequence, dict[int, int]] = {}
        first_row, shift, layers = 0, self.model.key_shift, self.aux_layers
        for commits, states in self.owed:
            for sequence, start, rows in commits:
                for key, row in enumerate(rows, start + shift):
                    if key < len(sequence.tokens):  # there is no key for a token that is not known yet
                        keys.setdefault(sequence, {})[key] = first_row + row
            first_row += states[layers[0]].shape[0] if layers else 0
        self.owed, self.owed_rows = [], 0
        return keys

    def chains(self, keys: dict[Sequence, dict[int, int]]) -> tuple[list[int], Batch, dict[Sequence, int]]:
        """The tokens at those keys, their batch, and each sequence's last row in it."""
        tokens = [sequence.tokens[key] for sequence, own in keys.items() for key in own]
        batch = Batch.of((Rows(s.pages, list(own), [1] * len(own)) for s, own in keys.items()), self.kernels.device)
        return tokens, batch, {s: end - 1 for s, end in zip(keys, accumulate(map(len, keys.values())), strict=True)}

    def can_expand(self, node: Node) -> bool:
        tree, run = node.tree, self.run_above(node)
        if not node.parent:
            return self.positions.get(tree.sequence) == tree.position and tree.room >= self.model.root_keys
        if (run and not self.model.guesses_chains) or self.positions.get(tree.sequence) != tree.position:
            return False
        if self.used_bits.get(tree, 0) + len(run) + self.width > tree.room or node.depth >= self.model.max_depth:
            return False
        node.skipped = len(run)
        return True

    def run_above(self, node: Node) -> list[Node]:
        """Its ancestors that other drafters have led through without a pass of this one, from the highest."""
        run, above = [], node.parent
        while above and above not in self.branches:
            run.append(above)
            above = above.parent
        return run[::-1]

    def expand(self, nodes: list[Node]) -> list[list[Proposal]]:
        if starting := [node.tree.sequence for node in nodes if node.tree not in self.used_bits]:
            self.model.vocabulary.follow(list(dict.fromkeys(starting)))
        if any(node.skipped for node in nodes):
            return self.expand_below_runs(nodes)
        logits = self.guess(nodes) if nodes[0].parent or self.aux_layers else self.follow_and_guess(nodes)
        return proposals(nodes, logits, self.model)

    def expand_below_runs(self, nodes: list[Node]) -> list[list[Proposal]]:
        """One pass over the runs, as chains, gives them keys and gives the nodes below them features to start from."""
        runs: list[Node] = []
        fitting: list[Node] = []
        for tree, siblings in groupby(nodes, attrgetter("tree")):
            own, room = dict[Node, None](), tree.room - self.used_bits.get(tree, 0) - self.width
            for node in siblings:
                if len(joined := own | dict.fromkeys(self.run_above(node))) <= room:
                    own = joined
                    fitting.append(node)
            runs += own
        if self.aux_layers:
            self.guess(runs)
            logits = self.guess(fitting)
        else:  # it has no features, so the nodes can be in the same pass
            order = {node.tree: at for at, node in enumerate(nodes)}
            rows = sorted(runs + fitting, key=lambda node: order[node.tree])
            logits = self.kernels.gather(Pick(self.guess(rows), [rows.index(node) for node in fitting]))
        found = dict(zip(fitting, proposals(fitting, logits, self.model), strict=True))
        return [found.get(node, []) for node in nodes]

    def guess(self, nodes: list[Node]) -> Tensor:
        features, batch = self.features_of(nodes), Batch.of(self.place(nodes), self.kernels.device)
        features, logits = self.model.guess(features, [node.token for node in nodes], batch, nodes[-1].depth)
        self.features |= {node: (features, row) for row, node in enumerate(nodes)}
        return logits

    def features_of(self, nodes: list[Node]) -> Tensor:
        """A node's parent makes its features. In a chain they are not made yet, so the nearest above stand in."""
        if not all(node.parent for node in nodes):
            self.follow()
        tables = groupby(map(self.nearest_features, nodes), lambda place: id(place[0]))
        places = [list(own) for _, own in tables]
        parts = [self.kernels.gather(Pick(own[0][0], [row for _, row in own])) for own in places]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def nearest_features(self, node: Node) -> TableRow:
        while node.parent and node.parent not in self.features:
            node = node.parent
        return self.features[node.parent] if node.parent else self.root_features[node.tree.sequence]

    def follow_and_guess(self, roots: list[Node]) -> Tensor:
        """A model that reads no states computes the kept tokens and the roots alike, so one pass serves both."""
        keys = self.take_owed()
        for root in roots:
            keys.setdefault(root.tree.sequence, {})[root.tree.position] = 0
        self.place(roots)
        tokens, batch, last_rows = self.chains(keys)
        features, logits = self.model.guess(self.model.no_features(len(tokens)), tokens, batch, 0)
        self.root_features |= {sequence: (features, row) for sequence, row in last_rows.items()}
        self.features |= {root: self.root_features[root.tree.sequence] for root in roots}
        return self.kernels.gather(Pick(logits, [last_rows[root.tree.sequence] for root in roots]))

    def place(self, nodes: list[Node]) -> list[Rows]:
        rows = []
        for tree, siblings in groupby(nodes, attrgetter("tree")):
            branches = []
            for node in siblings:
                bit = self.used_bits.get(tree, 0)
                self.branches[node] = (self.branches[node.parent] if node.parent else 0) | 1 << bit
                self.used_bits[tree] = bit + 1
                branches.append(self.branches[node])
            rows.append(Rows(tree.sequence.pages, [tree.position] * len(branches), branches))
        return rows


def proposals(nodes: list[Node], logits: Tensor, model: DraftModel) -> list[list[Proposal]]:
    draws, token_of = [node.tree.sequence.sampler.metadata for node in nodes], model.vocabulary.tokens
    is_greedy = not any(draw.temperature for draw in draws)
    ranking = model.kernels.rank(logits, PROPOSALS if is_greedy else CONSIDERED)
    ranking = ranking._replace(tokens=[[token_of[column] for column in row] for row in ranking.tokens])
    if is_greedy:
        return [
            [Proposal(token, min(math.exp(value - total), 1.0)) for token, value in zip(tokens, values, strict=True)]
            for tokens, values, total in zip(*ranking, strict=True)
        ]
    # The target's noise at each position is known in advance, so guess the winner of the same race.
    logprobs = np.array(ranking.logits) - np.array(ranking.log_totals)[:, None]
    positions = [[node.tree.position + node.depth + 1] for node in nodes]
    noise = gumbel([[draw.seed] for draw in draws], positions, ranking.tokens)
    noisy = logprobs + np.array([[draw.temperature] for draw in draws]) * noise
    chances = np.exp(noisy - noisy.max(1, keepdims=True))
    chances *= (np.minimum(np.exp(logprobs).sum(1), 1.0) / chances.sum(1))[:, None]
    return [
        [Proposal(token, chance) for chance, token in sorted(zip(*row, strict=True), reverse=True)[:PROPOSALS]]
        for row in zip(chances.tolist(), ranking.tokens, strict=True)
    ]
