"""The draft that is being trained: a new one, a draft continued, or a low-rank change to one."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from draftwood import __version__
from draftwood.drafts.files.card import SHIPPED, DraftCard, target_fingerprint
from draftwood.drafts.files.sketch import sketch
from draftwood.drafts.loader import default_trainable, read_trainable
from draftwood.drafts.trainable import Design, TrainableDraft, TrainingBatch
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.training.data.batches import collate, grouped
from draftwood.training.data.shards import Entry, read_example, token_counts
from draftwood.training.fitting.judge import Guesser
from draftwood.training.fitting.objective import Objective
from draftwood.training.fitting.trainer import Trainer
from draftwood.training.recipe import Recipe

SAMPLE_ANSWERS = 64
BASE_TOKENS = 10**7  # what a draft's order of tokens counts for, if its card does not say


class Statistics(NamedTuple):
    """What is measured on a run's first data, to set up the draft."""

    sample: TrainingBatch
    feature_scale: Tensor
    counts: Tensor  # of each token in the answers

    @classmethod
    def of(cls, entries: list[Entry], target: Checkpoint, recipe: Recipe) -> "Statistics":
        first = next(grouped(entries[:SAMPLE_ANSWERS], math.inf, 3 * recipe.batch_rows))
        sample = collate(map(read_example, first), torch.device("cpu"))
        return cls(sample, sample.feature_scale(), token_counts(entries, target.architecture.vocab_size))


class Student:
    def __init__(
        self,
        target: Checkpoint,
        base: TrainableDraft | None,
        recipe: Recipe,
        data: Statistics,
        device: torch.device,
        lora: bool = False,
    ) -> None:
        torch.manual_seed(recipe.seed)
        design = Design(*(getattr(recipe, name) for name in Design._fields))
        self.target, self.recipe = target, recipe
        self.start = start = base or default_trainable().new(target, design, data.sample)
        self.label_temperature = (recipe.init_label_temperature if base else 0) or start.label_temperature
        if lora:  # it is for this domain, so the domain's tokens count for as much as all earlier ones
            rank, self.learning_rate, earlier = recipe.lora_rank, recipe.lora_learning_rate, int(data.counts.sum())
        elif base:
            # A thin change to a graft costs less to train and to store, and little data cannot fill more.
            rank = recipe.graft_rank if "donor" in base.card else 0
            self.learning_rate = recipe.graft_learning_rate if rank else recipe.init_learning_rate
            earlier = base.card.get("data", {}).get("answer_tokens", BASE_TOKENS)
        else:
            rank, self.learning_rate, earlier = 0, recipe.learning_rate, 1000
        order = by_frequency(data.counts, start.vocabulary, float(earlier)).to(device)
        self.guesser = Guesser(start.unroll(target, device, data.feature_scale), order, start.scored_tokens(target))
        if recipe.state_weight and not base:  # an untrained state head would only disturb a trained draft
            self.guesser.model.add_state_head()
        self.peft: Any = None
        if rank:
            from peft import LoraConfig, PeftModel  # takes seconds

            model: Any = self.guesser.model  # peft adapts any module, but its annotations ask for one of transformers'
            modules = model.adapted_modules + ([] if lora else model.grafted_modules)
            self.peft = PeftModel(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=modules))

    def trainer(self, accelerator: Accelerator) -> Trainer:
        model, order, scored = self.guesser
        objective = Objective(self.recipe, self.label_temperature, order, scored, self.target.architecture.vocab_size)
        return Trainer(self.peft or model, objective, self.learning_rate, accelerator)

    def save(self, folder: Path, made_by: str, facts: DraftCard, as_adapter: bool = False) -> DraftCard:
        """Ends the training. `facts` go on the card, which is returned."""
        target = {"name": reference_to(self.target.name), "fingerprint": target_fingerprint(self.target)}
        target |= {"sketch": sketch(self.target)}
        card = {"target": target, "made_by": f"draftwood {made_by} {__version__}", "recipe": vars(self.recipe)}
        card, (model, order, _) = card | facts, self.guesser
        base = {"draft": reference_to(self.start.name), "digest": self.start.digest}
        if as_adapter:
            self.peft.save_pretrained(folder)
            (folder / "README.md").unlink(missing_ok=True)  # peft's blank form; the card says it all
            self.start.trained(model.weights(), order.cpu()).save_as_adapter(folder, card | {"base": base})
        else:
            if self.peft:
                self.peft.merge_and_unload()
            card |= {"parent": base} if self.recipe.update_mb else {}
            self.start.trained(model.weights(), order.cpu()).save(folder, card)
            if self.recipe.update_mb:  # it may have been rounded coarsely, so it is judged as it was stored
                self.guesser = Guesser.of(read_trainable(folder), self.target, order.device)
        return card


def reference_to(name: str) -> str:
    """A name by which a draft or a model is found from any directory."""
    if not (path := Path(name).expanduser()).exists():
        return name
    return f"shipped:{path.name}" if path.resolve().parent == SHIPPED.resolve() else str(path.resolve())


def by_frequency(counts: Tensor, earlier: Tensor, earlier_tokens: float) -> Tensor:
    """Reorder `earlier`, whose order stands for that many tokens of text by Zipf's law, given some new counts."""
    zipf = 1 / torch.arange(1, len(earlier) + 1, dtype=torch.float64)
    return earlier[(counts[earlier] + earlier_tokens * zipf / zipf.sum()).argsort(descending=True, stable=True)]
