"""One step between being queued and being reported, and reading its results back into trees and outputs."""

from bisect import bisect_left
from dataclasses import dataclass, field
from types import SimpleNamespace

from draftwood.spec.outputs import Output
from draftwood.spec.runners.cuda_graph.graphs import Event
from draftwood.spec.runners.cuda_graph.input_buffers import Shape
from draftwood.spec.runners.cuda_graph.logits_processors import Scores
from draftwood.spec.sampling.walk import emit
from draftwood.spec.scheduling.scheduler import Chunk
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.batch import MAX_TREE_ROWS


@dataclass
class Drafts:
    """The passes that the device runs between two steps."""

    name: str
    depth: int
    batch_size: int
    batch_indices: dict[Sequence, int]
    began: Event
    ended: Event
    guesses: SimpleNamespace = field(default_factory=SimpleNamespace)  # `DeviceTreeBuilder.guesses`, once fetched


@dataclass
class InFlightStep:
    chunks: list[Chunk]
    proposed: list[Tree]  # by the host's drafters
    drafts: Drafts | None  # by the device's
    price: float  # of a second, in tokens
    budget: int  # rows for drafted nodes
    shape: Shape
    draw_rows: list[int]
    fetched: SimpleNamespace = field(default_factory=SimpleNamespace)  # the `InputBuffers`, once fetched
    scores: Scores | None = None
    failures: dict[int, str] = field(default_factory=dict)  # of grammars, by row

    @property
    def sequences(self) -> list[Sequence]:
        """By batch index."""
        return [chunk.sequence for chunk in self.chunks] + [tree.sequence for tree in self.proposed]

    def rows(self, batch_index: int) -> range:
        return range(*self.fetched.row_starts[batch_index : batch_index + 2].tolist())

    def logits_index(self, row: int) -> int:
        return bisect_left(self.draw_rows, row)

    def verified(self, batch_index: int) -> Tree:
        """The tree that the device picked for this sequence."""
        proposed, rows, fetched = self.proposed[batch_index - len(self.chunks)], self.rows(batch_index), self.fetched
        tree = Tree(proposed.sequence)
        tree.predictor, tree.confidential = proposed.predictor, proposed.confidential
        if len(rows) == 1:
            return tree
        twins: list[Node | None] = [proposed.root]  # the host's node with the same path
        columns = (
            fetched.tokens[rows],
            fetched.branches[rows],
            fetched.picked[batch_index],
            fetched.node_path_probs[batch_index],
        )
        for token, branch, picked, path_prob in zip(
            *(column[1 : len(rows)].tolist() for column in columns), strict=True
        ):
            above = (branch & (1 << len(twins)) - 1).bit_length() - 1
            node, uncle = Node(tree, tree.nodes[above], token), twins[above]
            twins.append(twin := uncle.children.get(token) if uncle else None)
            node.path_prob, node.proposals = path_prob, dict(twin.proposals) if twin else {}
            if self.drafts and picked >= MAX_TREE_ROWS:
                confidences = self.drafts.guesses.confidence[self.drafts.batch_indices[tree.sequence]]
                node.proposals[self.drafts.name] = float(confidences.flat[picked - MAX_TREE_ROWS])
            tree.verify(node)
        return tree

    def follow_path(self, batch_index: int, output: Output) -> list[Node]:
        """Give the sequence the tokens along the device's walk, up to one that ends it. Returns the nodes drawn at."""
        tree, start = self.verified(batch_index), self.rows(batch_index).start
        path = [node for node in tree.nodes if self.fetched.kept[start + node.row]]
        for at, child in enumerate([*path[1:], None]):
            self.take(tree.sequence, start + path[at].row, child, output)
            if output.finish:
                return path[: at + 1]
        return path

    def take(self, sequence: Sequence, row: int, child: Node | None, output: Output) -> None:
        """Give the sequence the token that was sampled at a row."""
        if (token := int(self.fetched.drawn[row])) < 0:
            output.finish, output.error = "error", self.failures.get(row, "no token has a finite logit")
            return
        if self.scores and (alternatives := sequence.request.logprobs) is not None:
            output.logprobs.append(self.scores.at(self.logits_index(row), alternatives))
        emit(sequence, token, child, output)
