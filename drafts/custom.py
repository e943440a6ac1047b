"""Drafters that users write: a function from the tokens so far to guesses at the next one."""

from collections.abc import Callable, Mapping
from operator import index

from torch import Tensor

from draftwood.spec.engine import Engine
from draftwood.spec.errors import UserError
from draftwood.spec.outputs import SOURCES
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Commit, Proposal
from draftwood.spec.speculation.tree import Node

Propose = Callable[[list[int]], Mapping[int, float]]


class CustomDrafter:
    aux_layers: tuple[int, ...] = ()
    costly = False

    def __init__(self, name: str, propose: Propose, vocab_size: int) -> None:
        if not isinstance(name, str) or not name or name in SOURCES:
            raise UserError(f"a drafter's name must be text other than {', '.join(SOURCES)}, not {name!r}")
        if not callable(propose):
            raise UserError(f"the drafter {name} must be a function of the tokens so far")
        self.name, self.propose, self.vocab_size = name, propose, vocab_size

    def can_expand(self, node: Node) -> bool:
        return True

    def expand(self, nodes: list[Node]) -> list[list[Proposal]]:
        return [self.checked(self.propose(node.tree.sequence.tokens + node.path())) for node in nodes]

    def checked(self, guesses: Mapping[int, float]) -> list[Proposal]:
        """A token outside the vocabulary would fail the whole batch's forward pass."""
        proposals = [Proposal(index(token), float(chance)) for token, chance in guesses.items()]
        if not all(0 <= token < self.vocab_size and 0 <= chance <= 1 for token, chance in proposals):
            raise UserError(f"it must map token ids from 0 to {self.vocab_size - 1} to chances from 0 to 1")
        return proposals

    def commit(self, commits: list[Commit], states: dict[int, Tensor]) -> None:
        """Each call gets all the tokens, so there is nothing to keep."""

    def release(self, sequence: Sequence) -> None:
        """Nothing is kept."""


def add_drafters(engine: Engine, functions: Mapping[str, Propose]) -> None:
    """The engine is warm by now, so a function only ever sees its owner's requests."""
    if not isinstance(functions, Mapping):
        raise UserError("drafters must map a name to each function")
    for name, propose in functions.items():
        engine.runner.drafter_set.drafters.insert(0, CustomDrafter(name, propose, engine.info.vocab_size))
