"""One round: distill the recorded traffic into a draft, and publish the result if it wins."""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from draftwood.drafts.files.card import CARD_FILE
from draftwood.drafts.loader import read_trainable
from draftwood.drafts.trainable import TrainableDraft
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.training.data.batches import grouped, shuffled_forever
from draftwood.training.data.shards import Entry, answer_tokens
from draftwood.training.fitting.judge import Guesser, Score, judge
from draftwood.training.fitting.trainer import DivergedError, Trainer, start_accelerator
from draftwood.training.learning.buffer import read_recordings
from draftwood.training.learning.folder import Gain, LearnFolder
from draftwood.training.learning.settings import LearnConfig
from draftwood.training.learning.tap import first_draft
from draftwood.training.recipe import Recipe
from draftwood.training.start.donor import Donor
from draftwood.training.start.student import Statistics, Student
from draftwood.verify_kernels.cpu.machine import usable_cores

RECIPE = Recipe(batch_tokens=512, batch_rows=3072)  # small steps bound the memory that the learner takes
# What a draft gains from little traffic grows with the number of steps, so it gets more passes and smaller steps.
SMALL_ROUND_TOKENS, SMALL_ROUND_EPOCHS = 32_000, 2  # up to that many times the recipe's passes
WANTED_STEPS, LEAST_BATCH_TOKENS = 64, 128  # twice the steps gain little, and double the loss on general chat
NEW_DRAFT_EPOCHS = 3  # times as many, for a draft that starts from nothing
MOST_TOKENS = 200_000  # of traffic in one round, so that a kill loses little
MOST_HELD_OUT = 48  # the newest
GENERAL_SHARE = 0.125  # tokens of general chat for each of traffic
LEAST_PROGRESS = 1.01  # over the serving version. Asking more would refuse the small gains that add up over rounds
ATTEMPTS, STEP_BACK = 3, 0.3  # a draft may have overfitted, so it is judged again that much nearer to its start


class Candidate(NamedTuple):
    score: Score
    figures: str
    weights: list[torch.Tensor]


def wins(new: Score, serving: Score, first: Score, general_kept: float) -> bool:
    """It must gain more than it loses on general chat, where it has `general_kept` of the first draft's rate."""
    gain, progress = (new.tokens_per_step / other.tokens_per_step for other in (first, serving))
    return new.beats(first) and progress >= LEAST_PROGRESS and gain * general_kept >= 1


def run_round(config: LearnConfig, report: Callable[[str], None]) -> str:
    """Returns what came of it, in words."""
    folder = LearnFolder(config.folder)
    with folder.round_lock():
        work = Round(config, folder, report)
        try:
            outcome = work.run() if work.train and work.held_out else "too few requests are left to learn from"
        except (DivergedError, torch.linalg.LinAlgError):  # the same data would do it again, so the round is done
            report(outcome := "training diverged, so the draft stays")
        folder.note_round(work.newest)
    return outcome


