"""One step between being queued and being reported, and reading its results back into trees and outputs."""

from bisect import bisect_left
from dataclasses import dataclass, field
from types import SimpleNamespace

from draftwood.spec.graphs.adjustments import Scores
from draftwood.spec.graphs.graphs import Mark
from draftwood.spec.graphs.stage import Shape
from draftwood.spec.report import TARGET, Output
from draftwood.spec.scheduler import Chunk
from draftwood.spec.sequence import Sequence
from draftwood.spec.tree import Node, Tree
from draftwood.verify_kernels.batch import MAX_TREE_ROWS


@dataclass
class Drafts:
    """The passes that the device runs between two steps."""

    name: str
    depth: int
    seat_bucket: int
    seats: dict[Sequence, int]
    began: Mark
    ended: Mark
    guesses: SimpleNamespace = field(default_factory=SimpleNamespace)  # `Growth.guesses`, once fetched


@dataclass
class Flight:
    chunks: list[Chunk]
    offered: list[Tree]  # by the host's drafters
    drafts: Drafts | None  # by the device's
    price: float  # of a second, in tokens
    budget: int  # rows for drafted nodes
    shape: Shape
    draw_rows: list[int]
    staged: SimpleNamespace = field(default_factory=SimpleNamespace)  # the `Stage`, once fetched
    scores: Scores | None = None
    failures: dict[int, str] = field(default_factory=dict)  # of grammars, by row

    @property
    def sequences(self) -> list[Sequence]:
        """By seat."""
        return [chunk.sequence for chunk in self.chunks] + [tree.sequence for tree in self.offered]

    def rows(self, seat: int) -> range:
        return range(*self.staged.row_starts[seat : seat + 2].tolist())

    def logits_index(self, row: int) -> int:
        return bisect_left(self.draw_rows, row)

    def verified(self, seat: int) -> Tree:
        """The tree that the device picked for this seat."""
        offered, rows, staged = self.offered[seat - len(self.chunks)], self.rows(seat), self.staged
        tree = Tree(offered.sequence)
        if len(rows) == 1:
            return tree
        twins: list[Node | None] = [offered.root]  # the host's node with the same path
        columns = (staged.tokens[rows], staged.branches[rows], staged.picked[seat], staged.node_reach[seat])
        for token, branch, picked, reach in zip(*(column[1 : len(rows)].tolist() for column in columns), strict=True):
            above = (branch & (1 << len(twins)) - 1).bit_length() - 1
            node, uncle = Node(tree, tree.nodes[above], token), twins[above]
            twins.append(twin := uncle.children.get(token) if uncle else None)
            node.reach, node.offers = reach, dict(twin.offers) if twin else {}
            if self.drafts and picked >= MAX_TREE_ROWS:
                confidences = self.drafts.guesses.confidence[self.drafts.seats[tree.sequence]]
                node.offers[self.drafts.name] = float(confidences.flat[picked - MAX_TREE_ROWS])
            tree.verify(node)
        return tree

    def follow_path(self, seat: int, output: Output) -> list[Node]:
        """Give the sequence the tokens along the device's walk, up to one that ends it. Returns the nodes drawn at."""
        tree, start = self.verified(seat), self.rows(seat).start
        path = [node for node in tree.nodes if self.staged.kept[start + node.row]]
        for at, child in enumerate([*path[1:], None]):
            self.take(tree.sequence, start + path[at].row, child, output)
            if output.finish:
                return path[: at + 1]
        return path

    def take(self, sequence: Sequence, row: int, child: Node | None, output: Output) -> None:
        if (token := int(self.staged.drawn[row])) < 0:
            output.finish, output.error = "error", self.failures.get(row, "no token has a finite logit")
            return
        if self.scores and (alternatives := sequence.request.logprobs) is not None:
            output.logprobs.append(self.scores.at(self.logits_index(row), alternatives))
        output.tokens.append(token)
        output.sources.append(child.source if child else TARGET)
        output.accepted_predictions += bool(child and "prediction" in child.offers)
        output.finish = sequence.append(token)
