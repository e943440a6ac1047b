"""How well a draft guesses held-out answers, by replaying them with one chain a step."""

import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.drafts.model_free.lookup import LookupDrafter
from draftwood.drafts.model_free.prior import Prior
from draftwood.drafts.trainable import Depth, TrainableDraft, Unrolled
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.speculation.tree import Tree
from draftwood.training.data.batches import collate
from draftwood.training.data.shards import Entry, Example, read_example

DEPTHS = 5
LEAST_GAIN = 1.02
LEAST_STANDARD_ERRORS = 1.5


class Guesser(NamedTuple):
    model: Unrolled
    vocabulary: Tensor  # on the model's device
    scored: int  # it chooses among that many of those, and the prompt's tokens

    @classmethod
    def of(cls, draft: TrainableDraft, target: Checkpoint, device: torch.device) -> "Guesser":
        return cls(draft.unroll(target, device), draft.vocabulary.to(device), draft.scored_tokens(target))


class Score(NamedTuple):
    by_depth: list[float]  # how often the guess is the target's first choice, given that those before it were
    tokens: int
    steps: list[int]  # that each answer would take

    @property
    def chain_tokens(self) -> float:
        """The tokens that a step from a random place would gain, counting the target's own."""
        return 1 + float(torch.tensor(self.by_depth).cumprod(0).sum())

    @property
    def tokens_per_step(self) -> float:
        """Lower than `chain_tokens`, since steps tend to start where the text is hard to guess."""
        return self.tokens / sum(self.steps) if self.steps else 1.0

    def beats(self, other: "Score") -> bool:
        """By a margin that neither rounding nor one lucky answer explains."""
        saved = [theirs - ours for ours, theirs in zip(self.steps, other.steps, strict=True)]
        if len(saved) < 2 or self.tokens_per_step < LEAST_GAIN * other.tokens_per_step:
            return False
        return statistics.mean(saved) > LEAST_STANDARD_ERRORS * statistics.stdev(saved) / len(saved) ** 0.5

    def summary(self) -> dict[str, object]:
        return {"by_depth": [round(share, 3) for share in self.by_depth], "chain_tokens": round(self.chain_tokens, 2)}


def judge(entries: Iterable[Entry], guesser: Guesser | None, lookup: bool = True, prior: Prior | None = None) -> Score:
    """With `lookup`, its guesses count too, as in serving: a draft that finds only what lookup does gains nothing."""
    right, guesses = torch.zeros(2, DEPTHS)
    tokens, steps = 0, []
    for example in map(read_example, entries):
        labels = example.label_ids[1:, 0]  # the answer's first token comes with the prompt, and is never guessed
        # A sampled or given answer may leave the target's first choice, and then a chain cannot be followed further.
        followed = example.tokens[-len(labels) :] == labels
        hits = (looked_up(example, prior) == labels if lookup else torch.zeros_like(followed)).repeat(DEPTHS, 1)
        if guesser:
            add_guesses(hits, guesser, example, followed)
        reached = torch.ones_like(followed)
        runs = torch.zeros_like(labels)  # for each place, how many guesses are accepted of a chain that starts there
        for depth in range(DEPTHS):
            guesses[depth] += reached.sum()
            right[depth] += (reached & hits[depth]).sum()
            accepted = reached & hits[depth] & followed
            reached, runs = F.pad(accepted[:-1], (1, 0)), runs + accepted.roll(-depth)
        tokens += len(labels)
        steps.append(count_steps(runs.tolist()))
    return Score((right / guesses.clamp(min=1)).tolist(), tokens, steps)


def count_steps(runs: list[int]) -> int:
    steps = at = 0
    while at < len(runs):
        steps, at = steps + 1, at + runs[at] + 1
    return steps


class Replayed:
    """All that lookup reads of a sequence."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens


def looked_up(example: Example, prior: Prior | None) -> Tensor:
    """Lookup's first guess at each token of the answer after the first, or -1. It has no rejected rows to recycle."""
    tokens, first = example.tokens.tolist(), len(example.tokens) - len(example.label_ids) + 1
    lookup, sequence, guesses = LookupDrafter(prior), cast(Any, Replayed(tokens[:first])), []
    for token in tokens[first:]:
        proposals = lookup.propose(Tree(sequence).root)
        guesses.append(max(proposals, key=lambda proposal: proposal.confidence).token if proposals else -1)
        sequence.tokens.append(token)
    return torch.tensor(guesses)


@torch.no_grad()
def add_guesses(hits: Tensor, guesser: Guesser, example: Example, followed: Tensor) -> None:
    """Set `hits[depth, place]` where a chain of the draft gets to that place at that depth, and guesses right."""
    model, vocabulary, scored = guesser
    batch, prompt_rows = collate([example], vocabulary.device), len(example.features) - len(followed)
    prompt = batch.tokens[: prompt_rows + 1]
    candidates, by_depth = torch.cat([vocabulary[:scored], prompt[torch.isin(prompt, vocabulary)]]).unique(), iter(hits)

    def keep_chains(depth: Depth) -> Tensor:
        places, hit = depth.rows.cpu() - prompt_rows, next(by_depth)
        hit[places] |= (candidates[depth.logits.argmax(1)] == batch.label_ids[depth.rows, 0]).cpu()
        return (hit & followed)[places].to(vocabulary.device)

    model(batch, candidates, DEPTHS, keep_chains)
