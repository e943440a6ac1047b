"""Turning drafters' confidences into chances, from what the target has been drawing."""

import math
from collections import defaultdict
from collections.abc import Hashable

from draftwood.spec.speculation.tree import Node, Tree

FIRST_EVIDENCE, MOST_EVIDENCE = 3.0, 200.0  # a fit moves fast at first, and never stops moving
LEAST_SLOPE = 0.1  # so that a drafter's own order of its proposals always stands


def traffic_of(tree: Tree) -> tuple[int, int]:
    """Its heat and its adapter. A draft does about as well at all the temperatures of one heat."""
    return min(math.ceil(2 * tree.sequence.sampler.metadata.temperature), 4), tree.sequence.lora_id


def hit_kind(drafter: str, node: Node) -> Hashable:
    return drafter, traffic_of(node.tree), node.skipped > 2


class Fit:
    """An online logistic regression for one kind of guess, on a bias and one clue from each drafter."""

    __slots__ = ("evidence", "weights")

    def __init__(self, proposed: list[bool]) -> None:
        self.weights = [sum(proposed) - 1.0, *(1.0 if own else 0.5 for own in proposed)]
        self.evidence = [FIRST_EVIDENCE, *(4 * FIRST_EVIDENCE for _ in proposed)]

    def chance(self, clues: list[float]) -> float:
        return 1 / (1 + math.exp(min(-sum(map(float.__mul__, self.weights, clues)), 30)))

    def learn(self, clues: list[float], chance: float, drawn: bool) -> None:
        for i, clue in enumerate(clues):
            self.evidence[i] = min(
                self.evidence[i] + chance * (1 - chance) * clue * clue, MOST_EVIDENCE * (4 if i else 1)
            )
            weight = self.weights[i] + (drawn - chance) * clue / self.evidence[i]
            self.weights[i] = max(weight, LEAST_SLOPE if i else -12.0)


class Calibration:
    def __init__(self) -> None:
        self.fits: dict[Hashable, Fit] = {}
        self.hit_rates: defaultdict[Hashable, float] = defaultdict(lambda: 0.7)  # how often it proposes the token

    def rate(self, parent: Node) -> None:
        """Set the chance and path probability of the node's children."""
        children = parent.children.values()
        setting = traffic_of(parent.tree), parent.depth > 0, parent.skipped > 2, *parent.asked
        # A drafter that did not propose a token speaks against it, the more so the surer it is of the others.
        doubts = dict.fromkeys(parent.asked, 1.0)
        for node in children:
            for name, confidence in node.proposals.items():
                doubts[name] -= confidence
        against = [(name, math.log(max(doubt, 0.01))) for name, doubt in doubts.items()]
        total = 0.0
        for node in children:
            proposals = node.proposals
            if (fit := self.fits.get(kind := (setting, *proposals))) is None:
                fit = self.fits[kind] = Fit([name in proposals for name in doubts])
            clues = [1.0]
            for name, clue in against:
                sure = proposals.get(name)
                clues.append(clue if sure is None else math.log((sure + 1e-4) / (1.002 - sure)))
            node.rating, node.chance = (fit, clues), fit.chance(clues)
            total += node.chance
        # Only one of them can be drawn. A child stays below its parent, so the best nodes always form a tree.
        share = parent.path_prob * 0.999 / max(total, 1)
        for node in children:
            node.path_prob = node.chance * share

    def learn(self, parent: Node, drawn: int) -> None:
        """The target's token at a reached node labels all its children, verified or not."""
        for node in parent.children.values():
            fit, clues = node.rating
            fit.learn(clues, node.chance, node.token == drawn)
        right = parent.children.get(drawn)
        for name in parent.asked:
            hit, kind = right is not None and name in right.proposals, hit_kind(name, parent)
            self.hit_rates[kind] += 0.03 * (hit - self.hit_rates[kind])
