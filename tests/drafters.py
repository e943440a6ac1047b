"""Deliberately bad and deliberately perfect drafters."""

import random

from draftwood.spec.speculation.drafter import Drafter, Proposal


class Scripted(Drafter):
    def expand(self, nodes):
        return [self.guess(node) for node in nodes]


class RandomDrafter(Scripted):
    name = "random"

    def __init__(self, vocab_size, seed=0):
        self.vocab_size, self.rng = vocab_size, random.Random(seed)

    def guess(self, node):
        return [Proposal(self.rng.randrange(self.vocab_size), self.rng.random()) for _ in range(self.rng.randrange(5))]


class RightDrafter(Scripted):
    """Knows each request's answer, by id."""

    name = "right"

    def __init__(self, answers):
        self.answers = answers

    def next_token(self, node):
        request = node.tree.sequence.request
        answer, at = self.answers[request.id], node.tree.position + node.depth + 1 - len(request.prompt)
        return answer[at] if at < len(answer) else 3  # past the end it keeps guessing, to tempt an overrun

    def guess(self, node):
        return [Proposal(self.next_token(node), 0.95)]


class WrongDrafter(RightDrafter):
    name = "wrong"

    def guess(self, node):
        return [Proposal(3 if self.next_token(node) != 3 else 4, 0.99)]
