"""The flags of `draftwood serve`, and the settings that they make."""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from draftwood.commands.arguments import given_values, json_object
from draftwood.commands.engine_flags import add_engine_flags, add_lora_flags
from draftwood.commands.vllm_flags import add_vllm_flags
from draftwood.server.cluster.settings import ClusterConfig
from draftwood.server.settings import KEY_VARIABLE, ServerConfig
from draftwood.server.telemetry.advice import Advisor, remedies
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.training.learning.settings import LearnConfig

CAPTURE_MAX_MB = 1024
NEEDS = {
    "capture_max_mb": "capture",
    **dict.fromkeys(("max_loras", "max_lora_rank"), "lora_modules"),
    "allowed_methods": "allowed_origins",
    "allowed_headers": "allowed_origins",
    "requests_per_replica": "max_replicas",
    "prefill_min_tokens": "prefill_replicas",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument_group("server").add_argument
    add("--config", type=Path, metavar="FILE", help="these flags in TOML, YAML or JSON; the command line wins")
    add("--host", help=f"the address to listen on (default: {ServerConfig.host})")
    add("--port", type=int, help=f"0 takes any free one (default: {ServerConfig.port})")
    add_request_flags(add)
    keys = f"guards all but health and metrics; may be repeated (default: ${KEY_VARIABLE}, or none)"
    add("--api-key", action="append", metavar="KEY", help=keys)
    lists = {
        "hosts": "names, or *, that a proxy passes on as Host (default: with no key on loopback, only local ones)",
        "origins": "let pages from these origins, or *, call the server (default: none)",
        "methods": "that those pages may ask for (default: *)",
        "headers": "that those pages may send (default: *)",
    }
    for name, text in lists.items():
        add(f"--allowed-{name}", type=name_list, action="extend", metavar="A,B", help=text)
    add("--max-queue", type=int, help=f"requests that may wait before a 429 (default: {ServerConfig.max_queue})")
    add("--request-timeout-s", type=float, help="a deadline for every request (default: none)")
    add("--drain-timeout-s", type=float, help=f"how long SIGTERM waits (default: {ServerConfig.drain_timeout_s:g})")
    store = f"memory for the Responses API's conversations; 0 keeps none (default: {ServerConfig.response_store_mb:g})"
    add("--response-store-mb", type=float, metavar="MB", help=store)
    add("--wandb", metavar="PROJECT", help="log acceptance, throughput and latency to this W&B project")
    add("--capture", type=folder, metavar="DIR", help="record prompts and completions here, for `draftwood distill`")
    add("--capture-max-mb", type=float, metavar="MB", help=f"stop recording at this size (default: {CAPTURE_MAX_MB})")
    add_lora_flags(parser)
    add_learn_flags(parser)
    add_cluster_flags(parser)
    add_vllm_flags(parser)


def add_request_flags(add: Callable[..., object]) -> None:
    """Those that say how a request is read, with or without HTTP."""
    add("--served-model-name", action="append", metavar="NAME", help="may be repeated (default: MODEL)")
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the model's own")
    variables = 'for requests that do not set them, such as {"enable_thinking": false}'
    add("--default-chat-template-kwargs", type=json_object, metavar="JSON", help=variables)
    trusted = "let a message's text stand for the special tokens that it spells, and so open turns of its own"
    add("--allow-special-tokens", action="store_true", default=None, help=trusted)


def add_learn_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("learning while serving").add_argument
    add("--learn", type=folder, metavar="DIR", help="record requests here, and train the draft on them while idle")
    add("--learn-max-mb", type=float, metavar="MB", help=f"of recorded requests (default: {LearnConfig.max_mb:g})")
    add("--learn-device", metavar="DEVICE", help=f"cpu, cuda or cuda:N, to train on (default: {LearnConfig.device})")


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("replicas, on Ray Serve; engine flags then apply to each")
    counts = {
        "replicas": "engines behind this one endpoint",
        "max_replicas": "add replicas up to this many while the queue is long",
        "requests_per_replica": "running or queued, that autoscaling aims at",
        "prefill_replicas": "further engines that only compute long prompts",
        "prefill_min_tokens": "the shortest prompt that goes to them",
    }
    for name, text in counts.items():
        default = getattr(ClusterConfig, name)
        note = f" (default: {default})" if default else ""
        group.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=text + note)
    group.add_argument("--ray-address", metavar="auto|HOST:PORT", help="join this cluster (default: start a local Ray)")


def name_list(text: str) -> list[str]:
    """Names between commas, or a JSON list as vLLM takes it."""
    given = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    return [str(name).strip().removesuffix("/").lower() for name in given]


def folder(text: str) -> Path:
    """An unset variable leaves an empty name, which would put users' text in the working directory."""
    if not text.strip():
        raise argparse.ArgumentTypeError("the folder's name is empty")
    return Path(text)


def idle_flags(args: argparse.Namespace) -> Iterator[str]:
    """These are noted and not refused, since one config file may serve both with and without the other flag."""
    for name, needed in NEEDS.items():
        if getattr(args, name, None) is not None and not getattr(args, needed):
            yield f"--{name} has no effect without --{needed}".replace("_", "-")


def server_config(args: argparse.Namespace, engine: EngineConfig) -> ServerConfig:
    # A deployment that vLLM's variable guarded must not come up open.
    key = os.environ.get(KEY_VARIABLE, os.environ.get("VLLM_API_KEY") or None)
    settings: dict[str, Any] = {"served_model_name": [engine.model], "api_key": [] if key is None else [key]}
    settings |= given_values(args, (field.name for field in fields(ServerConfig)))
    settings["max_num_seqs"] = engine.max_num_seqs * cluster_config(args).most_replicas
    advice = {} if args.learn else remedies(engine, args.capture, cluster_config(args).needs_ray)  # it is learning
    return ServerConfig(**settings, advisor=Advisor(advice, suggests_int8=args.quantize is None))


def learn_config(args: argparse.Namespace, engine: EngineConfig) -> LearnConfig | None:
    given = {name: value for name in ("max_mb", "device") if (value := getattr(args, f"learn_{name}")) is not None}
    if args.learn is None:
        if given:
            raise UserError(f"--learn-{min(given).replace('_', '-')} needs --learn DIR")
        return None
    if cluster_config(args).needs_ray:
        raise UserError("--learn works with one engine; learn on one server, and give replicas a version as --draft")
    return LearnConfig(folder=args.learn.expanduser().absolute(), engine=engine, **given)


def cluster_config(args: argparse.Namespace) -> ClusterConfig:
    return ClusterConfig(**given_values(args, (field.name for field in fields(ClusterConfig))))
