"""How drafters, and anything else that follows the target's work, plug into the engine."""

from abc import abstractmethod
from typing import NamedTuple, Protocol

from torch import Tensor

from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.tree import Node

RECYCLED_TOKENS = 6  # of each verified row


class Commit(NamedTuple):
    """Tokens of one sequence that the target has just computed for good: a prompt chunk, or a kept path."""

    sequence: Sequence  # its `tokens` already hold what this step drew
    start: int  # the first token's position
    rows: list[int]  # each token's row in the step's hidden states


class RankedTree(NamedTuple):
    """A verified tree, with the target's best tokens after each node. Every list has an element for each row."""

    sequence: Sequence
    position: int  # the root's
    tokens: list[int]
    branches: list[int]  # as `Rows` has them
    best_tokens: list[list[int]]  # the best first
    best_logits: list[list[float]]


class Observer(Protocol):
    """Follows the target's work. A subclass overrides the hooks that it needs."""

    name: str
    aux_layers: tuple[int, ...] = ()  # the layers whose inputs it reads

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        """Called after every step. `states[layer]` is [rows, hidden]."""
        return

    def release(self, sequence: Sequence) -> None:
        """The sequence has finished, or is about to lose its pages. It may come back, from any earlier position."""
        return


class Proposal(NamedTuple):
    token: int
    confidence: float  # the drafter's own guess at the chance, from 0 to 1; the controller calibrates it


class Drafter(Observer):
    """Proposes tokens when the controller asks."""

    costly = False  # whether a call to `expand` runs a model
    pass_worth = 1.6  # what a pass is worth for each token that it is expected to add, since it opens deeper ones too

    def can_expand(self, node: Node) -> bool:
        return True

    @abstractmethod
    def expand(self, nodes: list[Node]) -> list[list[Proposal]]:
        """Guess the token after each node. All have one depth, and the nodes of one tree are neighbours."""

    def recycle(self, trees: list[RankedTree]) -> None:
        """Called after a step, with the trees on which some drafter has set `recycles`."""
        return
