"""An ordinary small model as a drafter. Its keys lie in a cache of its own, under the sequence's page numbers."""

from torch import Tensor

from draftwood.drafts.scratch import Scratch, considered, make_proposals
from draftwood.spec.models.model import Model
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Drafter, Proposal
from draftwood.spec.speculation.tree import Node
from draftwood.verify_kernels.batch import PAGE_TOKENS, Batch, Rows
from draftwood.verify_kernels.interface import Pick


class ModelDrafter(Drafter):
    """It catches up on kept tokens when it next drafts, or when a page fills and others may come to share it."""

    name = "model"
    costly = True

    def __init__(self, model: Model, vocab_size: int, width: int) -> None:
        self.model, self.width = model, width
        self.vocab_size = min(vocab_size, model.architecture.vocab_size)  # either may be padded
        self.max_depth = model.architecture.shortest_window
        self.behind: dict[Sequence, range] = {}  # positions that the target has computed and this model has not
        self.scratch = Scratch()

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        self.scratch.clear()
        due = []
        for sequence, start, rows in commits:
            owed = self.behind.get(sequence)
            first = owed.start if owed is not None and owed.stop == start else start
            self.behind[sequence] = range(first, start + len(rows))
            if first // PAGE_TOKENS < (start + len(rows)) // PAGE_TOKENS or len(rows) > PAGE_TOKENS:
                due.append(sequence)
        if due:
            self.catch_up(due, extra=0)

    def release(self, sequence: Sequence) -> None:
        self.behind.pop(sequence, None)

    def can_expand(self, node: Node) -> bool:
        if node.parent:
            return node.depth < self.max_depth and self.scratch.has_room(node, self.width)
        return self.behind.get(node.tree.sequence, range(0)).stop == node.tree.position

    def expand(self, nodes: list[Node]) -> list[list[Proposal]]:
        rows = self.scratch.place(nodes)
        if nodes[0].parent:
            hidden = self.forward([node.token for node in nodes], rows)
        else:
            hidden = self.catch_up([node.tree.sequence for node in nodes], extra=1)
        logits = self.model.lm_head(hidden)[:, : self.vocab_size].contiguous()
        return make_proposals(nodes, self.model.kernels.rank(logits, considered(nodes)))

    def catch_up(self, sequences: list[Sequence], extra: int) -> Tensor:
        """Compute what is owed and `extra` tokens more. Returns each sequence's last hidden state."""
        tokens: list[int] = []
        rows, ends = [], []
        for sequence in sequences:
            owed = self.behind[sequence]
            tokens += sequence.tokens[owed.start : owed.stop + extra]
            rows.append(Rows.chain(sequence.pages, owed.start, len(owed) + extra))
            ends.append(len(tokens) - 1)
            self.behind[sequence] = range(owed.stop, owed.stop)
        return self.model.kernels.gather(Pick(self.forward(tokens, rows), ends))

    def forward(self, tokens: list[int], rows: list[Rows]) -> Tensor:
        known = [min(token, self.vocab_size - 1) for token in tokens]
        return self.model(known, Batch.of(rows, self.model.kernels.device))[0]
