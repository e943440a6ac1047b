"""The flags of every command that loads a model."""

import argparse
import logging
import re
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import Any

from draftwood.commands.arguments import given_values
from draftwood.spec.config import CHOICES, DEFAULT_MODEL, EngineConfig, LoraModule, read_lora_modules
from draftwood.spec.errors import UserError

log = logging.getLogger(__name__)

MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # as vLLM reads them
DTYPE_ALIASES = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given stays None, so that a config file or `EngineConfig` can fill it."""
    text = f"a hub name, a folder, a GGUF file or org/name:Q4_K_M (default: {DEFAULT_MODEL})"
    parser.add_argument("model", nargs="?", default=argparse.SUPPRESS, metavar="MODEL", help=text)
    add = parser.add_argument_group("engine").add_argument
    add("--model", help="the same as MODEL")
    add("--revision", help="the model's branch, tag or commit on the hub (default: main)")
    add("--tokenizer", metavar="NAME", help="a hub name or a folder, in place of the model's own tokenizer")
    add("--base-model", metavar="NAME", help="what an adapter is merged into (default: the model that it names)")
    add("--generation-config", choices=CHOICES["generation_config"], help="vllm ignores the model's sampling defaults")
    add("--draft", metavar="auto|off|lookup|PATH", help="auto takes the draft made for this model, or else lookup")
    add("--lookup-memory", type=readable_int, metavar="TOKENS", help="draft from earlier outputs too, such as 1M")
    add("--quantize", choices=CHOICES["quantize"], help="round the weights while loading (default: none)")
    add("--device", help="auto, cpu, cuda or cuda:N")
    add("--dtype", type=dtype_name, choices=CHOICES["dtype"], help="precision (default: the checkpoint's)")
    add("--backend", choices=CHOICES["backend"], help="which kernels run (default: the device's own)")
    add("--eager", action="store_true", default=None, help="on a GPU, use no CUDA graphs; slower, for finding faults")
    add("--threads", type=int, help="CPU threads (default: the cores that this process may use)")
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="GPUs or processes that share each layer")
    add("--pipeline-parallel-size", "-pp", type=int, metavar="N", help="stages that each hold a range of the layers")
    add("--kv-cache-gb", type=float, help="size of the KV pool")
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="of a GPU's memory, for weights and the KV pool")
    add("--kv-cache-dtype", type=dtype_name, choices=CHOICES["kv_cache_dtype"], help="precision of the KV pool")
    add("--max-model-len", type=context_length, metavar="N", help="such as 4096 or 4K (default: the model's)")
    add("--max-num-seqs", type=int, help=f"most requests running at once (default: {EngineConfig.max_num_seqs})")
    add("--max-token-latency-ms", type=float, help="cut prompts into chunks that keep each step this short")
    add("--tree-rows", type=int, help="a fixed tree size in place of the controller's, for measurements")


def add_lora_flags(parser: argparse.ArgumentParser) -> None:
    """For the commands whose requests name a model."""
    add = parser.add_argument_group("many adapters on one model").add_argument
    modules = 'adapters, which a request picks by its model; also {"name": NAME, "path": PATH}'
    add("--lora-modules", type=lora_modules, action="extend", metavar="NAME=PATH", help=modules)
    add("--enable-lora", action=argparse.BooleanOptionalAction, help="as in vLLM; --lora-modules implies it")
    add("--max-loras", type=int, metavar="N", help="the most adapters in one step (default: all)")
    add("--max-lora-rank", type=int, metavar="N", help="refuse an adapter of a higher rank (default: none)")


def lora_modules(text: str) -> list[LoraModule]:
    try:
        return read_lora_modules(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def dtype_name(text: str) -> str:
    return DTYPE_ALIASES.get(text, text)


def readable_int(text: str) -> int:
    match = re.fullmatch(r"(-?\d[\d_]{0,20}(?:\.\d{1,9})?)([kmgKMG]?)", text.strip())
    if not match or (number := Decimal(match[1]) * MULTIPLES[match[2]]) != int(number):
        raise argparse.ArgumentTypeError(f"expected a whole number such as 4096, 4k or 4K, not {text!r}")
    return int(number)


def context_length(text: str) -> int | None:
    return None if text in ("auto", "-1") else readable_int(text)


def engine_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The `EngineConfig` fields that the command line set."""
    given = given_values(args, (field.name for field in fields(EngineConfig)))
    if given.get("revision") and Path(given.get("model") or DEFAULT_MODEL).expanduser().exists():
        log.warning("--revision has no effect on a folder")
    if given.get("lookup_memory") and given.get("draft") == "off":
        log.warning("--lookup-memory has no effect with --draft off")
    return given
