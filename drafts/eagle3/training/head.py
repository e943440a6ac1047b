"""An EAGLE-3 head as the trainer sees it."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from draftwood.drafts.eagle3 import checkpoint as files
from draftwood.drafts.eagle3.config import Eagle3Checkpoint, default_aux_layers
from draftwood.drafts.eagle3.exchange import write_published
from draftwood.drafts.eagle3.model import Eagle3Model
from draftwood.drafts.eagle3.training.graft import Graft
from draftwood.drafts.eagle3.training.initial import new_head
from draftwood.drafts.eagle3.training.unrolled import UnrolledEagle3
from draftwood.drafts.files.card import DraftCard, shipped_cards, target_fingerprint, write_card
from draftwood.drafts.files.weights_file import write_tensors
from draftwood.drafts.trainable import DONOR_POSITIONS, Design, Text, TrainableDraft, TrainingBatch, Unrolled
from draftwood.drafts.vocabulary import frequent_rows
from draftwood.spec.errors import UserError
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.model import Model


class Eagle3Head(Eagle3Checkpoint, TrainableDraft):
    title = "EAGLE-3"
    tag = "eagle3"

    @classmethod
    def read(cls, source: str | Path, target: Checkpoint | None = None) -> Self:
        head = files.load_head(source, target)
        if target:
            files.check_shapes(head, target)
        return cls(**vars(head))

    @classmethod
    def default_aux_layers(cls, target: Checkpoint) -> tuple[int, ...]:
        return default_aux_layers(target.architecture.layers)

    @classmethod
    def new(cls, target: Checkpoint, design: Design, sample: TrainingBatch) -> Self:
        return cls(**vars(new_head(target, design, sample)))

    @classmethod
    def find_donor(cls, name: str, target: Checkpoint) -> Self | None:
        """`auto` is the widest shipped head that is no wider than the target, no graft, and not the target's own."""
        if name != "auto":
            donor = cls.read(name)
            if donor.token_map or {"embed_tokens", "lm_head"} & donor.weights.keys() or "target" not in donor.card:
                raise UserError(f"{name} cannot be a donor: only a head that was distilled from nothing can")
            return donor
        own, widths = target_fingerprint(target), {}
        for folder, card in shipped_cards().items():
            if "donor" not in card and card["target"]["fingerprint"] != own:
                widths[folder] = card["head"]["hidden_size"]
        narrow = [folder for folder, width in widths.items() if width <= target.architecture.hidden_size]
        return cls.read(max(narrow, key=widths.__getitem__)) if narrow else None

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.config.aux_layers

    @property
    def digest(self) -> str:
        return files.weights_digest(self)

    def reading(self, aux_layers: tuple[int, ...]) -> Self:
        return replace(self, config=replace(self.config, aux_layers=aux_layers), other_aux_layers=())

    def settled(self, load_target: Callable[[], Model]) -> Self:
        if not self.other_aux_layers:
            return self
        target = load_target()
        positions = min(DONOR_POSITIONS, target.architecture.max_positions)
        return self.reading(Eagle3Model(self, target, positions, "none").aux_layers)

    def facts(self) -> dict[str, object]:
        return {
            "Parameters": f"{sum(weight.numel() for weight in self.weights.values()):,}",
            "Hidden size": self.config.hidden_size,
            "Auxiliary layers": ", ".join(map(str, self.aux_layers)) or None,
            "Trained context": self.config.max_positions,
        }

    def check_made_for(self, target: Checkpoint) -> None:
        files.check_target(self, target)

    def scored_tokens(self, target: Checkpoint) -> int:
        return len(self.vocabulary) if "lm_head" in self.weights else frequent_rows(target.architecture)

    def graft(self, model: Model, target: Checkpoint, texts: Iterable[Text], counts: Tensor, card: DraftCard) -> Self:
        head = Graft(self, model, target).fit(texts, self.default_aux_layers(target), counts)
        return type(self)(**vars(replace(head, card=card)))

    def unroll(self, target: Checkpoint, device: torch.device, feature_scale: Tensor | None = None) -> Unrolled:
        return UnrolledEagle3(self, target, device, feature_scale)

    def trained(self, weights: dict[str, Tensor], vocabulary: Tensor) -> Self:
        vocabulary = self.vocabulary if "lm_head" in self.weights else vocabulary
        return replace(self, weights=self.weights | weights, vocabulary=vocabulary)

    def save(self, folder: Path, card: DraftCard) -> None:
        donor = {"donor": self.card["donor"]} if self.token_map and "donor" in self.card else {}
        files.save_head(replace(self, card=card | donor), folder)

    def save_as_adapter(self, folder: Path, card: DraftCard) -> None:
        write_tensors(folder / files.VOCABULARY_FILE, {"vocabulary": self.vocabulary.int()})
        shutil.copymode(folder / files.VOCABULARY_FILE, folder / files.ADAPTER_FILE)  # safetensors ignores the umask
        write_card(folder, card)

    def export(self, target: Checkpoint, folder: Path, style: str, vocabulary: int, dtype: torch.dtype) -> None:
        head, (embedding, output) = self, self.borrowed_tables(target)
        if "lm_head" not in head.weights:
            kept = head.vocabulary[:vocabulary]
            head = replace(head, weights=head.weights | {"lm_head": output[kept]}, vocabulary=kept)
        if style == "speculators" or head.token_map:  # the other servers borrow the target's
            head = replace(head, weights={"embed_tokens": embedding} | head.weights)
        about = target.settings | {"name_or_path": target.name}
        write_published(head, folder, style, about, dtype)
