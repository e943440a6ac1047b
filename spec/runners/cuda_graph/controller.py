"""The controller's choices for padded steps: a bucket of rows and a number of draft passes.

Both are made before the device's guesses can be seen, so they rest on how likely its guesses have lately been at each
depth. Which nodes fill the bucket is then up to the device.
"""

import math
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from draftwood.spec.runners.cuda_graph.buckets import MOST_DRAFTED_ROWS, batch_bucket, row_bucket, row_buckets
from draftwood.spec.runners.cuda_graph.input_buffers import CALIBRATION_KNOTS, child_hash
from draftwood.spec.runners.cuda_graph.tree_builder import DEEPEST, GUESSES
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.speculation.controller import PROBE_STEPS, Controller
from draftwood.spec.speculation.drafter import Drafter
from draftwood.spec.speculation.drafter_set import DrafterSet
from draftwood.spec.speculation.tree import Node, Tree

CONFIDENCES = np.linspace(0, 1, CALIBRATION_KNOTS) ** 2
CALIBRATION_STEPS = 8  # for which a calibration table is used
PROBE_SHARE = 0.005
HOST_SHARE = 0.35  # of the chance of the device's best guess at a depth
FEEDBACK_SEQUENCES = 8  # sequences that calibration learns from in a step


def gain_rate(sequences: int) -> float:
    return min(0.03 * sequences, 0.3)


