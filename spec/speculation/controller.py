"""Growing the batch's trees, and deciding how much of them to verify.

A draft pass or a tree node is added only if it raises the expected tokens per second, so trees shrink to nothing as the
batch fills or the drafts fail. To compare the two, seconds are converted to tokens at a `price`: the rate at which the
batch has lately been decoding.
"""

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import cycle, groupby
from operator import attrgetter, itemgetter

from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.speculation.calibration import Calibration, hit_kind
from draftwood.spec.speculation.drafter import Drafter
from draftwood.spec.speculation.drafter_set import DrafterSet
from draftwood.spec.speculation.pauses import Pauses
from draftwood.spec.speculation.tree import Node, Tree

LEAST_PATH_PROB = 0.02
LEAST_MARGIN = 0.04  # over the floor, for a node to be expanded. Under one with less, children gain next to nothing
PROBE_STEPS = 24  # a drafter that is not worth running still runs once in this many steps, in case it has got better
PROBE_NODES = 4
FIRST_PASS_SHARE = 0.02  # of a step. A pass is first taken to cost no more, since its first timing may hold a stall
SHORTEST_TRIAL_GAP, LONGEST_TRIAL_GAP = 6, 256  # in steps
TRIAL_FACTORS = (1.5, 0.6, 1.5, 0, 1.3, 0.8)  # of the usual tree size, in turn; 0 is plain decoding
path_prob, confidence_of = attrgetter("path_prob"), itemgetter(1)


def pass_kind(drafter: str, nodes: list[Node]) -> Hashable:
    """Passes of one kind take about as long. One at the roots also reads the kept tokens, and one may have a run."""
    skipped = sum(node.skipped for node in nodes)
    return drafter, bool(nodes and nodes[0].parent), skipped > 0, (len(nodes) + skipped).bit_length()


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
            self.gap = SHORTEST_TRIAL_GAP if self.costs.last_ratio < 0.87 else min(1.5 * self.gap, LONGEST_TRIAL_GAP)
            self.due, self.factor = self.costs.timings + self.gap, next(self.factors)
        self.was_run = False
        if self.costs.timings < self.due:
            return None
        return max(round(usual * self.factor), 1) if usual > 1.5 else 2


