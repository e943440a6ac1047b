"""Growing the batch's trees, and deciding how much of them to verify.

A draft pass or a tree node is added only if it raises the expected tokens per second, so trees shrink to nothing as the
batch fills or the drafts fail. To compare the two, seconds are converted to tokens at a `price`: the rate at which the
batch has lately been decoding.
"""

import heapq
import time
from collections import Counter, defaultdict
from itertools import cycle, groupby
from operator import attrgetter, itemgetter

from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.speculation.calibration import Calibration
from draftwood.spec.speculation.drafter import Drafter
from draftwood.spec.speculation.drafter_set import DrafterSet
from draftwood.spec.speculation.tree import Node, Tree

LEAST_PATH_PROB = 0.02
LONG_SHOT = 0.5  # a model's proposal is ignored if its confidence would repay less than this share of a row
PROBE_STEPS = 24  # a drafter that is not worth running still runs once in this many steps, in case it has got better
PROBE_NODES = 4
FIRST_PASS_SHARE = 0.02  # of a step. A pass is first taken to cost no more, since its first timing may hold a stall
SHORTEST_TRIAL_GAP, LONGEST_TRIAL_GAP = 6, 256  # in steps
TRIAL_FACTORS = (1.5, 0.6, 1.5, 0, 1.3, 0.8)  # of the usual tree size, in turn; 0 is plain decoding
path_prob, confidence_of = attrgetter("path_prob"), itemgetter(1)


def pass_kind(drafter: str, nodes: list[Node]) -> tuple[str, bool, int]:
    """Passes of one kind take about as long. A pass at the roots is its own kind, as it also reads the kept tokens."""
    return drafter, bool(nodes and nodes[0].parent), len(nodes).bit_length()


class SizeTrials:
    """Now and then, a step verifies trees of another size than usual, so that this size gets timed.

    Otherwise a size that is wrongly thought slow would never be used, and so never corrected. Trials come often while
    they prove quicker than expected, and ever more rarely once they do not.
    """

    def __init__(self, costs: StepCosts) -> None:
        self.costs, self.gap = costs, float(SHORTEST_TRIAL_GAP)
        self.due = self.gap  # as a count of `costs.timings`
        self.factors = cycle(TRIAL_FACTORS)
        self.factor, self.was_run = next(self.factors), False

    def rows(self, usual: float) -> int | None:
        """The size of each tree, if this step is to be a trial."""
        if self.was_run and self.costs.last_ratio > 1.4:  # a slow timing corrects the costs by little, so repeat it
            self.due = self.costs.timings + SHORTEST_TRIAL_GAP
        elif self.was_run:
            self.gap = SHORTEST_TRIAL_GAP if self.costs.last_ratio < 0.77 else min(1.5 * self.gap, LONGEST_TRIAL_GAP)
            self.due, self.factor = self.costs.timings + self.gap, next(self.factors)
        self.was_run = False
        if self.costs.timings < self.due:
            return None
        return max(round(usual * self.factor), 1) if usual > 1.5 else 2


