"""The flags of every command that loads a model."""

import argparse
from dataclasses import fields
from typing import Any

from draftwood.spec.config import CHOICES, DEFAULT_MODEL, EngineConfig


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given stays None, so that a config file or `EngineConfig` can fill it."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"a hub name or a folder (default: {DEFAULT_MODEL})")
    add = parser.add_argument_group("engine").add_argument
    add("--draft", metavar="auto|off|lookup|PATH", help="auto takes the draft made for this model, or else lookup")
    add("--quantize", choices=CHOICES["quantize"], help="round the weights while loading (default: none)")
    add("--device", help="auto, cpu, cuda or cuda:N")
    add("--dtype", choices=CHOICES["dtype"], help="precision (default: the checkpoint's)")
    add("--backend", choices=CHOICES["backend"], help="which kernels run (default: the device's own)")
    add("--eager", action="store_true", default=None, help="on a GPU, use no CUDA graphs; slower, for finding faults")
    add("--threads", type=int, help="CPU threads (default: the cores that this process may use)")
    add("--tensor-parallel-size", type=int, metavar="N", help="share each layer among N GPUs or processes (default: 1)")
    add("--kv-cache-gb", type=float, help="size of the KV pool")
    add("--kv-cache-dtype", choices=CHOICES["kv_cache_dtype"], help="precision of the KV pool")
    add("--max-model-len", type=int, help="most tokens in a prompt and its completion (default: the model's)")
    add("--max-num-seqs", type=int, help=f"most requests running at once (default: {EngineConfig.max_num_seqs})")
    add("--max-token-latency-ms", type=float, help="cut prompts into chunks that keep each step this short")
    add("--tree-rows", type=int, help="a fixed tree size in place of the controller's, for measurements")


def engine_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The `EngineConfig` fields that the command line set."""
    given = {field.name: getattr(args, field.name, None) for field in fields(EngineConfig)}
    return {name: value for name, value in given.items() if value is not None}