class Controller:
    def __init__(self, drafter_set: DrafterSet, costs: StepCosts, tree_rows: int | None, width: int) -> None:
        self.drafter_set, self.costs, self.tree_rows, self.width = drafter_set, costs, tree_rows, width
        self.calibration, self.trials, self.pauses = Calibration(), SizeTrials(costs), Pauses()
        self.fixed_rows = tree_rows  # of each tree in this step, if the user or a trial has set them
        self.pass_s: defaultdict[Hashable, float] = defaultdict(float)  # by `pass_kind`
        self.timed_beside_s = costs.seconds(1)  # what a step took when those were timed
        self.draft_calls, self.last_pass = 0, Counter[str]()  # and the one in which each drafter last ran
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
        self.draft_calls += 1
        if trees and self.drafter_set.drafters and not self.tree_rows and self.pauses.holds(trees):
            self.fixed_rows, self.rows, self.draft_s = None, 1.0, 0.0
            return
        if not self.begin(trees, other_rows):
            return
        step_s = self.costs.seconds(1, trees[0].position)
        if not 0.5 < step_s / self.timed_beside_s < 2:  # the machine's load has changed
            self.pass_s.clear()
            self.pauses.forget()
            self.timed_beside_s = step_s
        start_s = time.perf_counter()
        price = self.price(trees)
        row_s = self.row_cost_s(other_rows + len(trees), other_rows + len(trees) * self.rows)
        for tree in () if self.fixed_rows else trees:
            tree.floor = max(price * (row_s + self.costs.row_s(tree.position)), LEAST_PATH_PROB)
        candidates = self.grow(trees, price)
        if self.fixed_rows:
            chosen = [node for tree in trees for node in candidates[tree]]
        else:
            chosen = self.select(candidates, len(trees) + other_rows, price)
        for node in chosen:
            node.tree.verify(node)
        self.rows += 0.2 * (1 + len(chosen) / len(trees) - self.rows)
        took_s = time.perf_counter() - start_s
        self.draft_s += 0.2 * (took_s / len(trees) - self.draft_s)
        if not self.fixed_rows:
            rows, keys = len(trees) + other_rows, sum(tree.position for tree in trees)
            rows_s = self.costs.seconds(rows + len(chosen), 0, sum(node.tree.position for node in chosen))
            self.pauses.pay((took_s + rows_s - self.costs.seconds(rows)) / self.costs.seconds(rows, keys, keys))

    def learn(self, paths: list[list[Node]]) -> None:
        """Each path starts at a root, and its sequence holds what the target drew along it."""
        for path in paths:
            tree = path[0].tree
            for node, drawn in zip(path, tree.sequence.tokens[tree.position + 1 :], strict=False):
                if node.asked:
                    self.calibration.learn(node, drawn)
            if self.pauses.just_ended and tree.size == 1:  # a guess that was right but not trusted counts too
                was_right = tree.sequence.tokens[-1] in tree.root.children
                self.pauses.earn((was_right - tree.floor) / len(paths))
        self.count(paths)

    def count(self, paths: list[list[Node]]) -> None:
        if paths:
            tokens = sum(map(len, paths)) / len(paths)
            self.tokens += min(0.05 * len(paths), 0.3) * (tokens - self.tokens)
            self.pauses.earn(tokens - 1)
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

    def grow(self, trees: list[Tree], price: float) -> dict[Tree, list[Node]]:
        """Expand the likeliest nodes a depth at a time. Returns every node that might be worth a row."""
        candidates: dict[Tree, list[Node]] = {tree: [] for tree in trees}
        frontier = [tree.root for tree in trees if self.most_nodes(tree) > 0 and tree.max_depth > 0]
        is_probe = self.pauses.just_ended and not self.fixed_rows  # one depth shows whether drafts have got better
        while frontier and not (is_probe and frontier[0].depth):
            self.drafter_set.each(self.drafter_set.on_host, self.ask, frontier, price)
            parents, frontier = [node for node in frontier if node.children], []
            for tree, siblings in groupby(parents, attrgetter("tree")):
                born: list[Node] = []
                for parent in siblings:
                    self.calibration.rate(parent)
                    born += parent.children.values()
                born.sort(key=path_prob, reverse=True)
                born = [node for node in born[: 1 if self.width == 1 else None] if node.path_prob > tree.floor / 2]
                kept = candidates[tree] = heapq.nlargest(self.most_nodes(tree), candidates[tree] + born, path_prob)
                least = kept[-1].path_prob if len(kept) == self.most_nodes(tree) else 0.0
                least = least if self.fixed_rows else max(least, tree.floor + LEAST_MARGIN)
                frontier += [node for node in born[: self.width] if node.path_prob > least and tree.goes_on_after(node)]
        return candidates

    def ask(self, drafter: Drafter, frontier: list[Node], price: float) -> None:
        nodes = list(filter(drafter.can_expand, frontier))
        if nodes and drafter.costly and not self.fixed_rows:
            nodes = self.worth_a_pass(drafter, nodes, price)
        if not nodes:
            return
        start_s, name = time.perf_counter(), drafter.name
        for node, proposals in zip(nodes, drafter.expand(nodes), strict=True):
            node.asked.append(name)
            least = 0.0
            if drafter.costly:  # the best proposal is always kept, however low its confidence
                least = min(node.least_confidence, max(map(confidence_of, proposals), default=0.0))
            for token, confidence in proposals:
                if confidence >= least or token in node.children:
                    node.child(token).proposals[name] = confidence
        if drafter.costly:
            key, took_s = pass_kind(name, nodes), time.perf_counter() - start_s
            if not (known_s := self.pass_s[key]):  # a first timing may hold a stall, so a pass at one root bounds it
                root_s = self.pass_s[pass_kind(name, [nodes[0].tree.root])]
                known_s = min(took_s, 2 * root_s) or min(took_s / 2, FIRST_PASS_SHARE * self.timed_beside_s)
            self.pass_s[key] = known_s + 0.2 * (min(took_s, 2 * known_s) - known_s)

    def worth_a_pass(self, drafter: Drafter, nodes: list[Node], price: float) -> list[Node]:
        """The nodes whose expected gain pays for a pass of this drafter, if any do."""
        name, hit_rates, pass_s, gains = drafter.name, self.calibration.hit_rates, self.pass_s, {}
        for node in nodes:
            covered = max((max(child.proposals.values()) for child in node.children.values()), default=0.0)
            hit_rate = hit_rates[hit_kind(name, node)]
            if (gain := node.path_prob * 0.8 * hit_rate * (1 - covered**2) - node.tree.floor) > 0:
                gains[node] = gain if node.skipped else gain * drafter.pass_worth  # guesses below a run lead less far

        def profit(chosen: list[Node]) -> float:
            return sum(map(gains.__getitem__, chosen)) - price * pass_s[pass_kind(name, chosen)]

        best = max([], [node for node in gains if not node.skipped], list(gains), key=profit)
        if len(best) < len(gains):
            pass_s[pass_kind(name, list(gains))] *= 0.995  # so that a kind of pass which was once slow is tried again
        if not best and not nodes[0].depth and self.draft_calls - self.last_pass[name] >= PROBE_STEPS:
            best = nodes[:PROBE_NODES]
        if best:
            self.last_pass[name] = self.draft_calls
        return best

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