class Controller:
    def __init__(self, drafter_set: DrafterSet, costs: StepCosts, tree_rows: int | None, width: int) -> None:
        self.drafter_set, self.costs, self.tree_rows, self.width = drafter_set, costs, tree_rows, width
        self.calibration, self.trials = Calibration(), SizeTrials(costs)
        self.fixed_rows = tree_rows  # of each tree in this step, if the user or a trial has set them
        self.pass_s: defaultdict[tuple[str, bool, int], float] = defaultdict(float)  # by `pass_kind`
        self.timed_beside_s = costs.seconds(1)  # what a step took when those were timed
        self.idle_steps: Counter[str] = Counter()
        # Recent averages for one sequence in one step.
        self.tokens, self.rows, self.draft_s = 1.0, 1.0, 0.0

    @property
    def usual_rows(self) -> float:
        return self.rows

    def begin(self, trees: list[Tree], other_rows: int) -> bool:
        """Settle whether this step's trees have a fixed size. Returns whether there is anything to draft."""
        self.fixed_rows = self.tree_rows
        if not trees or not self.drafter_set.drafters:
            return False
        if not (self.tree_rows or other_rows):
            self.fixed_rows = self.trials.rows(self.usual_rows)
            trees[0].trial_rows = self.fixed_rows or 0
        return True

    def draft(self, trees: list[Tree], other_rows: int) -> None:
        """Fill the trees, for a step that also has `other_rows` of prompts."""
        if not self.begin(trees, other_rows):
            return
        step_s = self.costs.seconds(1, trees[0].position)
        if not 0.5 < step_s / self.timed_beside_s < 2:  # the machine's load has changed
            self.pass_s.clear()
            self.timed_beside_s = step_s
        start_s = time.perf_counter()
        price = self.price(trees)
        row_s = self.row_cost_s(other_rows + len(trees), other_rows + len(trees) * self.rows)
        floors = {tree: max(price * (row_s + self.costs.row_s(tree.position)), LEAST_PATH_PROB) for tree in trees}
        candidates = self.grow(trees, price, floors)
        if self.fixed_rows:
            chosen = [node for tree in trees for node in candidates[tree]]
        else:
            chosen = self.select(candidates, len(trees) + other_rows, price)
        for node in chosen:
            node.tree.verify(node)
        self.rows += 0.2 * (1 + len(chosen) / len(trees) - self.rows)
        self.draft_s += 0.2 * ((time.perf_counter() - start_s) / len(trees) - self.draft_s)

    def learn(self, paths: list[list[Node]]) -> None:
        """Each path starts at a root, and its sequence holds what the target drew along it."""
        for path in paths:
            tree = path[0].tree
            for node, drawn in zip(path, tree.sequence.tokens[tree.position + 1 :], strict=False):
                self.calibration.learn(node, drawn)
        self.count(paths)

    def count(self, paths: list[list[Node]]) -> None:
        if paths:
            self.tokens += min(0.05 * len(paths), 0.3) * (sum(map(len, paths)) / len(paths) - self.tokens)
        if paths and (rows := paths[0][0].tree.trial_rows):  # a trial goes on until the drafters give it some nodes
            self.trials.was_run = rows == 1 or any(path[0].tree.size > 1 for path in paths)

    def most_nodes(self, tree: Tree) -> int:
        return min(tree.room, self.fixed_rows or tree.room) - 1

    def row_cost_s(self, base: int, usual: float) -> float:
        """The mean cost of a row, up to the usual number. The marginal cost beyond that would reject nearly free rows.

        It takes the higher of two means, because rows never get cheaper as a batch fills, whatever the timings say.
        """
        top_s = self.costs.seconds(usual + 1)
        lows = max(base, usual / 2), max(1, usual / 4)
        return max((top_s - self.costs.seconds(low)) / (usual + 1 - low) for low in lows)

    def price(self, trees: list[Tree]) -> float:
        """Tokens per second, if this batch did as well as recent ones. It is never below plain decoding's rate."""
        count, keys = len(trees), sum(tree.position for tree in trees)
        drafted_s = self.costs.seconds(count * self.rows, keys, keys * self.rows) + count * self.draft_s
        return count * max(self.tokens / drafted_s, 1 / self.costs.seconds(count, keys, keys))

    def grow(self, trees: list[Tree], price: float, floors: dict[Tree, float]) -> dict[Tree, list[Node]]:
        """Expand the likeliest nodes a depth at a time. Returns every node that might be worth a row."""
        candidates: dict[Tree, list[Node]] = {tree: [] for tree in trees}
        frontier = [tree.root for tree in trees if self.most_nodes(tree) > 0 and tree.max_depth > 0]
        while frontier:
            self.drafter_set.each(self.drafter_set.on_host, self.ask, frontier, price, floors)
            parents, frontier = [node for node in frontier if node.children], []
            for tree, siblings in groupby(parents, attrgetter("tree")):
                born: list[Node] = []
                for parent in siblings:
                    self.calibration.rate(parent)
                    born += parent.children.values()
                born.sort(key=path_prob, reverse=True)
                least = 0.0 if self.fixed_rows else floors[tree] / 2
                born = [node for node in born[: 1 if self.width == 1 else None] if node.path_prob > least]
                kept = candidates[tree] = heapq.nlargest(self.most_nodes(tree), candidates[tree] + born, path_prob)
                least = kept[-1].path_prob if len(kept) == self.most_nodes(tree) else 0.0
                least = least if self.fixed_rows else max(least, floors[tree])
                frontier += [node for node in born[: self.width] if node.path_prob > least and tree.goes_on_after(node)]
        return candidates

    def ask(self, drafter: Drafter, frontier: list[Node], price: float, floors: dict[Tree, float]) -> None:
        nodes = list(filter(drafter.can_expand, frontier))
        if nodes and drafter.costly and not self.fixed_rows:
            nodes = self.worth_a_pass(drafter, nodes, price, floors)
        if not nodes:
            return
        start_s, name = time.perf_counter(), drafter.name
        for node, proposals in zip(nodes, drafter.expand(nodes), strict=True):
            node.asked.append(name)
            least = 0.0
            if drafter.costly and not self.fixed_rows:  # the best proposal is always kept, however low its confidence
                least = min(
                    LONG_SHOT * floors[node.tree] / node.path_prob, max(map(confidence_of, proposals), default=0.0)
                )
            for token, confidence in proposals:
                if confidence >= least or token in node.children:
                    node.child(token).proposals[name] = confidence
        if drafter.costly:
            key, took_s = pass_kind(name, nodes), time.perf_counter() - start_s
            known_s = self.pass_s[key] or min(took_s / 2, FIRST_PASS_SHARE * self.timed_beside_s)
            self.pass_s[key] = known_s + 0.2 * (min(took_s, 2 * known_s) - known_s)

    def worth_a_pass(self, drafter: Drafter, nodes: list[Node], price: float, floors: dict[Tree, float]) -> list[Node]:
        """The nodes whose expected gain pays for a pass of this drafter, if any do."""
        name = drafter.name
        gains = {}
        for node in nodes:
            hit_rate = self.calibration.hit_rates[name, node.tree.sequence.lora_id]
            covered = max((max(child.proposals.values()) for child in node.children.values()), default=0.0)
            if (gain := node.path_prob * 0.8 * hit_rate * (1 - covered**2) - floors[node.tree]) > 0:
                gains[node] = gain
        key = pass_kind(name, list(gains))
        if drafter.pass_worth * sum(gains.values()) > price * self.pass_s[key]:
            self.idle_steps[name] = 0
            return list(gains)
        self.pass_s[key] *= 0.995  # so that a kind of pass which was once slow is tried again
        if nodes[0].depth == 0:
            self.idle_steps[name] += 1
            if self.idle_steps[name] % PROBE_STEPS == 0:
                return nodes[:PROBE_NODES]
        return []

    def select(self, candidates: dict[Tree, list[Node]], base_rows: int, price: float) -> list[Node]:
        """The best nodes of the whole batch, at the best budget. Cost rises unevenly, so every budget is compared."""
        worth = {
            node: node.path_prob - price * self.costs.row_s(tree.position)
            for tree, nodes in candidates.items()
            for node in nodes
        }
        if not worth:
            return []
        ranked = sorted(worth, key=worth.__getitem__, reverse=True)
        gain, best, budget = 0.0, -price * self.costs.seconds(base_rows), 0
        for count, node in enumerate(ranked, 1):
            gain += worth[node]
            if (profit := gain - price * self.costs.seconds(base_rows + count)) > best:
                best, budget = profit, count
        return ranked[:budget]
