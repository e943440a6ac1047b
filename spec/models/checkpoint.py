"""A model's files: its shape, its weights and how it wants to be sampled."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.files import read_json
from draftwood.spec.models.adapter import merge_adapter
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.families import read_architecture
from draftwood.spec.models.generation_config import GenerationConfig
from draftwood.spec.models.hub import find
from draftwood.spec.models.sources import base_of, is_adapter, model_source, tokenizer_of
from draftwood.spec.text.tokenizer import Tokenizer


@dataclass
class Checkpoint:
    name: str
    folder: Path
    tokenizer_folder: Path
    architecture: Architecture
    generation: GenerationConfig
    files: dict[str, Path]  # where each tensor is
    merged: dict[str, Tensor] = field(default_factory=dict)  # every tensor, where an adapter has been merged
    adapted: "Checkpoint | None" = None  # the model under that adapter

    @classmethod
    def from_config(cls, config: EngineConfig) -> "Checkpoint":
        checkpoint = cls.open(model_source(config), config.base_model)
        if config.tokenizer:
            checkpoint.tokenizer_folder = find(config.tokenizer, weights=False)
        return checkpoint

    @classmethod
    def open(cls, name_or_folder: str | Path, base_model: str | None = None) -> "Checkpoint":
        name = str(name_or_folder)
        folder = find(name, weights=False)
        if is_adapter(folder):
            return cls.open_adapter(name, base_model or base_of(folder, name))
        if base_model:
            raise UserError(f"base_model is for adapters, and {name} is not one")
        return cls.open_whole(name, folder)

    @classmethod
    def open_whole(cls, name: str, folder: Path) -> "Checkpoint":
        architecture = read_architecture(folder, name)  # refuses a model before its weights are downloaded
        return cls(name, folder, folder, architecture, GenerationConfig.read(folder), list_tensors(find(name), name))

    @classmethod
    def open_adapter(cls, name: str, base_name: str) -> "Checkpoint":
        try:
            if is_adapter(base_folder := find(base_name, weights=False)):
                raise UserError(f"{base_name} is an adapter too")
            base = cls.open_whole(base_name, base_folder)
        except UserError as error:
            raise UserError(
                f"cannot load the base of the adapter {name} (--base-model names another): {error}"
            ) from None
        folder = find(name, pickles=True)
        merged, architecture = merge_adapter(base.folder, folder, name), base.architecture
        tied = torch.equal(*(merged[f"{module}.weight"] for module in (architecture.embedding, architecture.lm_head)))
        return cls(
            name,
            folder,
            find(tokenizer_of(name, base_name), weights=False),
            replace(architecture, tied=tied),
            base.generation | GenerationConfig.read(folder),
            files={},
            merged=merged,
            adapted=base,
        )

    @property
    def base(self) -> "Checkpoint":
        """This model without its adapter, if it has one."""
        return self.adapted or self

    def has(self, name: str) -> bool:
        return name in self.files or name in self.merged

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Mapped from the file, not read, so a slice of it costs only the slice. Checked against `shape`, if given."""
        if not self.has(name):
            raise UserError(f"the weights of {self.name} lack {name}")
        if self.merged:
            tensor = self.merged[name]
        else:
            with safe_open(self.files[name], "pt") as file:
                tensor = file.get_tensor(name)
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise UserError(f"{name} of {self.name} is stored as {tensor.dtype}, which is not supported")
        if shape and tensor.shape != shape:
            raise UserError(f"{name} of {self.name} is {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def embedding(self) -> Tensor:
        return self.token_table(self.architecture.embedding, self.architecture.lm_head)

    def output_weight(self) -> Tensor:
        return self.token_table(self.architecture.lm_head, self.architecture.embedding)

    def token_table(self, module: str, twin: str) -> Tensor:
        """As in transformers, a tied weight is taken from its twin only where the files lack it."""
        arch = self.architecture
        borrowed = arch.tied and not self.has(f"{module}.weight") and self.has(f"{twin}.weight")
        return self.tensor(f"{twin if borrowed else module}.weight", arch.vocab_size, arch.hidden_size)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.tokenizer_folder)

    @property
    def eos_tokens(self) -> frozenset[int]:
        """Chat fine-tunes often change only the tokenizer's EOS, so it counts beside the configs'."""
        tokens = {*self.generation.eos_tokens, self.tokenizer.hf.eos_token_id}
        return frozenset(token for token in tokens if token is not None and 0 <= token < self.architecture.vocab_size)

    @property
    def sampling_defaults(self) -> dict[str, float]:
        return self.generation.sampling


def list_tensors(folder: Path, name: str) -> dict[str, Path]:
    """As in transformers, a single file comes before an index, which may be left over from an earlier save."""
    if (whole := folder / "model.safetensors").exists():
        files = [whole]
    elif (index := folder / "model.safetensors.index.json").exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(file, str) for file in names.values()):
            raise UserError(f"the weight_map in {index.name} of {name} must map each tensor to a file")
        files = sorted({folder / file for file in names.values()})
    else:
        files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise UserError(f"{name} has no safetensors weights; load it in transformers and `save_pretrained` it")
    places: dict[str, Path] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                places |= dict.fromkeys(file.keys(), path)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {path.name} of {name}: {error}") from None
    return places