class BucketController(Controller):
    """`draft` still runs the host's drafters, and its trees are their candidates."""

    def __init__(self, drafter_set: DrafterSet, costs: StepCosts, tree_rows: int | None, width: int) -> None:
        super().__init__(drafter_set, costs, tree_rows, width)
        self.profile = np.outer(0.7 ** np.arange(1, DEEPEST + 1), 0.3 ** np.arange(GUESSES))  # by depth and rank
        self.depth, self.steps = 4, 0
        self.depth_s: dict[int, float] = {}  # of one draft pass, by batch size
        self.verified_rows = 1.0  # a recent average, for one sequence
        self.row_floors: dict[Tree, float] = {}  # the path probability that pays for a row, in this step
        self.waited_at = 0  # the last step that waited for the one before
        # Recent averages for one sequence, over such steps.
        self.host_s = 0.0  # between that wait and this step's launch
        self.host_gain = 1.0  # tokens that only the host's drafters had guessed
        self.last_host_s = 0.0  # as `host_s`, but of the whole batch and the last two or three steps
        self.calibration_tables: dict[tuple[int, int], NDArray[np.float64]] = {}

    @property
    def usual_rows(self) -> float:
        return self.verified_rows

    def price(self, trees: list[Tree]) -> float:
        count, keys, rows = len(trees), sum(tree.position for tree in trees), self.verified_rows
        passes_s = self.depth * self.depth_s.get(batch_bucket(count), 0.0)  # the host's drafters run meanwhile
        drafted_s = self.costs.seconds(count * rows, keys, keys * rows) + max(passes_s, count * self.draft_s)
        return count * max(self.tokens / drafted_s, 1 / self.costs.seconds(row_bucket(count), keys, keys))

    def grow(self, trees: list[Tree], price: float) -> dict[Tree, list[Node]]:
        self.row_floors = {tree: tree.floor for tree in trees}
        return super().grow(trees, price)

    def ask(self, drafter: Drafter, frontier: list[Node], price: float) -> None:
        """The host's time is short, so beside a draft on the device it leaves each depth's long shots to that."""
        if self.depth and self.depth_s and not self.tree_rows:
            least = HOST_SHARE * float(self.profile[min(frontier[0].depth, DEEPEST - 1), 0])
            for node in frontier:
                node.tree.floor = max(self.row_floors[node.tree], least)
        super().ask(drafter, frontier, price)

    def plans_ahead(self, sequences: int, price: float) -> bool:
        """Planning ahead hides the host's time, but does without the host's drafters, which need to know the root.

        So those run only if their tokens pay for as much of that time as the draft's passes do not cover.
        """
        if self.tree_rows and self.drafter_set.drafters:  # a fixed size is for measuring, so every drafter runs
            return False
        if not self.drafter_set.on_host:
            return True
        exposed_s = sequences * self.host_s - self.depth * self.depth_s.get(batch_bucket(sequences), 0.0)
        # They are tried again once that would take only a small share of the time since they last ran.
        exposed_steps = price * exposed_s / (sequences * self.tokens)
        is_due = self.steps - self.waited_at >= max(PROBE_STEPS, exposed_steps / PROBE_SHARE)
        return price * exposed_s > sequences * self.host_gain and not is_due

    def observe_host(self, seconds: float, sequences: int) -> None:
        """A long copied run takes long to draft, but gains far more. So `host_s` rises no faster than `host_gain`."""
        known_s, self.waited_at = self.host_s or seconds / sequences, self.steps
        change_s = min(seconds / sequences, 2 * known_s) - known_s
        self.host_s = known_s + (gain_rate(sequences) if change_s > 0 else 0.3) * change_s
        self.last_host_s += 0.5 * (seconds - self.last_host_s)

    def observe_host_gains(self, tokens: list[int]) -> None:
        self.host_gain += gain_rate(len(tokens)) * (sum(tokens) / len(tokens) - self.host_gain)

    def choose_rows(self, trees: list[Tree], depths: list[int], base_rows: int, price: float) -> int:
        """How many drafted nodes to verify, given how deep the device has drafted for each tree."""
        known = [node.path_prob for tree in trees for node in tree.nodes[1:]]
        if not known and not any(depths):
            return 0
        if self.fixed_rows:
            return sum(map(self.most_nodes, trees))
        path_prob = np.concatenate([known, np.tile(self.profile[: max(depths)].ravel(), np.count_nonzero(depths))])
        return self.best_bucket(path_prob, trees, base_rows, price)[1] - base_rows

    def choose_depth(self, trees: list[Tree], batch_size: int, most: int, price: float) -> int:
        """How many passes to draft for the next step. The number that pays for itself moves by one at a time.

        Before a step that waits for the host's drafters, more passes are free, since the device would stand idle.
        """
        if self.tree_rows:
            return min(most, self.tree_rows - 1)
        pass_s = self.depth_s.get(batch_size, 0.0)

        def profit(depth: int) -> float:
            path_prob = np.tile(self.profile[:depth].ravel(), len(trees))
            return self.best_bucket(path_prob, trees, len(trees), price)[0] - price * depth * pass_s

        self.depth = max({min(max(self.depth + change, 0), most) for change in (-1, 0, 1)}, key=profit)
        waits = self.depth and pass_s and not self.plans_ahead(len(trees), price)
        free = min(round(self.last_host_s / pass_s), most) if waits else 0
        return max(self.depth, free) or int(self.steps % PROBE_STEPS == 0 or bool(self.fixed_rows))

    def best_bucket(
        self, path_prob: NDArray[np.float64], trees: list[Tree], base: int, price: float
    ) -> tuple[float, int]:
        """The best expected tokens, less the price of the time, and the rows that give it."""
        worth = path_prob - price * self.costs.row_s(sum(tree.position for tree in trees) // len(trees))
        gains = np.append(0, np.sort(worth[worth > 0])[::-1][:MOST_DRAFTED_ROWS].cumsum())
        buckets = row_buckets(base, base + len(gains) - 1)
        return max(
            (gains[min(rows - base, len(gains) - 1)] - price * self.costs.seconds(rows), rows) for rows in buckets
        )

    def calibration_table(self, tree: Tree, name: str) -> NDArray[np.float64]:
        """[2, CALIBRATION_KNOTS]: a drafter's calibration for this sequence, as a table for the device."""
        setting = tree.sequence.lora_id, min(math.ceil(4 * tree.sequence.sampler.metadata.temperature), 8)
        if setting not in self.calibration_tables:
            guesses = list(enumerate(CONFIDENCES.tolist()))
            rated = [self.rated(tree, depth, name, guesses).children.values() for depth in (0, 1)]
            self.calibration_tables[setting] = np.array([[node.chance for node in nodes] for nodes in rated])
        return self.calibration_tables[setting]

    def rated(self, tree: Tree, depth: int, name: str, guesses: list[tuple[int, float]]) -> Node:
        """A node outside the tree, with a drafter's guesses under it."""
        parent = Node(tree, None, 0)
        parent.depth, parent.asked = depth, [name]
        for token, confidence in guesses:
            parent.child(token).proposals[name] = confidence
        self.calibration.rate(parent)
        return parent

    def learn(self, paths: list[list[Node]]) -> None:
        """Only the averages. The rest can wait until the device is busy again."""
        self.steps += 1
        if self.steps % CALIBRATION_STEPS == 0:
            self.calibration_tables.clear()
        self.count(paths)
        if paths:
            rate = min(0.05 * len(paths), 0.3)
            self.verified_rows += rate * (sum(p[0].tree.size for p in paths) / len(paths) - self.verified_rows)

    def learn_from_host(self, tree: Tree, drawn: list[int]) -> None:
        node: Node | None = tree.root
        for token in drawn:
            if node and node.asked:
                self.calibration.learn(node, token)
                node = node.children.get(token)

    def learn_from_device(self, tree: Tree, drawn: list[int], name: str, guesses: SimpleNamespace) -> int:
        """`guesses` holds one sequence's arrays of [depths, guesses]. Returns how many of the tokens they hold."""
        path, found = 0, 0
        for depth, token in enumerate(drawn[: len(guesses.path_prob)]):
            under = (guesses.parents[depth] == path) & (guesses.path_prob[depth] > 0)
            if not under.any():
                break
            pairs = zip(guesses.tokens[depth, under].tolist(), guesses.confidence[depth, under].tolist(), strict=True)
            parent = self.rated(tree, depth, name, list(pairs))
            self.calibration.learn(parent, token)
            parent.children.clear()
            path, found = child_hash(path, token), found + (token in guesses.tokens[depth, under])
        return found

    def observe_drafts(self, path_prob: NDArray[np.float32], batch_size: int, seconds: float) -> None:
        """`path_prob` is [sequences, depths, guesses], from passes that took that long in all."""
        sequences, depths, kept = path_prob.shape
        seen = np.pad(path_prob.mean(0), ((0, 0), (0, GUESSES - kept)))
        rate = min(0.1 * sequences, 0.5) if self.depth else 0.5  # probes are rare, so each counts for more
        self.profile[:depths] += rate * (seen - self.profile[:depths])
        # Depths that were not tried are taken to fall off as the last one did.
        masses = np.append(1, self.profile[:depths].sum(1))
        fall = min(masses[-1] / max(masses[-2], 1e-9), 0.95)
        self.profile[depths:] = np.outer(fall ** np.arange(1, DEEPEST - depths + 1), self.profile[depths - 1])
        known_s = self.depth_s.get(batch_size, seconds / depths)
        self.depth_s[batch_size] = known_s + 0.2 * (min(seconds / depths, 2 * known_s) - known_s)
