"""What drafters that run a model share: where their nodes' keys go, and how logits become offers."""

import math
from itertools import groupby
from operator import attrgetter

import numpy as np

from draftwood.spec.drafter import Offer
from draftwood.spec.tree import Node, Tree
from draftwood.verify_kernels.batch import Rows
from draftwood.verify_kernels.interface import Ranking
from draftwood.verify_kernels.noise import gumbel

OFFERS = 5
CONSIDERED = 12  # when sampling, noise may lift any of these into the offers
NOISE_TRUST = 1.0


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
    return CONSIDERED if any(node.tree.sequence.sampler.draw.temperature for node in nodes) else OFFERS


def make_offers(nodes: list[Node], ranking: Ranking, label_temperature: float) -> list[list[Offer]]:
    """`label_temperature` is the temperature at which the drafter's logits imitate the target's."""
    offers = []
    for node, tokens, logits, log_total in zip(nodes, *ranking, strict=True):
        draw = node.tree.sequence.sampler.draw
        if not draw.temperature:
            offers.append(
                [Offer(t, min(math.exp(x - log_total), 1.0)) for t, x in zip(tokens[:OFFERS], logits, strict=False)]
            )
            continue
        # The target's noise at this position is known in advance, so guess the winner of the same race.
        values = np.array(logits) - log_total
        noise = gumbel(draw.seed, node.tree.position + node.depth + 1, tokens)
        scores = values + NOISE_TRUST * draw.temperature / label_temperature * noise
        scores /= math.hypot(1, 0.7 * draw.temperature / label_temperature)
        chances = np.exp(scores - scores.max())
        chances *= min(np.exp(values).sum(), 1.0) / chances.sum()
        offers.append([Offer(tokens[i], float(chances[i])) for i in np.argsort(-chances)[:OFFERS]])
    return offers
