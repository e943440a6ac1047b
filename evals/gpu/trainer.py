"""The first steps of `distill`'s GPU recipe, on a new head and random data."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from draftwood.drafts.eagle3.training.head import Eagle3Head
from draftwood.evals.gpu.random_model import RandomCheckpoint, random_head
from draftwood.evals.gpu.workload import Workload
from draftwood.evals.results import Record
from draftwood.training.data.shards import Example, read_header, write_shard
from draftwood.training.fitting.objective import Objective
from draftwood.training.fitting.trainer import LEAST_STEPS, Trainer
from draftwood.training.recipe import load_recipe
from draftwood.verify_kernels.interface import Kernels


class OneProcess:
    """What the trainer asks of accelerate, which a bare checkout lacks. A GPU gets the same mixed precision."""

    num_processes, process_index = 1, 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def prepare_model(self, model: nn.Module) -> Any:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda")(model.forward)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def reduce(self, value: Tensor, reduction: str) -> Tensor:
        return value


def trainer_rows(kernels: Kernels, work: Workload) -> Iterator[Record]:
    # An epoch is one step's data, so the recipe's deeper unrolls come within these steps.
    device, recipe = kernels.device, load_recipe("gpu", [f"epochs={LEAST_STEPS}", *work.recipe_changes])
    target, (prompt, answer) = RandomCheckpoint.shaped(work.model, device), work.example
    head, vocab_size = Eagle3Head(**vars(random_head(target, device))), target.architecture.vocab_size
    objective = Objective(recipe, recipe.label_temperature, head.vocabulary.to(device), vocab_size, vocab_size)
    accelerator: Any = OneProcess(device)
    trainer = Trainer(head.unroll(target, device), objective, recipe.learning_rate, accelerator)

    def example() -> Example:
        tokens, labels = (
            torch.randint(vocab_size, size, dtype=torch.int32)
            for size in ((prompt + answer,), (answer, recipe.label_tokens))
        )
        features = torch.randn(len(tokens) - 2, head.weights["fc"].shape[1], dtype=torch.bfloat16)
        return Example(tokens, features, labels, -torch.arange(recipe.label_tokens).half().repeat(answer, 1))

    torch.manual_seed(0)
    with TemporaryDirectory(dir=work.scratch) as folder:
        write_shard(
            shard := Path(folder, "shard"), {job: example() for job in range(recipe.batch_tokens // answer + 1)}
        )
        start_s, tokens = time.perf_counter(), 0
        for losses in islice(trainer.steps(read_header(shard)[0]), work.trainer_steps):  # reading the losses waits
            seconds, gained = time.perf_counter() - start_s, trainer.tokens - tokens
            row = {"step": trainer.step, "depths": len(losses), "loss": losses[0]}
            yield row | {"ms": 1e3 * seconds, "answer_tokens/s": gained / seconds}
            start_s, tokens = time.perf_counter(), trainer.tokens
