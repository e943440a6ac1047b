"""The engine's settings. Importing this does not import torch."""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftwood.spec.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GB = 1 << 30  # in every setting and message
CHOICES = {
    "quantize": ("none", "int8", "int4", "fp8"),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "kv_cache_dtype": ("auto", "int16", "int8", "fp8"),
    "generation_config": ("auto", "vllm"),
    "backend": ("auto", "cpu", "triton", "reference"),
}
BUILT_IN_DRAFTS = ("auto", "off", "lookup")  # any other draft is a name or a folder
MAX_LOOKUP_MEMORY = 1 << 24
PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size")
POSITIVE = ("threads", "kv_cache_gb", "max_model_len", "max_num_seqs", "max_step_rows", "max_token_latency_ms")


@dataclass(frozen=True)
class LoraModule:
    name: str  # what a request gives as its `model`
    path: str  # a hub name or a folder
    base_model_name: str | None = None  # its `parent` in the list of models

    def __post_init__(self) -> None:
        for value in (self.name, self.path, *filter(None, [self.base_model_name])):
            if not (isinstance(value, str) and value.strip() and value.isprintable()):
                raise UserError(f"in lora_modules, each name and path must be a line of text, not {value!r}")

    def cannot_share(self, why: str) -> UserError:
        alone = f"to serve it alone, give {self.path} as the model"
        return UserError(f"the adapter {self.name} cannot share its base: {why}; {alone}")


def read_lora_modules(given: object) -> list[LoraModule]:
    """vLLM's `NAME=PATH` or its JSON object, a mapping from names to paths, or a list of those."""
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    match given:
        case "" | None:  # as a template leaves it when it has no adapters
            return []
        case str() if "=" in given and not given.lstrip().startswith(("{", "[")):
            return [LoraModule(*given.split("=", 1))]
        case list() | tuple():
            return [module for each in given for module in read_lora_modules(each)]
        case {"name": name, "path": path, **rest} if rest.keys() <= {"base_model_name"}:
            base: Any = rest.get("base_model_name")
            return [LoraModule(name, path_text(path), base)]
        case Mapping() if not given.keys() & {"name", "path"}:
            return [LoraModule(name, path_text(path)) for name, path in given.items()]
    raise UserError(f'lora_modules takes NAME=PATH or {{"name": NAME, "path": PATH}}, not {given!r}')


def path_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str = DEFAULT_MODEL  # a hub name or a folder, of a checkpoint or a peft adapter
    revision: str | None = None  # the model's branch, tag or commit on the hub
    tokenizer: str | None = None  # a hub name or a folder, in place of the model's own tokenizer
    base_model: str | None = None  # what an adapter is merged into, in place of the model that it names
    lora_modules: Sequence[LoraModule] = ()  # adapters that share the model, unmerged
    enable_lora: bool | None = None  # vLLM needs it beside `lora_modules`, and here only False means anything
    max_loras: int | None = None  # the most adapters in one step
    max_lora_rank: int | None = None  # an adapter of a higher rank is refused
    generation_config: str = "auto"  # vllm ignores the checkpoint's sampling defaults
    draft: str = "auto"  # auto, off, lookup, or the name or folder of a draft
    quantize: str = "none"
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    dtype: str = "auto"  # auto is the checkpoint's
    backend: str = "auto"
    eager: bool = False  # on a GPU, launch each kernel from Python, in place of replaying CUDA graphs
    threads: int | None = None  # None is the cores that this process may really use
    tensor_parallel_size: int = 1  # processes that share each layer; threads and kv_cache_gb are then for each
    pipeline_parallel_size: int = 1  # processes that each hold a range of the layers; likewise
    ray_address: str | None = None  # of the cluster that places those; None keeps them on this machine
    kv_cache_gb: float | None = None
    gpu_memory_utilization: float | None = None  # the share of a GPU's memory that the engine may take in all
    kv_cache_dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_step_rows: int | None = None  # the most prompt tokens in one step
    max_token_latency_ms: float | None = None  # prompts are cut into chunks that keep a step this short
    tree_rows: int | None = None  # a fixed tree size for each sequence, root included, in place of the controller's
    tree_width: int = 4  # nodes expanded at each depth; 1 drafts chains
    lookup_memory: int = 0  # how many tokens of earlier outputs are kept for lookup to copy from
    lookup: bool = True  # False leaves a draft model alone, to measure it

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise UserError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in (
            *POSITIVE,
            "tree_rows",
            "tree_width",
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "max_loras",
            "max_lora_rank",
        ):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UserError(f"{name} must be above 0, not {value}")
        if self.tensor_parallel_size > 1 and self.pipeline_parallel_size > 1:
            raise UserError("tensor_parallel_size and pipeline_parallel_size do not combine; use more of one of them")
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise UserError(f"gpu_memory_utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}")
        if not 0 <= self.lookup_memory <= MAX_LOOKUP_MEMORY:
            raise UserError(f"lookup_memory must be from 0 to {MAX_LOOKUP_MEMORY} tokens, not {self.lookup_memory}")
        if twice := [name for name, count in Counter(own.name for own in self.lora_modules).items() if count > 1]:
            raise UserError(f"lora_modules has two adapters named {twice[0]}")
        if self.lora_modules and self.enable_lora is False:
            raise UserError("lora_modules names adapters, but enable_lora is off")
        if (self.tree_rows or 0) > 64:
            raise UserError(f"tree_rows must be at most 64, not {self.tree_rows}")
