"""A model's files: its shape, its weights and how it wants to be sampled."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwood.spec.errors import UserError
from draftwood.spec.files import read_json
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.hub import find

ADAPTER = "adapter_config.json"


@dataclass
class Checkpoint:
    name: str
    folder: Path
    tokenizer_folder: Path
    architecture: Architecture
    generation: dict[str, Any]  # the generation config, over the model's own
    files: dict[str, Path]  # where each tensor is
    merged: dict[str, Tensor] = field(default_factory=dict)  # every tensor, where an adapter has been merged
    adapted: "Checkpoint | None" = None  # the model under that adapter

    @classmethod
    def open(cls, name_or_folder: str | Path) -> "Checkpoint":
        name = str(name_or_folder)
        folder = find(name, weights=False)
        if (folder / ADAPTER).exists():
            return cls.open_adapter(name, find(name))
        architecture = Architecture.read(folder, name)  # refuses a model before its weights are downloaded
        generation = {"eos_token_id": read_json(folder / "config.json").get("eos_token_id")}
        if (file := folder / "generation_config.json").exists():
            generation |= {key: value for key, value in read_json(file).items() if value is not None}
        return cls(name, folder, folder, architecture, generation, list_tensors(find(name), name))

    @classmethod
    def open_adapter(cls, name: str, folder: Path) -> "Checkpoint":
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        if not (base_name := read_json(folder / ADAPTER).get("base_model_name_or_path")):
            raise UserError(f"the adapter {name} does not name a base model")
        base = cls.open(base_name)
        try:
            model = AutoModelForCausalLM.from_pretrained(base.folder, dtype=torch.float32)
            merged = PeftModel.from_pretrained(model, folder).merge_and_unload().state_dict()
        except Exception as error:  # peft has no error type of its own
            raise UserError(f"cannot merge the adapter {name}: {str(error).strip().splitlines()[0]}") from None
        tokenizer_folder = folder if (folder / "tokenizer.json").exists() else base.tokenizer_folder
        return cls(name, folder, tokenizer_folder, base.architecture, base.generation, {}, merged, base)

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

    def output_weight(self) -> Tensor:
        arch = self.architecture
        own = not arch.tied or self.has("lm_head.weight")
        return self.tensor("lm_head.weight" if own else "model.embed_tokens.weight", arch.vocab_size, arch.hidden_size)

    @property
    def eos_tokens(self) -> frozenset[int]:
        eos = self.generation["eos_token_id"]
        tokens = eos if isinstance(eos, list) else [eos]
        return frozenset(token for token in tokens if token is not None and 0 <= token < self.architecture.vocab_size)

    @property
    def sampling_defaults(self) -> dict[str, float]:
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        defaults = {name: self.generation[name] for name in names if name in self.generation}
        return defaults | {"temperature": 0.0} if self.generation.get("do_sample") is False else defaults


def list_tensors(folder: Path, name: str) -> dict[str, Path]:
    if (index := folder / "model.safetensors.index.json").exists():
        files = sorted({folder / file for file in read_json(index).get("weight_map", {}).values()})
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
