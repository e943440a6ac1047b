"""The training loop, on one process or several."""

import itertools
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from draftwood.spec.errors import UserError
from draftwood.training.data.batches import collate, grouped, shuffled_forever
from draftwood.training.data.shards import Entry, answer_tokens, read_example
from draftwood.training.fitting.objective import Objective
from draftwood.training.fitting.optimizer import MatrixOptimizer

if TYPE_CHECKING:
    from accelerate import Accelerator

WARMUP_STEPS = 12
LEAST_STEPS, SMALL_BATCH_TOKENS = 32, 512  # little data gets smaller steps, or it would be used up during the warm-up
DECAY_SHARE = 0.7  # the learning rate falls to nothing over this last share of the run
COUNTERS = ("step", "tokens", "done", "round_start")


class DivergedError(UserError):
    pass


def start_accelerator(device: str, threads: int | None, bfloat16: bool = False) -> "Accelerator":
    """`device` is auto, cpu, cuda or cuda:N. A GPU trains in bfloat16 if it can, and a CPU if `bfloat16` says so."""
    from accelerate import Accelerator  # the loop itself runs without it

    if device.startswith("cuda") and not torch.cuda.is_available():
        raise UserError("torch finds no GPU here")
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    gpu = device != "cpu" and torch.cuda.is_available()
    bfloat16 = torch.cuda.is_bf16_supported() if gpu else bfloat16
    accelerator = Accelerator(cpu=not gpu, mixed_precision="bf16" if bfloat16 else "no")
    if threads:
        torch.set_num_threads(threads)
    return accelerator


class Trainer:
    def __init__(
        self, model: nn.Module, objective: Objective, learning_rate: float, accelerator: "Accelerator"
    ) -> None:
        self.objective, self.recipe = objective, objective.recipe
        self.learning_rate, self.accelerator = learning_rate, accelerator
        self.trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizer = MatrixOptimizer(self.trained.values(), self.recipe.optimizer, self.recipe.weight_decay)
        self.model = accelerator.prepare_model(model)
        self.at_start = {name: weight.detach().to("cpu", copy=True) for name, weight in self.trained.items()}
        self.step = self.tokens = 0  # `tokens` counts answers' tokens, over all processes
        self.start_schedule()

    def start_schedule(self) -> None:
        self.done = 0.0  # the share of the schedule that is over
        self.round_start = self.step, self.tokens, self.done

    def steps(self, entries: list[Entry], until: float = 1.0, budget_s: float = math.inf) -> Iterator[list[float]]:
        """Train on one round's entries, and yield each step's loss by depth. One schedule spans all the rounds.

        The round takes the schedule to `until`, in the recipe's epochs or in `budget_s`, whichever ends first.
        """
        recipe, accelerator, ranks = self.recipe, self.accelerator, self.accelerator.num_processes
        torch.set_flush_denormal(True)  # sharp softmaxes underflow, which slows a CPU's products severalfold
        start_s, start_done = time.monotonic(), self.done
        total_tokens = recipe.epochs * answer_tokens(entries)
        first_step, first_tokens, first_done = self.round_start
        batch_tokens = min(recipe.batch_tokens, max(SMALL_BATCH_TOKENS, total_tokens / (LEAST_STEPS * ranks)))
        groups = grouped(shuffled_forever(entries, recipe.seed), batch_tokens, recipe.batch_rows)
        groups = itertools.islice(groups, (self.step - first_step) * ranks, None)
        while entries and self.done < until:
            shares = list(itertools.islice(groups, ranks))
            losses = self._step(shares[accelerator.process_index])
            self.step += 1
            self.tokens += sum(map(answer_tokens, shares))
            used = torch.tensor((time.monotonic() - start_s) / max(budget_s, 1e-3), device=accelerator.device)
            used = accelerator.reduce(used, "mean")  # all processes must agree on when to stop
            by_clock = start_done + (until - start_done) * float(used)
            trained = (self.tokens - first_tokens) / total_tokens
            by_tokens = until if trained >= 1 else first_done + (until - first_done) * trained
            self.done = min(until, max(by_tokens, by_clock))
            yield losses
        self.round_start = self.step, self.tokens, self.done

    def move_back(self, share: float) -> None:
        """Take each weight that share of the way back to where it started."""
        for name, weight in self.trained.items():
            weight.data.lerp_(self.at_start[name].to(weight.device), share)

    def state_dict(self) -> dict[str, Any]:
        weights = {name: weight.detach() for name, weight in self.trained.items()}
        progress = {name: getattr(self, name) for name in COUNTERS}
        return {"weights": weights, "optimizer": self.optimizer.state_dict(), "progress": progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, weight in self.trained.items():
            weight.data.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        vars(self).update({name: value for name, value in state["progress"].items() if name in COUNTERS})

    def _step(self, entries: list[Entry]) -> list[float]:
        recipe, accelerator, (group,) = self.recipe, self.accelerator, self.optimizer.param_groups
        # Seeded by the step, so that a resumed run takes the steps that an unbroken one would.
        torch.manual_seed(hash((recipe.seed, self.step, accelerator.process_index)))
        batch = collate(map(read_example, entries), accelerator.device, recipe.max_positions, recipe.prompt_labels)
        self.optimizer.zero_grad()
        losses = self.objective.losses(self.model, batch, recipe.unroll[int(self.done * len(recipe.unroll))])
        accelerator.backward(sum(loss * recipe.depth_weight**depth for depth, loss in enumerate(losses)))
        if not nn.utils.clip_grad_norm_(group["params"], 1.0).isfinite():
            raise DivergedError("training diverged; try a lower learning rate")
        group["lr"] = self.learning_rate * min((self.step + 1) / WARMUP_STEPS, 1, (1 - self.done) / DECAY_SHARE + 0.01)
        self.optimizer.step()
        return [loss.item() for loss in losses]
