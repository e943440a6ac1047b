"""The head that a run trains: a new one, a draft continued, or an adapter on a draft."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from draftwood.drafts.card import DraftCard, write_card
from draftwood.drafts.eagle3.checkpoint import (
    ADAPTER_FILE,
    SHIPPED,
    VOCABULARY_FILE,
    check_shapes,
    load_head,
    save_head,
    weights_digest,
)
from draftwood.drafts.eagle3.config import Eagle3Checkpoint, Eagle3Config, new_config
from draftwood.drafts.shipped import shipped_draft
from draftwood.drafts.weights_file import write_tensors
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.training.data.batches import Batch
from draftwood.training.data.shards import Entry, count_answer_tokens, read_example
from draftwood.training.model import TrainableEagle3
from draftwood.training.objective import Objective
from draftwood.training.plan import Plan
from draftwood.training.recipe import Recipe
from draftwood.training.start import feature_scale, random_weights, structured_weights

SAMPLE_ANSWERS = 64
ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BASE_TOKENS = 10**7  # what a draft's order of tokens counts for, if its card does not say


def starting_draft(plan: Plan, target: Checkpoint) -> Eagle3Checkpoint | None:
    source: str | Path | None = plan.init or ("auto" if plan.lora else None)
    if source == "auto" and not (source := shipped_draft(target)):
        raise UserError(f"no draft ships for {target.name}; name the draft to start from with --init")
    if source is None:
        return None
    base = load_head(source, target)
    check_shapes(base, target)  # other weights are fine: refitting a draft to a fine-tuned model is a good use
    return base


def new_head_config(target: Checkpoint, recipe: Recipe) -> Eagle3Config:
    config = new_config(target.architecture, recipe.rope_theta, recipe.max_positions)
    return replace(config, intermediate_size=math.ceil(recipe.mlp_share * config.intermediate_size))


class Statistics(NamedTuple):
    """Of the data that a run starts with."""

    sample: Batch
    scale: Tensor  # see `feature_scale`
    counts: Tensor  # of each token in the completions

    @classmethod
    def of(cls, entries: list[Entry], vocab_size: int) -> "Statistics":
        sample = Batch.of([read_example(entry) for entry in entries[:SAMPLE_ANSWERS]], torch.device("cpu"))
        return cls(sample, feature_scale(sample), count_answer_tokens(entries, vocab_size))


class Student:
    def __init__(
        self, plan: Plan, target: Checkpoint, base: Eagle3Checkpoint | None, data: Statistics, device: torch.device
    ) -> None:
        self.plan, self.base, recipe = plan, base, plan.recipe
        torch.manual_seed(recipe.seed)
        own = base.weights if base else {}
        embedding, output = base.borrowed_tables(target) if base else (target.embedding(), target.output_weight())
        embedding = own.get("embed_tokens", embedding)
        sample, scale, counts = data
        if base and "lm_head" in own:
            output = own["lm_head"].new_zeros(len(embedding), base.config.hidden_size)
            output[base.vocabulary] = own["lm_head"]
        if base:
            # An adapter is for its domain alone, while a continued draft should keep what it knew.
            known = counts.sum() if plan.lora else base.card.get("data", {}).get("answer_tokens", BASE_TOKENS)
            self.frequent = by_frequency(counts, base.vocabulary, float(known))
            self.head = base if "lm_head" in own else replace(base, vocabulary=self.frequent)
        else:
            config = new_head_config(target, recipe)
            norm = target.last_norm()
            self.frequent = by_frequency(counts, torch.arange(len(counts)), 1000)
            if recipe.structured_start:
                weights = structured_weights(config, sample, norm, embedding, output)
            else:
                weights = random_weights(config, scale, norm)
            self.head = Eagle3Checkpoint(
                name=str(plan.out),
                config=config,
                weights=weights,
                vocabulary=self.frequent,
                label_temperature=recipe.label_temperature,
            )
        self.bare = TrainableEagle3(self.head, embedding.to(device), output.to(device), scale.to(device))
        if recipe.state_weight and not base:  # an untrained state head would only disturb a trained draft
            self.bare.add_state_head()
        self.model: nn.Module = self.bare
        self.objective = Objective(recipe, self.head.label_temperature, self.frequent.to(device), len(embedding))
        # A thin change to a graft costs less to train and to store, and little data cannot fill more.
        self.rank = recipe.lora_rank if plan.lora else recipe.graft_rank if self.head.token_map else 0
        if self.rank:
            from peft import LoraConfig, PeftModel  # takes seconds

            modules = ADAPTED if plan.lora else [*ADAPTED, "fc"]
            settings = LoraConfig(r=self.rank, lora_alpha=2 * self.rank, target_modules=modules)
            bare: Any = self.bare  # peft adapts any module, but its annotations ask for one of transformers'
            self.model = PeftModel(bare, settings)

    @property
    def learning_rate(self) -> float:
        recipe = self.plan.recipe
        if self.rank:
            return recipe.lora_learning_rate if self.plan.lora else recipe.graft_learning_rate
        return recipe.init_learning_rate if self.base else recipe.learning_rate

    def save(self, folder: Path, card: DraftCard) -> None:
        """Ends the training."""
        adapted: Any = self.model
        if not (self.base and self.plan.lora):
            if self.rank:
                adapted.merge_and_unload()
            if self.head.token_map and "donor" in self.head.card:
                card = card | {"donor": self.head.card["donor"]}
            save_head(replace(self.head, weights=self.head.weights | self.bare.weights(), card=card), folder)
            return
        adapted.save_pretrained(folder)
        (folder / "README.md").unlink(missing_ok=True)  # peft's blank form; the card says it all
        write_tensors(folder / VOCABULARY_FILE, {"vocabulary": self.head.vocabulary.int()})
        shutil.copymode(folder / VOCABULARY_FILE, folder / ADAPTER_FILE)  # safetensors ignores the umask
        write_card(folder, card | {"base": {"draft": reference_to(self.base), "digest": weights_digest(self.base)}})


def reference_to(draft: Eagle3Checkpoint) -> str:
    """A name by which `load_head` finds this draft from anywhere."""
    path = Path(draft.name).expanduser()
    if not path.is_dir():
        return draft.name
    return f"shipped:{path.name}" if path.resolve().parent == SHIPPED.resolve() else str(path.resolve())


def by_frequency(counts: Tensor, earlier: Tensor, earlier_tokens: float) -> Tensor:
    """Reorder `earlier`, whose order stands for that many tokens of text by Zipf's law, given some new counts."""
    zipf = 1 / torch.arange(1, len(earlier) + 1, dtype=torch.float64)
    return earlier[(counts[earlier] + earlier_tokens * zipf / zipf.sum()).argsort(descending=True, stable=True)]
