"""A block draft as a drafter. The pass at the root scores every depth, and the controller searches their products."""

import torch
from torch import Tensor

from draftwood.drafts.backlog import Backlog
from draftwood.drafts.block.model import BlockModel
from draftwood.drafts.scratch import considered, make_proposals
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Drafter, Proposal
from draftwood.spec.speculation.tree import Node, Tree
from draftwood.verify_kernels.batch import Batch, Rows
from draftwood.verify_kernels.interface import Pick


class BlockDrafter(Drafter):
    name = "head"
    costly = True

    def __init__(self, model: BlockModel) -> None:
        self.model, self.kernels, self.aux_layers = model, model.kernels, model.draft.aux_layers
        self.pass_worth = max(model.depths / 2, self.pass_worth)
        self.backlog = Backlog(self.aux_layers, shift=0)
        self.logits = torch.empty(0)  # [trees * depths, vocabulary]
        self.first_rows: dict[Tree, int] = {}  # in those

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        self.first_rows.clear()
        self.backlog.add(commits, states)
        if self.backlog.is_full:
            self.write()

    def write(self) -> None:
        if entries := self.backlog.take():
            self.model.remember(entries.states, entries.rows, Batch.of(entries.chains, self.kernels.device))

    def release(self, sequence: Sequence) -> None:
        self.write()  # while its pages are still its own
        self.model.vocabulary.followed.pop(sequence, None)

    def can_expand(self, node: Node) -> bool:
        if node.parent:
            return node.tree in self.first_rows and node.depth < self.model.depths
        return node.tree.room >= self.model.draft.block_size

    def expand(self, nodes: list[Node]) -> list[list[Proposal]]:
        if not nodes[0].parent:
            self.score([node.tree for node in nodes])
        logits = self.kernels.gather(Pick(self.logits, [self.first_rows[node.tree] + node.depth for node in nodes]))
        logits = self.model.after([node.token for node in nodes], logits)
        return make_proposals(nodes, self.model.vocabulary.rank(logits, considered(nodes)))

    def score(self, trees: list[Tree]) -> None:
        self.write()
        self.model.vocabulary.follow([tree.sequence for tree in trees])
        draft, size = self.model.draft, self.model.draft.block_size
        tokens = [token for tree in trees for token in (tree.root.token, *[draft.mask_token] * (size - 1))]
        chains = [Rows.chain(tree.sequence.pages, tree.position, size) for tree in trees]
        layouts = chains, [chain._replace(bidirectional=True) for chain in chains]
        hidden = self.model(tokens, *(Batch.of(rows, self.kernels.device) for rows in layouts))
        guessing = [row for row in range(len(tokens)) if row % size >= draft.first_guess]
        self.logits = self.model.logits(self.kernels.gather(Pick(hidden, guessing)))
        self.first_rows = {tree: index * self.model.depths for index, tree in enumerate(trees)}
