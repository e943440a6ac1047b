"""A model's files: its shape, its weights and how it wants to be sampled."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError, one_line
from draftwood.spec.models.adapter import Adapter, read_adapter
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.families import architecture_of, read_architecture
from draftwood.spec.models.generation_config import GenerationConfig
from draftwood.spec.models.gguf.config import read_config, read_generation, read_settings
from draftwood.spec.models.gguf.tensors import Place, list_places
from draftwood.spec.models.quantization import PACKED_NAMES, Quantization
from draftwood.spec.models.tensor_names import by_our_names, cannot_matter, list_tensors
from draftwood.spec.text.snapshot import TokenizerSnapshot
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.spec.utils.files import read_json
from draftwood.spec.utils.gguf_file import read_gguf
from draftwood.spec.utils.hub import find
from draftwood.spec.utils.sources import base_of, is_adapter, model_folder, model_source, tokenizer_of
from draftwood.verify_kernels.codes import Blocks, Stored, Table, widened

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass
class Checkpoint:
    """`stored` and `weight` map a tensor from its file, for a kernel to pack. Whatever is kept comes from `tensor`."""

    name: str
    folder: Path  # or its GGUF file
    tokenizer_folder: Path
    architecture: Architecture
    generation: GenerationConfig
    files: dict[str, tuple[Path, str]]  # each tensor's file, and its name there
    quantization: Quantization = field(default_factory=Quantization)
    adapter: Adapter = field(default_factory=Adapter)
    adapted: "Checkpoint | None" = None  # the model under that adapter
    asked: set[str] = field(default_factory=set)  # the tensors that have been looked for
    places: dict[str, Place] = field(default_factory=dict)  # of a GGUF file's tensors

    @classmethod
    def from_config(cls, config: EngineConfig) -> "Checkpoint":
        checkpoint = cls.open(model_source(config), config.base_model)
        if config.tokenizer:
            checkpoint.tokenizer_folder = find(config.tokenizer, weights=False)
        if config.generation_config == "vllm":
            checkpoint.generation = replace(checkpoint.generation, settings={})
        checkpoint.generation.check(checkpoint.name)
        return checkpoint

    @classmethod
    def open(cls, name_or_folder: str | Path, base_model: str | None = None) -> "Checkpoint":
        name = str(name_or_folder)
        if is_adapter(folder := model_folder(name)):
            return cls.open_adapter(name, base_model or base_of(folder, name))
        if base_model:
            raise UserError(f"base_model is for adapters, and {name} is not one")
        return cls.open_whole(name, folder)

    @classmethod
    def open_whole(cls, name: str, folder: Path) -> "Checkpoint":
        if folder.is_file():
            return cls.open_gguf(name, folder)
        architecture = read_architecture(folder, name)  # these refuse a model before its weights are downloaded
        quantization = Quantization.of(config := read_json(folder / "config.json"), name, folder)
        files = by_our_names(list_tensors(find(name), name, config.get("transformers_weights")), architecture, name)
        own = cls(name, folder, folder, architecture, GenerationConfig.read(folder), files, quantization)
        own.architecture = replace(
            architecture, tied=architecture.tied and own.has_one_table(), dtype=own.dtype(config)
        )
        return own

    @classmethod
    def open_gguf(cls, name: str, path: Path) -> "Checkpoint":
        file = read_gguf(path)
        try:
            architecture = architecture_of(config := read_config(file))
            places, generation = list_places(file, config), read_generation(file)
        except Exception as error:  # a key may have any type, and transformers' validators raise several kinds
            raise UserError(f"cannot load {name}: {one_line(error)}") from None
        files = {ours: (place.tensor.path, place.tensor.name) for ours, place in places.items()}
        return cls(name, path, path, architecture, generation, files, places=places)

    @classmethod
    def open_adapter(cls, name: str, base_name: str) -> "Checkpoint":
        try:
            if is_adapter(base_folder := model_folder(base_name)):
                raise UserError(f"{base_name} is an adapter too")
            base = cls.open_whole(base_name, base_folder)
        except UserError as error:
            raise UserError(
                f"cannot load the base of the adapter {name} (--base-model names another): {error}"
            ) from None
        adapter, shape = read_adapter(folder := find(name, pickles=True), name, base), base.architecture
        own = replace(
            base,
            name=name,
            folder=folder,
            tokenizer_folder=find(tokenizer_of(name, base_name), weights=False),
            architecture=replace(shape, vocab_size=adapter.vocab_size(shape)),
            generation=base.generation | GenerationConfig.read(folder),
            files={} if adapter.whole else base.files,
            quantization=Quantization() if adapter.whole else base.quantization,
            adapter=adapter,
            adapted=base,
        )
        own.architecture = replace(own.architecture, tied=shape.tied and own.has_one_table())
        return own

    def dtype(self, config: dict[str, Any]) -> torch.dtype:
        """As in transformers, the weights tell it where config.json does not. A quantised model takes 16 bits."""
        dtype, places = self.architecture.dtype, (config, config.get("text_config") or {})
        if not any(place.get(key) for place in places for key in ("dtype", "torch_dtype")):
            table = self.stored(self.architecture.tables[0])
            dtype = table.dtype if table is not None and table.dtype in FLOATS[1:] else dtype
        return torch.bfloat16 if self.quantization.method and dtype == torch.float32 else dtype

    def has_one_table(self) -> bool:
        """As in transformers, tables that the config ties stay apart if both are stored and they differ."""
        tables = self.architecture.tables
        if self.adapter.names.isdisjoint(tables) and not all(map(self.has, tables)):
            return True
        first, second = (widened(self.weight(name)) for name in tables)
        return first.equal(second) if first.dtype == second.dtype else first.float().equal(second.float())

    @property
    def base(self) -> "Checkpoint":
        """This model without its adapter, if it has one."""
        return self.adapted or self

    @property
    def settings(self) -> dict[str, Any]:
        """Its config.json, or what that would hold."""
        folder = self.base.folder
        return read_settings(read_gguf(folder)) if self.places else read_json(folder / "config.json")

    @cached_property
    def has_blocks(self) -> bool:
        """Whether it is a quantised GGUF file."""
        return any(place.tensor.is_quantized for place in self.places.values())

    @property
    def described_by(self) -> str:
        return "header" if self.places else "config.json"

    def has(self, name: str) -> bool:
        module, _, own = name.rpartition(".")
        packed = (f"{module}.{other}" for other in PACKED_NAMES.get(own, ()))
        return name in self.files or name in self.adapter.replaced or any(other in self.files for other in packed)

    def stored(self, name: str) -> Tensor | None:
        """Mapped from the file, not read, so a slice of it costs only the slice."""
        self.asked.add(name)
        if name not in self.files:
            return self.adapter.replaced.get(name)
        path, stored = self.files[name]
        try:
            if self.places:
                return self.places[name].tensor_as_stored()
            with safe_open(path, "pt") as file:
                return file.get_tensor(stored)
        except (OSError, SafetensorError, ValueError) as error:  # the file may have changed since it was listed
            raise UserError(f"cannot read {path.name} of {self.name}: {error}") from None

    def tensor(self, name: str, *shape: int, expert: int | None = None) -> Tensor:
        """In memory of its own, so the file may change while it is in use."""
        with torch.inference_mode(False):  # a trainer may use it too
            weight = self.weight(name, *shape, expert=expert)
            return (
                weight.clone(memory_format=torch.contiguous_format) if isinstance(weight, Tensor) else weight.widened()
            )

    def table(self, name: str, *shape: int) -> Table:
        """As `tensor`, but a GGUF file's rows stay quantised. Its users share one copy, so none may change it."""
        if (table := self.held_tables.get(name)) is None:
            weight = self.weight(name, *shape) if self.places else None
            table = (
                replace(weight, data=weight.data.copy()) if isinstance(weight, Blocks) else self.tensor(name, *shape)
            )
        return self.held_tables.setdefault(name, table)

    def weight(self, name: str, *shape: int, expert: int | None = None, transposed: bool = False) -> Stored:
        """With the adapter merged, and checked against `shape`, if given. `transposed` says how it is stored."""
        try:
            weight = self.unadapted(name, expert, transposed)
            if (own := self.adapter.replaced.get(name)) is not None:
                own = own if expert is None else own[expert]
                weight = own.mT if transposed else own
            if weight is not None and self.adapter.updates(name):
                weight = self.adapter.updated(name, widened(weight), expert)
        except (OSError, ValueError, IndexError, RuntimeError, ZeroDivisionError) as error:
            raise UserError(f"cannot read {name} of {self.name}: {one_line(error)}") from None
        if weight is None:
            raise UserError(f"the weights of {self.name} lack {name}")
        if isinstance(weight, Tensor) and weight.dtype not in FLOATS:
            raise UserError(f"{name} of {self.name} is stored as {weight.dtype}, which is not supported")
        if shape and weight.shape != shape:
            raise UserError(
                f"{name} of {self.name} is {list(weight.shape)}, but its {self.described_by} implies {list(shape)}"
            )
        return weight

    def unadapted(self, name: str, expert: int | None, transposed: bool) -> Stored | None:
        """As in transformers, a tied table is taken from its twin where the files lack it."""
        tables = self.architecture.tables
        if self.base.architecture.tied and name in tables and not self.base.has(name):
            self.asked.add(name)
            name = tables[name == tables[0]]
        module, _, own = name.rpartition(".")

        def read(part: str) -> Tensor | None:
            tensor = self.stored(f"{module}.{part}" if module else part)
            return tensor if tensor is None or expert is None else tensor[expert]

        weight: Stored | None
        if name in self.places:
            self.asked.add(name)
            weight = self.places[name].weight(expert)
        elif (weight := self.quantization.codes(read, own, transposed)) is None:
            weight = read(own)
            weight = weight.mT if transposed and weight is not None else weight
        if self.adapted and name in tables and weight is not None:  # an adapter may drop rows that no token has
            weight = weight[: self.architecture.vocab_size, :]
        return weight

    def check_all_used(self, unused: Collection[str] | None = None) -> None:
        """Once a model has loaded, refuse any tensor that it left unread and that would have changed its results."""
        for name in sorted({*self.files, *self.adapter.replaced} - self.asked if unused is None else unused):
            if not cannot_matter(name, self.architecture) and not self.adds_zero(name):
                stored = self.files[name][1] if name in self.files else name
                raise UserError(
                    f"{self.name} has the tensor {stored}, for which its {self.described_by} leaves no place"
                )

    def adds_zero(self, name: str) -> bool:
        """Some quantisers give every layer a bias or a zero point, which is zero where the layer has none."""
        offsets = self.stored(name) if name.endswith((".bias", "_zero_point")) else None
        return offsets is not None and not offsets.float().any()

    def check_gives_states(self) -> None:
        if not self.architecture.blocks:
            raise UserError(f"{self.name} runs on the general path, which gives a draft head no states to read")

    def embedding(self) -> Tensor:
        return widened(self.token_table())

    def output_weight(self) -> Tensor:
        return widened(self.token_table(output=True))

    def last_norm(self) -> Tensor:
        """What the norm before the output layer multiplies by."""
        norm = self.architecture.norm
        return (self.tensor(norm.weight).float() if norm.weight else torch.ones(norm.width)) + norm.offset

    def token_table(self, output: bool = False) -> Table:
        """The embedding's rows, or the output layer's."""
        shape = self.architecture
        return self.table(shape.tables[output and not shape.tied], shape.vocab_size, shape.hidden_size)

    @cached_property
    def held_tables(self) -> WeakValueDictionary[str, Table]:
        return WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "held_tables"}

    @cached_property
    def tokenizer_snapshot(self) -> TokenizerSnapshot:
        return TokenizerSnapshot.of(self.tokenizer_folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.tokenizer_snapshot.open()

    @property
    def eos_tokens(self) -> frozenset[int]:
        """Chat fine-tunes often change only the tokenizer's EOS, so it counts beside the configs'."""
        tokens = {*self.generation.eos_tokens, self.tokenizer_snapshot.eos_token}
        return frozenset(token for token in tokens if token is not None and 0 <= token < self.architecture.vocab_size)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        return self.generation.defaults(self.architecture.vocab_size)