class Round:
    def __init__(self, config: LearnConfig, folder: LearnFolder, report: Callable[[str], None]) -> None:
        self.accelerator = start_accelerator(config.device, config.engine.threads or usable_cores())
        self.folder, self.report, self.device = folder, report, self.accelerator.device
        self.target = target = Checkpoint.from_config(config.engine)
        layers, damaged = tuple(folder.source()["layers"]), list[Path]()
        self.first = (first := first_draft(config, target)) and first.reading(layers)
        self.parent = folder.current(lambda _: None)  # the front end reports damage
        self.serving = read_trainable(self.parent.folder, target) if self.parent else self.first
        self.train, held_out, self.general, self.general_held_out = (
            [entry for entry, _ in read_recordings(side, target, layers, damaged.append)]
            for side in (*folder.traffic, *folder.general)
        )
        for path in damaged:
            path.unlink(missing_ok=True)
        if damaged:
            report(f"deleted {len(damaged)} damaged recordings, such as {damaged[0]}")
        self.held_out, self.newest = held_out[-MOST_HELD_OUT:], self.train[-1].job if self.train else 0

    def run(self) -> str:
        before = self._score(self.serving, self.held_out)
        first = self._score(self.first, self.held_out) if self.parent else before
        first_general = self._score(self.first, self.general_held_out).tokens_per_step
        base = self._base(before.tokens_per_step / first.tokens_per_step, first_general)
        student, trainer = self._train(base)
        figures, best = [], None
        for _ in range(ATTEMPTS if self.serving else 1):
            after = judge(self.held_out, student.guesser)
            if best and after.tokens_per_step <= best.score.tokens_per_step:
                break
            general = judge(self.general_held_out, student.guesser).tokens_per_step
            figures.append(
                f"{before.tokens_per_step:.2f} to {after.tokens_per_step:.2f} tokens a step on "
                f"{len(self.held_out)} held-out requests, {first_general:.2f} to {general:.2f} on general chat"
            )
            if wins(after, before, first, general / first_general):
                best = Candidate(after, figures[-1], [weight.detach().clone() for weight in trainer.trained.values()])
            trainer.move_back(STEP_BACK)
        if not best:
            return f"the draft stays, since a new one would go from {figures[0]}"
        for weight, kept in zip(trainer.trained.values(), best.weights, strict=True):
            weight.data.copy_(kept)
        return f"version {self._publish(student, base, before, best.score)} went from {best.figures}"

    def _base(self, gain: float, first_general: float) -> TrainableDraft | None:
        """A round starts again from the first draft while it can go over all that the versions have learned from.

        Then the result does not depend on how the requests arrived, and the earliest are not trained on over and over.
        It also does once the serving version's `gain` no longer makes up for general chat, or no successor might win.
        """
        if self.first and self.parent:
            has_all = self.train[0].job / 1e6 < self.parent.history[0].made_at
            if has_all and RECIPE.epochs * answer_tokens(self.train) <= MOST_TOKENS:
                return self.first
            if gain * self._score(self.serving, self.general_held_out).tokens_per_step < first_general:
                return self.first
        return self.serving or self._graft()

    def _train(self, base: TrainableDraft | None) -> tuple[Student, Trainer]:
        usual = RECIPE.epochs * answer_tokens(self.train)
        tokens = max(usual, min(SMALL_ROUND_EPOCHS * usual, SMALL_ROUND_TOKENS)) if base else NEW_DRAFT_EPOCHS * usual
        tokens = min(tokens, MOST_TOKENS)
        entries = self._draw(self.train, tokens) + self._draw(self.general, GENERAL_SHARE * tokens)
        batch_tokens = min(max(answer_tokens(entries) // WANTED_STEPS, LEAST_BATCH_TOKENS), RECIPE.batch_tokens)
        recipe = replace(RECIPE, epochs=1, batch_tokens=batch_tokens)  # `entries` holds all the passes
        if self.serving:  # it soon gets narrow traffic right several tokens deep, so training those depths pays best
            recipe = replace(recipe, unroll=(3, 4, 5), depth_share=0.7, depth_weight=0.85)
        distinct = [*self.train, *self.general]
        data = Statistics.of(random.Random(0).sample(distinct, len(distinct)), self.target, recipe)
        student = Student(self.target, base, recipe, data, self.device, lora=bool(self.serving))
        trainer = student.trainer(self.accelerator)
        for _ in trainer.steps(entries):
            pass
        return student, trainer

    def _score(self, draft: TrainableDraft | None, entries: list[Entry]) -> Score:
        return judge(entries, Guesser.of(draft, self.target, self.device) if draft else None)

    def _draw(self, entries: list[Entry], tokens: float) -> list[Entry]:
        return next(grouped(shuffled_forever(entries, self.newest), tokens)) if entries else []

    def _graft(self) -> TrainableDraft | None:
        if not (donor := Donor(self.target, RECIPE, self.report)).draft:
            return None
        with self.folder.staging() as staged:  # read back, so that it trains on its token rows as they are stored
            donor.graft([*self.general, *reversed(self.train)], self.held_out, self.device, staged)
            return read_trainable(staged) if (staged / CARD_FILE).exists() else None

    def _publish(self, student: Student, base: TrainableDraft | None, before: Score, after: Score) -> int:
        earlier = base.card.get("data", {}).get("answer_tokens", 0) if base and self.serving else 0
        data = {"answer_count": len(self.train), "answer_tokens": earlier + answer_tokens(self.train)}
        lineage = [{"name": Path(self.first.name).name}] if self.first else []
        gain = Gain(
            self.folder.next_number(), before.tokens_per_step, after.tokens_per_step, len(self.train), time.time()
        )
        with self.folder.staging() as staged:
            student.save(staged, "serve --learn", {"data": {"prompts": "served traffic"} | data, "lineage": lineage})
            self.folder.publish(staged, gain, self.parent)
        return gain.version
