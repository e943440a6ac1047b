"""What drafters that run a model share: where their nodes' keys go, and how logits become proposals."""

import math
from itertools import groupby
from operator import attrgetter

import numpy as np

from draftwood.spec.speculation.drafter import Proposal
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.batch import Rows
from draftwood.verify_kernels.interface import Ranking
from draftwood.verify_kernels.noise import gumbel

PROPOSALS = 5
CONSIDERED = 12  # when sampling, noise may lift any of these into the proposals


class Scratch:
    """The nodes that a drafter has expanded in this step. Their keys lie after the root's, in the drafter's cache."""

    def __init__(self) -> None:
        self.branches: dict[Node, int] = {}
        self.used: dict[Tree, int] = {}

    def clear(self) -> None:
        self.branches.clear()
        self.used.clear()

    def has_room(self, node: Node, width: int) -> bool:
        """Whether its parent has been expanded, and the sequence's pages can take a whole depth more."""
        return node.parent in self.branches and self.used[node.tree] + width <= node.tree.room

    def place(self, nodes: list[Node]) -> list[Rows]:
        rows = []
        for tree, siblings in groupby(nodes, attrgetter("tree")):
            branches = []
            for node in siblings:
                bit = self.used.get(tree, 0)
                self.branches[node] = (self.branches[node.parent] if node.parent else 0) | 1 << bit
                self.used[tree] = bit + 1
                branches.append(self.branches[node])
            rows.append(Rows(tree.sequence.pages, [tree.position] * len(branches), branches))
        return rows


def considered(nodes: list[Node]) -> int:
    return CONSIDERED if any(node.tree.sequence.sampler.metadata.temperature for node in nodes) else PROPOSALS


def make_proposals(nodes: list[Node], ranking: Ranking) -> list[list[Proposal]]:
    draws = [node.tree.sequence.sampler.metadata for node in nodes]
    if not any(draw.temperature for draw in draws):
        return [
            [
                Proposal(token, min(math.exp(logit - log_total), 1.0))
                for token, logit in zip(tokens, logits, strict=True)
            ]
            for tokens, logits, log_total in zip(*ranking, strict=True)
        ]
    # The target's noise at each position is known in advance, so guess the winner of the same race.
    logprobs = np.array(ranking.logits) - np.array(ranking.log_totals)[:, None]
    positions = [[node.tree.position + node.depth + 1] for node in nodes]
    noise = gumbel([[draw.seed] for draw in draws], positions, ranking.tokens)
    scores = logprobs + np.array([[draw.temperature] for draw in draws]) * noise
    chances = np.exp(scores - scores.max(1, keepdims=True))
    chances *= (np.minimum(np.exp(logprobs).sum(1), 1.0) / chances.sum(1))[:, None]
    return [
        [Proposal(token, chance) for chance, token in sorted(zip(*row, strict=True), reverse=True)[:PROPOSALS]]
        for row in zip(chances.tolist(), ranking.tokens, strict=True)
    ]
