"""The training loop, on one process or several."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from draftwood.training.data.batches import Batch, grouped, shuffled_forever
from draftwood.training.data.shards import Entry, read_example
from draftwood.training.monitor import Monitor
from draftwood.training.objective import Acceptance, Objective
from draftwood.training.optimizer import MatrixOptimizer
from draftwood.training.recipe import Recipe
from draftwood.training.step import train_step
from draftwood.training.workspace import Workspace

WARMUP_STEPS = 12
DECAY_SHARE = 0.7  # the learning rate falls to nothing over this last share of the run
MEASUREMENTS = 10


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0  # answer tokens trained on, in all processes
    done: float = 0.0
    measured: list[list[float]] = field(default_factory=list)  # held-out acceptance; the first is before training
    round_start: tuple[int, int, float] = (0, 0, 0.0)  # `step`, `tokens` and `done` when this round began


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        recipe: Recipe,
        accelerator: Accelerator,
        workspace: Workspace,
        monitor: Monitor,
    ) -> None:
        self.bare, self.objective, self.recipe = model, objective, recipe
        self.accelerator, self.workspace, self.monitor = accelerator, workspace, monitor
        self.trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizer = MatrixOptimizer(self.trained.values(), recipe.optimizer, recipe.weight_decay)
        self.model = accelerator.prepare_model(model)
        self.progress = Progress()
        self.at_start = {name: weight.detach().to("cpu", copy=True) for name, weight in self.trained.items()}
        self._resume()

    def run(self, entries: list[Entry], held_out: list[Entry], learning_rate: float, until: float = 1.0) -> None:
        """Train on one round's entries, until that share of the run is done. One schedule spans all the rounds."""
        recipe, ranks = self.recipe, self.accelerator.num_processes
        torch.set_flush_denormal(True)  # sharp softmaxes underflow, which slows a CPU's products severalfold
        progress, measuring_s = self.progress, self.workspace.wall_s
        if not progress.measured:
            self._measure(held_out)
        saved_at, start_s, start_done = time.monotonic(), self.workspace.wall_s, progress.done
        # The last measurement and the writing of the draft have to fit as well.
        budget_s = until * recipe.minutes * 60 * 0.995 - start_s - 2 * (start_s - measuring_s) - 1
        total_tokens = recipe.epochs * sum(entry.answer_tokens for entry in entries)
        first_step, first_tokens, first_done = progress.round_start
        groups = grouped(shuffled_forever(entries, recipe.seed), recipe.batch_tokens)
        groups = itertools.islice(groups, (progress.step - first_step) * ranks, None)
        while entries and progress.done < until:
            shares = list(itertools.islice(groups, ranks))
            losses = self._step(shares[self.accelerator.process_index], learning_rate)
            progress.step += 1
            progress.tokens += sum(entry.answer_tokens for share in shares for entry in share)
            used = (self.workspace.wall_s - start_s) / max(budget_s, 1e-3) if recipe.minutes else 0
            by_clock = self._mean(torch.tensor(start_done + (until - start_done) * used if used else 0.0))
            trained = (progress.tokens - first_tokens) / total_tokens
            by_tokens = until if trained >= 1 else first_done + (until - first_done) * trained
            progress.done = min(until, max(by_tokens, float(by_clock)))
            self.monitor.record(progress.step, loss=losses)
            if progress.done * MEASUREMENTS >= len(progress.measured) or progress.done == 1:
                self._measure(held_out)
            status = f"training: loss {losses[0]:.2f}, held-out acceptance {progress.measured[-1][0]:.1%}"
            self.monitor.progress(status, progress.done)
            if time.monotonic() - saved_at >= recipe.checkpoint_s:
                self.workspace.save(self._state())
                saved_at = time.monotonic()
        if until < 1:
            progress.round_start = progress.step, progress.tokens, progress.done
            self.workspace.save(self._state())

    def restore(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self.trained.items():
            weight.data.copy_(weights[name])

    def _step(self, share: list[Entry], learning_rate: float) -> list[float]:
        recipe, progress, accelerator = self.recipe, self.progress, self.accelerator
        # Seeded by the step, so that a resumed run takes the steps that an unbroken one would.
        torch.manual_seed(hash((recipe.seed, progress.step, accelerator.process_index)))
        batch = Batch.of([read_example(entry) for entry in share], accelerator.device, recipe.max_positions)
        depths = recipe.unroll[int(progress.done * len(recipe.unroll))]
        share_of_peak = min((progress.step + 1) / WARMUP_STEPS, 1, (1 - progress.done) / DECAY_SHARE + 0.01)
        rate = learning_rate * share_of_peak
        return train_step(self.model, self.objective, self.optimizer, batch, depths, rate, accelerator.backward)

    def _measure(self, held_out: list[Entry]) -> None:
        accelerator = self.accelerator
        groups = grouped(held_out[accelerator.process_index :: accelerator.num_processes], self.recipe.batch_tokens)
        batches = (Batch.of([read_example(entry) for entry in group], accelerator.device) for group in groups)
        acceptance = Acceptance.of(self._mean(self.objective.tally(self.bare, batches)))
        self.progress.measured.append(acceptance.by_depth)
        self.monitor.record(self.progress.step, acceptance=acceptance.by_depth)
        self.monitor.say(f"step {self.progress.step}: held-out {acceptance}")

    def _mean(self, value: Tensor) -> Tensor:
        """Over all processes, which must agree on anything that steers the loop."""
        return self.accelerator.reduce(value.to(self.accelerator.device), "mean")

    def _state(self) -> dict[str, Any]:
        weights = {name: weight.detach() for name, weight in self.trained.items()}
        return {"weights": weights, "optimizer": self.optimizer.state_dict(), "progress": vars(self.progress)}

    def _resume(self) -> None:
        if state := self.workspace.load():
            self.restore(state["weights"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.progress = Progress(**state["progress"])
            self.monitor.say(f"resuming training at step {self.progress.step}")
