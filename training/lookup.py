"""What copying from the context would gain on held-out answers, which is what a draft has to beat."""

from collections.abc import Iterable

import torch

from draftwood.drafts.ngram import LONGEST_MATCH, continuations, spell
from draftwood.training.data.shards import Example
from draftwood.training.objective import MEASURED_DEPTHS, Acceptance


def lookup_acceptance(examples: Iterable[Example]) -> Acceptance:
    """Counted as `Objective.tally` counts a head's guesses."""
    right, guesses = counts = torch.zeros(2, MEASURED_DEPTHS)
    for example in examples:
        text, labels = spell(example.tokens.tolist()), example.label_ids[1:, 0].tolist()
        places = range(len(text) - len(labels), len(text))
        hits = torch.tensor([_guess(text[:at]) == label for at, label in zip(places, labels, strict=True)])
        greedy = example.tokens[places.start :] == torch.tensor(labels)
        reached = torch.ones_like(hits)  # the places that some chain has got to at this depth
        for depth in range(MEASURED_DEPTHS):
            guesses[depth] += reached.sum()
            right[depth] += (reached & hits).sum()
            reached = (reached & hits & greedy).roll(1).index_fill(0, torch.tensor(0), False)
    return Acceptance.of(counts)


def _guess(text: str) -> int | None:
    proposals = continuations(text, text[-LONGEST_MATCH:])
    return max(proposals, key=lambda proposal: proposal.confidence).token if proposals else None
