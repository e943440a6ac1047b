"""One round: train the serving head on the recorded traffic, and publish it if it wins on held-out requests."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from importlib.metadata import version as package_version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftwood.drafts.eagle3.checkpoint import load_head, save_head, target_fingerprint
from draftwood.drafts.eagle3.config import Eagle3Checkpoint, default_aux_layers
from draftwood.drafts.shipped import shipped_draft
from draftwood.drafts.vocabulary import frequent_rows
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.training.data.batches import Batch, shuffled_forever
from draftwood.training.data.shards import Entry, count_answer_tokens, read_example
from draftwood.training.model import TrainableEagle3
from draftwood.training.online.buffer import read_split
from draftwood.training.online.folder import Gain, LearnFolder
from draftwood.training.online.gate import Guesser, score
from draftwood.training.online.settings import LearnConfig
from draftwood.training.optimizer import MatrixOptimizer
from draftwood.training.plan import Plan
from draftwood.training.recipe import Recipe
from draftwood.training.step import train_step
from draftwood.training.student import Statistics, Student
from draftwood.training.warm_start import find_donor, graft
from draftwood.verify_kernels.cpu.machine import usable_cores

RECIPE = Recipe(epochs=4, batch_tokens=512, unroll=(3,), init_learning_rate=0.001, graft_rank=0)
NEW_HEAD_EPOCHS = 3  # times as many, for a head that starts from nothing
MOST_TOKENS = 200_000  # trained on in one round, so that a kill loses little
MOST_BATCH_ROWS, SAMPLE_ROWS = 3072, 8192  # with the prompts' rows, which is what takes memory
MOST_HELD_OUT = 48  # the newest
GENERAL_EVERY = 4  # one example in so many
WARMUP_STEPS = 8
LEAST_GENERAL = 0.97  # of the first draft's tokens per step on general chat
SHARES = (1.0, 0.7, 0.4)  # of the way from the serving weights to the trained ones, tried in turn


def run_round(config: LearnConfig, report: Callable[[str], None]) -> str:
    """Returns what came of it, in words."""
    torch.set_num_threads(config.engine.threads or usable_cores())
    torch.set_flush_denormal(True)
    folder = LearnFolder(config.folder)
    with folder.round_lock():
        work = Round(config, folder, report)
        try:
            outcome = work.run()
        except FloatingPointError:  # the same data would do it again, so the round counts as done
            report(outcome := "training diverged, so the draft stays")
        folder.note_round(work.newest)
    return outcome


class Round:
    def __init__(self, config: LearnConfig, folder: LearnFolder, report: Callable[[str], None]) -> None:
        self.config, self.folder, self.report, self.device = config, folder, report, torch.device(config.device)
        self.target = target = Checkpoint.from_config(config.engine)
        source = {"auto": shipped_draft(target), "lookup": None}.get(config.engine.draft, config.engine.draft)
        self.first = load_head(source, target) if source else None
        self.parent = folder.current(lambda _: None)  # the front end reports damage
        self.serving = load_head(self.parent.folder, target) if self.parent else self.first
        shape = target.architecture
        self.layers = self.first.config.aux_layers if self.first else default_aux_layers(shape.layers)
        sizes = len(self.layers) * shape.hidden_size, shape.vocab_size
        self.train, held_out = read_split(folder.traffic, *sizes, report)
        self.general, self.general_held_out = read_split(folder.general, *sizes, report)
        self.held_out = held_out[-MOST_HELD_OUT:]
        self.newest = max((entry.job for entry in self.train), default=0)

    def run(self) -> str:
        if not (self.train and self.held_out):
            return "too few requests are left to learn from"
        student = self._student()
        try:
            self._fit(student)
        except (UserError, torch.linalg.LinAlgError):
            raise FloatingPointError from None
        trained = student.bare.weights()
        if not all(weight.isfinite().all() for weight in trained.values()):
            raise FloatingPointError

        before = score(self._guesser(self.serving, student), self.held_out)
        general_before = score(self._guesser(self.first, student), self.general_held_out).tokens_per_step
        verdict = ""
        for share in SHARES if self.serving else SHARES[:1]:
            with self.folder.staging() as staged:
                weights = blend(student.head.weights, trained, share)
                save_head(replace(student.head, weights=weights, card=self._card()), staged)
                stored = self._guesser(load_head(staged, self.target), student)  # as served, rounding included
                after, general = score(stored, self.held_out), score(stored, self.general_held_out).tokens_per_step
                figures = (
                    f"{before.tokens_per_step:.2f} to {after.tokens_per_step:.2f} tokens a step on "
                    f"{len(self.held_out)} held-out requests, {general_before:.2f} to {general:.2f} on general chat"
                )
                if after.beats(before) and general >= LEAST_GENERAL * general_before:
                    number = self.folder.next_number()
                    gain = Gain(number, before.tokens_per_step, after.tokens_per_step, len(self.train), time.time())
                    self.folder.publish(staged, [*(self.parent.history if self.parent else []), gain], self.parent)
                    return f"version {number} went from {figures}"
                verdict = verdict or f"the draft stays, since a new one would go from {figures}"
        return verdict

    def _student(self) -> Student:
        """With no head to go on from, a graft of a shipped one, if that guesses better than a new one does."""
        plan, data = Plan(model=self.target.name, out=self.folder.versions, recipe=RECIPE), self._statistics()
        starts = [self.serving] if self.serving else [None, *self._grafts()]
        students = [Student(plan, self.target, start, data, self.device) for start in starts]
        if len(students) == 1:
            return students[0]
        return max(students, key=lambda each: score(self._guesser(each.head, each), self.held_out).tokens_per_step)

    def _grafts(self) -> Iterator[Eagle3Checkpoint]:
        try:
            if donor := find_donor(RECIPE.donor, self.target):
                head = graft(donor, self.target, self.layers, [*self.general, *reversed(self.train)], self.device)
                with self.folder.staging() as staged:  # so that it trains on its token rows as they are stored
                    save_head(head, staged)
                    head = load_head(staged, self.target)
                yield head
        except UserError as error:
            self.report(f"starting from nothing, since a graft needs its donor's model: {error}")

    def _statistics(self) -> Statistics:
        entries, vocab_size = [*self.train, *self.general], self.target.architecture.vocab_size
        shuffled = iter(random.Random(self.newest).sample(entries, len(entries)))
        sample = next(bounded_groups(shuffled, SAMPLE_ROWS, SAMPLE_ROWS))
        return Statistics.of(sample, vocab_size)._replace(counts=count_answer_tokens(entries, vocab_size))

    def _fit(self, student: Student) -> None:
        optimizer = MatrixOptimizer(student.model.parameters(), RECIPE.optimizer, RECIPE.weight_decay)
        epochs = RECIPE.epochs * (1 if student.base else NEW_HEAD_EPOCHS)
        tokens = min(epochs * sum(entry.answer_tokens for entry in self.train), MOST_TOKENS)
        groups = list(bounded_groups(self._mixed(tokens), RECIPE.batch_tokens, MOST_BATCH_ROWS))
        for step, group in enumerate(groups):
            batch = Batch.of([read_example(entry) for entry in group], self.device, RECIPE.max_positions)
            rate = student.learning_rate * min((step + 1) / WARMUP_STEPS, 1) * (1 - step / len(groups))
            train_step(student.model, student.objective, optimizer, batch, RECIPE.unroll[-1], rate)

    def _mixed(self, tokens: float) -> Iterator[Entry]:
        """That many tokens of traffic, with general text between."""
        general = shuffled_forever(self.general, self.newest) if self.general else iter(())
        for count, entry in enumerate(shuffled_forever(self.train, self.newest), 1):
            yield entry
            if count % (GENERAL_EVERY - 1) == 0:
                yield from itertools.islice(general, 1)
            if (tokens := tokens - entry.answer_tokens) <= 0:
                return

    def _guesser(self, head: Eagle3Checkpoint | None, student: Student) -> Guesser | None:
        """Every version has the embeddings and the output rows of the first."""
        if head is None:
            return None
        like = student.bare
        scored = len(head.vocabulary) if "lm_head" in head.weights else frequent_rows(self.target.architecture)
        model = TrainableEagle3(head, like.embedding, like.output, like.feature_scale)
        return Guesser(model, head.vocabulary[:scored].to(self.device))

    def _card(self) -> dict[str, Any]:
        earlier = self.serving.card.get("data", {}).get("answer_tokens", 0) if self.serving else 0
        tokens = earlier + sum(entry.answer_tokens for entry in self.train)
        return {
            "target": {"name": self.target.name, "fingerprint": target_fingerprint(self.target)},
            "made_by": f"draftwood serve --learn {package_version('draftwood')}",
            "data": {"prompts": "served traffic", "answer_count": len(self.train), "answer_tokens": tokens},
            "recipe": asdict(RECIPE),
            "lineage": [{"name": Path(self.first.name).name}] if self.first else [],
        }


def blend(start: dict[str, Tensor], end: dict[str, Tensor], share: float) -> dict[str, Tensor]:
    return start | {name: start[name].float().lerp(weight, share) for name, weight in end.items()}


def bounded_groups(entries: Iterator[Entry], answer_tokens: int, rows: int) -> Iterator[list[Entry]]:
    """Each ends once it has that many tokens of completions, or that many rows in all."""
    group: list[Entry] = []
    held_rows = 0
    for entry in entries:
        group.append(entry)
        held_rows += len(read_example(entry).tokens)
        if held_rows >= rows or sum(each.answer_tokens for each in group) >= answer_tokens:
            yield group
            group, held_rows = [], 0
    if group:
        yield group
