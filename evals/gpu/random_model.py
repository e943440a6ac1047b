"""Models and heads of any shape, with random weights that are made as they are loaded."""

import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftwood.drafts.eagle3.config import Eagle3Checkpoint, new_config
from draftwood.drafts.model_free.lookup import LookupDrafter
from draftwood.drafts.model_free.prior import Prior
from draftwood.evals.selftest.kernels import random_tree
from draftwood.spec.build import assemble
from draftwood.spec.config import EngineConfig, LoraModule
from draftwood.spec.engine import Engine
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.checkpoint import Checkpoint
from draftwood.spec.models.families import architecture_of
from draftwood.spec.models.generation_config import GenerationConfig
from draftwood.spec.models.layers.lora import LoraAdapter
from draftwood.spec.models.layers.mlp import MLPConfig
from draftwood.spec.models.model import Model
from draftwood.spec.outputs import LoraInfo
from draftwood.spec.scheduling.page_pool import pages_for
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.verify_kernels.batch import MAX_TREE_ROWS, Rows

LLAMA_8B: dict[str, Any] = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 16384,
    "dtype": "bfloat16",
}
TINY: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 512,
    "max_position_embeddings": 256,
    "dtype": "float32",
}


class Case(NamedTuple):
    sequences: int
    rows: int  # of each
    context: int

    @property
    def pages(self) -> int:
        return self.sequences * pages_for(self.context + self.rows)

    def trees(self, pages: Sequence[int]) -> list[Rows]:
        """The same random tree for each sequence, or a chain if that has too many rows for a tree."""
        tables = [pages[batch_index :: self.sequences] for batch_index in range(self.sequences)]
        if self.rows > MAX_TREE_ROWS:
            return [Rows.chain(table, self.context, self.rows) for table in tables]
        branches = random_tree(self.rows, random.Random(0))
        return [Rows(table, [self.context] * self.rows, branches) for table in tables]


def random_weight(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The same for the same name and kind of device. Each layer keeps its input's scale."""
    if device.type == "meta" or len(shape) == 1:
        return torch.ones(shape, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, device=device, generator=generator).mul_(shape[-1] ** -0.5)


@dataclass
class RandomCheckpoint(Checkpoint):
    device: torch.device | str = "cpu"

    @classmethod
    def shaped(cls, settings: dict[str, Any], device: torch.device | str = "cpu") -> "RandomCheckpoint":
        """`settings` are those of a transformers config, which is Llama's unless they name a `model_type`."""
        from transformers import AutoConfig

        architecture = architecture_of(AutoConfig.for_model(**{"model_type": "llama"} | settings))
        return cls("random", Path(), Path(), architecture, GenerationConfig(), {}, device=device)

    @property
    def eos_tokens(self) -> frozenset[int]:
        return frozenset()

    def weight(self, name: str, *shape: int, expert: int | None = None, transposed: bool = False) -> Tensor:
        name = name if expert is None else f"{name}.{expert}"
        return random_weight(name, shape, torch.device(self.device)).to(self.architecture.dtype)


def random_head(target: Checkpoint, device: torch.device | str = "cpu") -> Eagle3Checkpoint:
    arch = target.architecture
    config = new_config(arch, rope_theta=1e4, max_positions=2048)
    weights = {name: random_weight(name, shape, torch.device(device)) for name, shape in config.shapes().items()}
    return Eagle3Checkpoint(name="random", config=config, weights=weights, vocabulary=torch.arange(arch.vocab_size))


def random_lora(index: int, shape: Architecture, rank: int, device: torch.device | str = "cpu") -> LoraAdapter:
    """Of every projection in the attention and the dense feed-forward parts."""
    dense = (part for _, mlp in shape.blocks if isinstance(mlp, MLPConfig) for part in (mlp.gate, mlp.up, mlp.down))
    parts = [*(part for mixer in shape.attentions.values() for part in (*mixer.inputs, mixer.out)), *dense]
    name, weight = f"lora{index}", partial(random_weight, device=torch.device(device))
    weights = {
        own.weight: (
            weight(name + own.weight, (rank, own.shape[1])),
            weight(own.weight + name, (own.shape[0], rank)),
            0.3,
        )
        for own in parts
    }
    return LoraAdapter(LoraModule(name, name), "random", weights, LoraInfo(index, name, frozenset(), {}))


def drafting_engine(config: EngineConfig, model: Model, draft: DraftModel, prior: Prior | None = None) -> Engine:
    return assemble(config, model, [LookupDrafter(prior)], "random", draft)
