"""Lookup: one guess from all that is known without a pass of any model.

It mixes three things: what followed the same tokens earlier in the request, what the target gave as its best tokens at
rows that it has verified for the request (Token Recycling), and the prior's n-grams.
"""

from collections import defaultdict
from math import exp
from operator import itemgetter

from draftwood.drafts.model_free.ngram import LONGEST_MATCH, NgramDrafter, continuations, spell
from draftwood.drafts.model_free.prior import LONGEST_CONTEXT, Prior, count_ngrams
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.speculation.drafter import Proposal, RankedTree
from draftwood.spec.speculation.tree import Node

MOST_PROPOSALS = 10
# The weights of the mixture, fitted to answers that the prior did not hold. A token that none of them knows has 1.
COPY_WEIGHT = 4.0  # times the odds that a copy goes on
PRIOR_WEIGHTS = [1.2 * 1.5**length for length in range(LONGEST_CONTEXT + 1)]  # by the longest context that it knows
PAIR_WEIGHT, TOKEN_WEIGHT, POSITION_WEIGHT = 9.0, 2.5, 0.5  # of a recycled row, by what it has in common with a node
# A copy alone is used where it is this sure, and where only a proposal this sure would be worth making.
SURE_COPY, DEAR_ROW = 0.88, 0.2
LEAST_CHANCE, ROWS_OF_A_POSITION, MOST_PAIRS = 0.01, 4, 4096

Row = list[tuple[int, float]]  # the target's likeliest tokens after a node, and their probabilities
chance_of = itemgetter(1)


class RecycledRows:
    """Of one sequence. Rejected nodes count too, and they are most of them."""

    def __init__(self) -> None:
        self.by_pair: dict[tuple[int, int], Row] = {}  # the latest after each two tokens
        self.by_token: dict[int, list[Row]] = {}  # the latest two
        self.by_position: dict[int, list[Row]] = {}  # of the last tree. A rejected word is often a synonym of the right

    def add(self, tree: RankedTree) -> None:
        if len(self.by_pair) > MOST_PAIRS:
            self.by_pair, self.by_token = {}, {}
        by_pair, by_token, self.by_position = self.by_pair, self.by_token, defaultdict(list)
        for at in reversed(range(len(tree.tokens))):  # the likelier nodes come first, and are to stay
            token, above = tree.tokens[at], tree.branches[at] & (1 << at) - 1
            before = tree.tokens[above.bit_length() - 1] if above else tree.sequence.tokens[tree.position - 1]
            row = by_pair[before, token] = likeliest(tree.best_tokens[at], tree.best_logits[at])
            by_token[token] = [row, latest[0]] if (latest := by_token.get(token)) else [row]
            self.by_position[tree.position + above.bit_count()].append(row)

    def like(self, tail: list[int], position: int) -> list[tuple[float, Row]]:
        """The rows that tell of a node, with their weights."""
        rows = [(PAIR_WEIGHT, row)] if (row := self.by_pair.get((tail[-2], tail[-1]))) else []
        for row in self.by_token.get(tail[-1], ()):
            rows.append((TOKEN_WEIGHT, row))
        for row in self.by_position.get(position, [])[-ROWS_OF_A_POSITION:]:
            rows.append((POSITION_WEIGHT, row))
        return rows


class LookupDrafter(NgramDrafter):
    def __init__(self, prior: Prior | None = None) -> None:
        """A model that has no tokenizer has no prior."""
        super().__init__()
        self.prior = prior or Prior(count_ngrams([], 1))
        self.recycled = defaultdict[Sequence, RecycledRows](RecycledRows)

    def expand(self, nodes: list[Node]) -> list[list[Proposal]]:
        return list(map(self.propose, nodes))

    def propose(self, node: Node) -> list[Proposal]:
        tree, path, least = node.tree, node.path(), node.least_confidence
        text = self.text(tree.sequence) + spell(path)
        copied = continuations(text, text[-LONGEST_MATCH:])
        sureness = sum(map(chance_of, copied))
        if least > DEAR_ROW or sureness > SURE_COPY:
            return copied
        tree.recycles, tail = True, (tree.sequence.tokens[-LONGEST_CONTEXT:] + path)[-LONGEST_CONTEXT:]
        rows, contexts = self.recycled[tree.sequence].like(tail, tree.position + node.depth), self.prior.contexts(tail)
        copy_weight, prior_weight = COPY_WEIGHT / (1 - sureness), PRIOR_WEIGHTS[len(contexts) - 1]
        total = 1 + copy_weight * sureness + prior_weight
        weights = {token: copy_weight * confidence for token, confidence in copied}
        for weight, row in rows:
            total += weight
            for token, chance in row:
                weights[token] = weights.get(token, 0.0) + weight * chance
        self.prior.add_to(weights, contexts, prior_weight, max(least, LEAST_CHANCE) * total / 8)
        best, least = sorted(weights.items(), key=chance_of, reverse=True)[:MOST_PROPOSALS], least * total
        return [Proposal(token, weight / total) for token, weight in best if weight > least]

    def recycle(self, trees: list[RankedTree]) -> None:
        for tree in trees:
            if tree.sequence in self.recycled:  # or it has been released since
                self.recycled[tree.sequence].add(tree)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self.recycled.pop(sequence, None)


def likeliest(tokens: list[int], logits: list[float]) -> Row:
    """Probabilities among these tokens alone. Logits that are not finite give none."""
    odds = [exp(logit - logits[0]) for logit in logits]
    total = sum(odds)
    return [(token, own / total) for token, own in zip(tokens, odds, strict=True) if own > LEAST_CHANCE * total]
