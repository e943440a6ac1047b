"""Whether a head beats the one that is serving, by replaying held-out requests.

A replayed step keeps each next token that the head or lookup would have guessed first. Lookup takes part because it
serves too: a head that learns only what lookup already finds has gained nothing.
"""

import statistics
from typing import NamedTuple

import torch
from torch import Tensor, nn

from draftwood.drafts.ngram import LONGEST_MATCH, continuations, spell
from draftwood.training.data.batches import Batch
from draftwood.training.data.shards import Entry, Example, read_example
from draftwood.training.model import Depth

DEPTHS = 8
LEAST_GAIN = 1.02
LEAST_STANDARD_ERRORS = 1.5


class Guesser(NamedTuple):
    model: nn.Module  # a `TrainableEagle3`
    frequent: Tensor  # the tokens that it scores, beside those of the prompt


class Score(NamedTuple):
    tokens: int
    steps: list[int]  # for each request

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / sum(self.steps) if self.steps else 1.0

    def beats(self, other: "Score") -> bool:
        """By a margin that neither rounding nor one lucky request explains."""
        saved = [theirs - ours for ours, theirs in zip(self.steps, other.steps, strict=True)]
        if len(saved) < 2 or self.tokens_per_step < LEAST_GAIN * other.tokens_per_step:
            return False
        return statistics.mean(saved) > LEAST_STANDARD_ERRORS * statistics.stdev(saved) / len(saved) ** 0.5


def score(guesser: Guesser | None, entries: list[Entry]) -> Score:
    """With no guesser, lookup drafts alone."""
    steps = [count_steps(guesser, read_example(entry)) for entry in entries]
    return Score(sum(entry.answer_tokens - 1 for entry in entries), steps)


def count_steps(guesser: Guesser | None, example: Example) -> int:
    """For all of the completion but its first token, which comes with the prompt."""
    tokens = example.tokens.tolist()
    copied = lookup_hits(tokens, len(tokens) - len(example.label_ids) + 1)
    if guesser:
        runs = guessed_runs(guesser, example, copied)
    else:
        runs = [[*copied[at : at + DEPTHS], False].index(False) for at in range(len(copied))]
    steps = at = 0
    while at < len(runs):
        steps, at = steps + 1, at + runs[at] + 1
    return steps


def lookup_hits(tokens: list[int], first: int) -> list[bool]:
    text, hits = spell(tokens), []
    for at in range(first, len(tokens)):
        proposals = continuations(text[:at], text[max(0, at - LONGEST_MATCH) : at])
        hits.append(bool(proposals) and max(proposals, key=lambda proposal: proposal.confidence).token == tokens[at])
    return hits


@torch.no_grad()
def guessed_runs(guesser: Guesser, example: Example, copied: list[bool]) -> list[int]:
    """How many tokens a chain from each of the completion's tokens would get right."""
    device = guesser.frequent.device
    batch, prompt_rows = Batch.of([example], device), len(example.features) - len(copied)
    wanted, by_lookup = example.tokens[2:].to(device), torch.tensor(copied, device=device)
    candidates = torch.cat([guesser.frequent, batch.tokens[: prompt_rows + 1]]).unique()

    def right(depth: Depth) -> Tensor:
        return (candidates[depth.logits.argmax(1)] == wanted[depth.rows]) | by_lookup[depth.rows - prompt_rows]

    runs = torch.zeros(len(copied), dtype=torch.long, device=device)
    for index, depth in enumerate(guesser.model(batch, candidates, DEPTHS, right)):
        runs[depth.rows[right(depth)] - index - prompt_rows] += 1
    return runs.tolist()
