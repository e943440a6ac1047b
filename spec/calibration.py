"""Turning drafters' confidences into chances, from what the target has been drawing."""

import math
from collections import defaultdict
from collections.abc import Hashable

from draftwood.spec.tree import Node

FIRST_EVIDENCE, MOST_EVIDENCE = 1.5, 60.0  # a cell learns fast at first, and never stops


class Cell:
    """A correction to the odds of one kind of guess, fitted by online logistic regression."""

    __slots__ = ("evidence", "odds")

    def __init__(self) -> None:
        self.odds, self.evidence = 1.0, FIRST_EVIDENCE


class Calibration:
    def __init__(self) -> None:
        self.cells: defaultdict[Hashable, Cell] = defaultdict(Cell)
        self.hit_rates: defaultdict[str, float] = defaultdict(lambda: 0.7)  # how often a drafter offers the token

    def rate(self, parent: Node) -> None:
        """Set the chance and reach of the node's children."""
        setting = (
            min(math.ceil(2 * parent.tree.sequence.sampler.draw.temperature), 3),
            parent.depth > 0,
            *parent.asked,
        )
        total = 0.0
        for node in parent.children.values():
            doubt, cell = 1.0, setting
            for name in parent.asked:
                confidence = node.offers.get(name, 0.0)
                doubt *= 1 - confidence
                cell += (math.ceil(6 * math.sqrt(confidence)),)
            odds = (1.001 - doubt) / (doubt + 0.01) * self.cells[cell].odds
            node.cell, node.chance = cell, odds / (1 + odds)
            total += node.chance
        # Only one of them can be drawn. A child stays below its parent, so the best nodes always form a tree.
        share = parent.reach * 0.999 / max(total, 1)
        for node in parent.children.values():
            node.reach = node.chance * share

    def learn(self, parent: Node, drawn: int) -> None:
        """The target's token at a reached node labels all its children, verified or not."""
        for node in parent.children.values():
            cell = self.cells[node.cell]
            cell.evidence = min(cell.evidence + node.chance * (1 - node.chance), MOST_EVIDENCE)
            cell.odds = min(max(cell.odds * math.exp(((node.token == drawn) - node.chance) / cell.evidence), 1e-4), 1e3)
        right = parent.children.get(drawn)
        for name in parent.asked:
            hit = right is not None and name in right.offers
            self.hit_rates[name] += 0.03 * (hit - self.hit_rates[name])
