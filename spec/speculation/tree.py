"""The candidates for one sequence's next tokens."""

from typing import Any

from draftwood.spec.outputs import TARGET, TraceNode
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.verify_kernels.batch import Rows

LONG_SHOT = 0.5  # a proposal may be ignored if its confidence would repay less than this share of a row


class Node:
    __slots__ = (
        "asked",
        "chance",
        "children",
        "depth",
        "parent",
        "path_prob",
        "proposals",
        "rating",
        "row",
        "skipped",
        "token",
        "tree",
    )

    def __init__(self, tree: "Tree", parent: "Node | None", token: int) -> None:
        self.tree, self.parent, self.token = tree, parent, token
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[int, Node] = {}
        self.asked: list[str] = []  # the drafters that have guessed what follows it
        self.proposals: dict[str, float] = {}  # the confidence of each drafter that proposed it
        self.rating: Any = None  # how calibration arrived at its chance
        self.chance = 1.0  # that the target draws it, given that the walk has reached its parent
        self.path_prob = 1.0  # that the walk reaches it
        self.row = -1  # among the tree's verified nodes, if it is one
        self.skipped = 0  # how many nodes straight above it the draft model has not guessed at, if it could go on here

    @property
    def least_confidence(self) -> float:
        """Of a proposal under it that is worth making."""
        return LONG_SHOT * self.tree.floor / self.path_prob if self.tree.floor else 0.0

    @property
    def source(self) -> str:
        return max(self.proposals, key=self.proposals.__getitem__, default=TARGET)

    @property
    def predicted(self) -> bool:
        """Whether the caller's own prediction proposed it, which usage counts."""
        return self.tree.predictor in self.proposals

    def child(self, token: int) -> "Node":
        if (node := self.children.get(token)) is None:
            node = self.children[token] = Node(self.tree, self, token)
        return node

    def path(self) -> list[int]:
        """The tokens after the root, down to this one."""
        tokens, node = [], self
        while node.parent:
            tokens.append(node.token)
            node = node.parent
        return tokens[::-1]

    def family(self) -> list["Node"]:
        nodes = [self]
        for node in nodes:  # the list grows meanwhile
            nodes += node.children.values()
        return nodes


class Tree:
    """The root is the sequence's last token, which has been drawn but not yet computed."""

    def __init__(self, sequence: Sequence, room: int = 1, max_depth: int = 0) -> None:
        self.sequence, self.max_depth = sequence, max_depth
        self.room = room  # slots from the root's on that the sequence's pages have
        self.position = len(sequence.tokens) - 1  # the root's
        self.root = Node(self, None, sequence.tokens[-1])
        self.nodes: list[Node] = []  # those to verify, each after its parent
        self.branches: list[int] = []
        self.rejected: list[tuple[str, int]] = []  # the source and depth of rows that a runner made no node for
        self.predictor: str | None = None  # the drafter that copies from the request's prediction, if one has
        self.confidential = False  # whether some guess was copied from another request
        self.trial_rows = 0  # its size, if the controller set that only to time it
        self.floor = 0.0  # the least path probability that repays a row, or 0 if its size is fixed
        self.recycles = False  # whether a drafter wants the target's top tokens at its rows
        self.verify(self.root)

    @property
    def size(self) -> int:
        """Its rows in the target's pass."""
        return len(self.nodes) + len(self.rejected)

    def goes_on_after(self, node: Node) -> bool:
        return node.depth < self.max_depth and node.token not in self.sequence.end_tokens

    def verify(self, node: Node) -> None:
        node.row = len(self.nodes)
        self.nodes.append(node)
        self.branches.append((self.branches[node.parent.row] if node.parent else 0) | 1 << node.row)

    def rows(self) -> Rows:
        return Rows(self.sequence.pages, [self.position] * len(self.nodes), self.branches, self.sequence.state_slot)

    def trace(self, path: list[Node]) -> list[TraceNode]:
        if self.confidential:  # hiding only the copied guesses would leave gaps, and siblings' odds, to read them from
            return [TraceNode(n.token, n.depth - 1, n.source, n.path_prob, True) for n in path]
        return [
            TraceNode(n.token, n.parent.row if n.parent else -1, n.source, n.path_prob, n in path) for n in self.nodes
        ]

    def dispose(self) -> None:
        """Break the cycles between nodes, so that no step has to wait for the garbage collector."""
        for node in self.root.family():
            node.children.clear()
        del self.root, self.nodes
