"""Whether a finished draft is worth serving in place of what `--draft auto` would serve."""

from typing import NamedTuple

import torch

from draftwood.drafts.files.card import shipped_draft
from draftwood.drafts.loader import draft_inside, read_trainable
from draftwood.drafts.model_free.prior import load_prior
from draftwood.training.data.shards import Entry
from draftwood.training.fitting.judge import LEAST_GAIN, Guesser, judge
from draftwood.training.start.student import Student

LEVEL = 0.99  # of the shipped draft's tokens a step; a new order of the same tokens can cost this much


class Verdict(NamedTuple):
    words: str
    fails: bool
    doubtful: bool


def compare_with_auto(student: Student, held_out: list[Entry], device: torch.device) -> Verdict:
    """Both sides draft beside lookup, as they would while serving."""
    target = student.target
    prior = load_prior(target.tokenizer_snapshot, target.architecture.vocab_size)
    ours = judge(held_out, student.guesser, prior=prior).tokens_per_step
    shipped = read_trainable(folder, target) if (folder := shipped_draft(target)) else None
    rival = shipped if shipped and shipped.aux_layers == student.start.aux_layers else None
    theirs = judge(held_out, Guesser.of(rival, target, device) if rival else None, prior=prior).tokens_per_step
    figures = f"{ours:.2f} against {theirs:.2f} tokens a step on {len(held_out)} held-out answers"
    if rival:
        loses = ours < LEVEL * theirs
        how = "loses to" if loses else "beats" if ours >= LEAST_GAIN * theirs else "is level with"
        return Verdict(f"this draft {how} the shipped one, which --draft auto serves: {figures}", loses, False)
    if ours < LEAST_GAIN * theirs:
        # Without --minutes the run has done all that it was asked to, and more time would not help.
        words = f"this draft is no better than lookup, which needs no training: {figures}"
        return Verdict(words, bool(student.recipe.minutes), True)
    if shipped or draft_inside(target):
        unknown = "what --draft auto serves reads other hidden states, so compare the two with `draftwood eval`"
        return Verdict(f"this draft beats lookup alone: {figures}; {unknown}", False, True)
    return Verdict(f"this draft beats lookup alone, which --draft auto serves: {figures}", False, False)
