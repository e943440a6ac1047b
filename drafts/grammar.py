"""The request's grammar as a drafter: where it leaves one continuation, propose it (jump-forward decoding)."""

from typing import Any

from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Drafter, Proposal
from draftwood.spec.speculation.tree import Node


class Lookahead:
    """A copy of one sequence's matcher, so that looking ahead never moves the sampler's."""

    def __init__(self, matcher: Any, length: int) -> None:
        self.matcher, self.length = matcher.deep_copy(), length
        self.forced: dict[tuple[int, ...], int] = {}  # the token that must follow each path of this step's tree

    def catch_up(self, tokens: list[int]) -> None:
        if len(tokens) > self.length:
            self.matcher.consume_tokens(tokens[self.length :])
            self.length, self.forced = len(tokens), {}

    def forced_after(self, path: list[int], max_depth: int) -> int | None:
        if tuple(path) not in self.forced and self.matcher.validate_tokens(path) == len(path):
            self.matcher.consume_tokens(path)
            run = (path + self.matcher.compute_ff_tokens())[:max_depth]
            self.matcher.rollback(len(path))
            self.forced |= {tuple(run[:depth]): run[depth] for depth in range(len(path), len(run))}
        return self.forced.get(tuple(path))


class GrammarDrafter(Drafter):
    name = "grammar"

    def __init__(self) -> None:
        self.lookaheads: dict[Sequence, Lookahead] = {}

    def can_expand(self, node: Node) -> bool:
        return node.tree.sequence.sampler.grammar is not None

    def expand(self, nodes: list[Node]) -> list[list[Proposal]]:
        tokens = (self.lookahead(node.tree.sequence).forced_after(node.path(), node.tree.max_depth) for node in nodes)
        return [[] if token is None else [Proposal(token, 1.0)] for token in tokens]

    def lookahead(self, sequence: Sequence) -> Lookahead:
        if sequence not in self.lookaheads:
            assert sequence.sampler.grammar
            self.lookaheads[sequence] = Lookahead(sequence.sampler.grammar.matcher, len(sequence.tokens))
        self.lookaheads[sequence].catch_up(sequence.tokens)
        return self.lookaheads[sequence]

    def release(self, sequence: Sequence) -> None:
        self.lookaheads.pop(sequence, None)
