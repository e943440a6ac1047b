"""One step between being queued and being reported, and reading its results back into trees and outputs."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from operator import not_
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from draftwood.spec.outputs import TARGET, Logprobs, Output
from draftwood.spec.runners.base import emit
from draftwood.spec.runners.cuda_graph.graphs import Event
from draftwood.spec.runners.cuda_graph.input_buffers import Shape
from draftwood.spec.runners.cuda_graph.packed_buffer import download
from draftwood.spec.sampling.logits_processors import Path
from draftwood.spec.sampling.sampler import Sampler
from draftwood.spec.scheduling.scheduler import Chunk
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import RankedTree
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.batch import MAX_TREE_ROWS


class Scores:
    """Logprobs of every row, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int) -> None:
        totals = logits.logsumexp(1, keepdim=True)
        values, best = logits.topk(min(alternatives, logits.shape[1]))
        self.own = download(logits.gather(1, tokens.clamp(min=0)[:, None]) - totals)
        self.best, self.values = download(best), download(values - totals)

    def at(self, index: int, alternatives: int) -> Logprobs:
        top = zip(self.best[index].tolist(), self.values[index].tolist(), strict=True)
        return Logprobs(float(self.own[index]), sorted(top, key=lambda pair: (-pair[1], pair[0]))[:alternatives])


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

    @cached_property
    def seconds(self) -> float:
        """The device must have finished them."""
        return self.ended.seconds_since(self.began)


class PickedRows(NamedTuple):
    """By row. What they hold for roots and prompts means nothing."""

    labels: list[tuple[str, int]]  # the source and the depth
    contents: list[tuple[int, int, float, bool, float]]  # token, branch, path probability, by the device, how surely


@dataclass
class InFlightStep:
    chunks: list[Chunk]
    proposed: list[Tree]  # by the host's drafters
    drafts: Drafts | None  # by the device's
    price: float  # of a second, in tokens
    budget: int  # rows for drafted nodes
    shape: Shape
    draw_rows: list[int]
    ahead: bool  # whether it was planned before the step before it had ended
    began: Event
    stage_s: dict[str, float]
    picked: Event | None = None  # after which `fetched` holds the trees, if a logits processor reads them
    ended: Event | None = None  # None until its draws are queued
    finished: bool = False  # whether the host has read its results
    hidden: Tensor = field(init=False)
    aux_states: dict[int, Tensor] = field(default_factory=dict)
    fetched: SimpleNamespace = field(default_factory=SimpleNamespace)  # the `InputBuffers`, once fetched
    scores: Scores | None = None
    failures: dict[int, str] = field(default_factory=dict)  # of logits processors, by row of logits

    @cached_property
    def sequences(self) -> list[Sequence]:
        """By batch index."""
        return [chunk.sequence for chunk in self.chunks] + [tree.sequence for tree in self.proposed]

    @property
    def samplers(self) -> list[Sampler]:
        return [sequence.sampler for sequence in self.sequences]

    def rows(self, batch_index: int) -> range:
        return range(*self.row_starts[batch_index : batch_index + 2])

    @cached_property
    def row_starts(self) -> list[int]:
        return self.fetched.row_starts[: len(self.sequences) + 1].tolist()

    @cached_property
    def picked_rows(self) -> PickedRows:
        """Read for the whole batch at once."""
        fetched, first, rows = self.fetched, self.row_starts[len(self.chunks)], slice(self.row_starts[-1])
        owners = fetched.owners[rows]
        at = owners, np.clip(np.arange(len(owners)) - fetched.row_starts[owners], 0, MAX_TREE_ROWS - 1)
        guesses, confidences = fetched.picked[at] - MAX_TREE_ROWS, np.zeros(len(owners))
        sources = np.full(len(owners), self.drafts.name if self.drafts else TARGET, object)
        if self.drafts:
            table = self.drafts.guesses.confidence
            confidences = table.reshape(len(table), -1)[fetched.last_index[owners], guesses.clip(min=0)]
        for row in (first + np.flatnonzero((guesses[first:] < 0) & (at[1][first:] > 0))).tolist():
            sources[row] = self.proposed[owners[row] - len(self.chunks)].nodes[guesses[row] + MAX_TREE_ROWS].source
        labels = zip(sources.tolist(), (fetched.positions[rows] - fetched.roots[owners]).tolist(), strict=True)
        columns = fetched.tokens[rows], fetched.branches[rows], fetched.node_path_probs[at], guesses >= 0, confidences
        return PickedRows(list(labels), list(zip(*(column.tolist() for column in columns), strict=True)))

    def logits_index(self, row: int) -> int:
        return bisect_left(self.draw_rows, row)

    def paths(self, batch_index: int) -> list[tuple[Path, int]]:
        """As `LogitsRows` has them. A chunk has a row of logits only if it ends its prompt."""
        rows = self.rows(batch_index)
        if self.sequences[batch_index].ended:
            return []
        if batch_index < len(self.chunks):
            sequence, size = self.chunks[batch_index]
            return [((), self.logits_index(rows[-1]))] if size == sequence.pending else []
        tree, first = self.verified(batch_index), self.logits_index(rows.start)
        paths = [(tuple(node.path()), first + node.row) for node in tree.nodes]
        tree.dispose()
        return paths

    def verified(self, batch_index: int, wanted: list[bool] | None = None) -> Tree:
        """The tree that the device picked for this sequence. Only the `wanted` rows become nodes, if that is given."""
        proposed, rows = self.proposed[batch_index - len(self.chunks)], self.rows(batch_index)
        tree = Tree(proposed.sequence)
        tree.predictor, tree.confidential = proposed.predictor, proposed.confidential
        tree.trial_rows = proposed.trial_rows
        if len(rows) == 1:
            return tree
        labels, contents = self.picked_rows
        built: dict[int, tuple[Node, Node | None]] = {0: (tree.root, proposed.root)}  # with the host's of the same path
        for row in compress(range(1, len(rows)), wanted[1:]) if wanted else range(1, len(rows)):
            token, branch, path_prob, by_device, confidence = contents[rows.start + row]
            parent, uncle = built[(branch & (1 << row) - 1).bit_length() - 1]
            node, twin = built[row] = Node(tree, parent, token), uncle.children.get(token) if uncle else None
            node.row, node.path_prob, node.proposals = row, path_prob, dict(twin.proposals) if twin else {}
            if self.drafts and by_device:
                node.proposals[self.drafts.name] = confidence
            tree.nodes.append(node)
        tree.rejected = list(compress(labels[rows.start : rows.stop], map(not_, wanted or ())))
        return tree

    def follow_path(self, batch_index: int, output: Output) -> list[Node]:
        """Give the sequence the tokens along the device's walk, up to one that ends it. Returns the nodes drawn at."""
        rows, proposed = self.rows(batch_index), self.proposed[batch_index - len(self.chunks)]
        kept = self.fetched.kept[rows.start : rows.stop].tolist()
        tree = self.verified(batch_index, None if proposed.predictor or proposed.sequence.request.trace else kept)
        path = [node for node in tree.nodes if kept[node.row]]
        for at, child in enumerate([*path[1:], None]):
            self.take(tree.sequence, rows.start + path[at].row, child, output)
            if output.finish:
                return path[: at + 1]
        return path

    def ranked_trees(self) -> list[RankedTree]:
        fetched, ranked = self.fetched, []
        for batch_index, tree in enumerate(self.proposed, len(self.chunks)):
            if tree.recycles:
                rows = self.rows(batch_index)
                draws = slice(first := self.logits_index(rows.start), first + len(rows))
                nodes = fetched.tokens[rows].tolist(), fetched.branches[rows].tolist()
                best = fetched.best_tokens[draws].tolist(), fetched.best_logprobs[draws].tolist()
                ranked.append(RankedTree(tree.sequence, tree.position, *nodes, *best))
        return ranked

    def take(self, sequence: Sequence, row: int, child: Node | None, output: Output) -> None:
        """Give the sequence the token that was sampled at a row."""
        if (token := int(self.fetched.drawn[row])) < 0:
            output.finish = "error"
            output.error = self.failures.get(self.logits_index(row), "no token has a finite logit")
            return
        if self.scores and (alternatives := sequence.request.logprobs) is not None:
            output.logprobs.append(self.scores.at(self.logits_index(row), alternatives))
        emit(sequence, token, child, output)
