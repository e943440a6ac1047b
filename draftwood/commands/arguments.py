"""Reading a command line: vLLM's spellings that argparse lacks, and flags that would be dropped without a word."""

import argparse
import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from typing import Any

from draftwood.server.logs import LEVEL_VARIABLE, LEVELS
from draftwood.spec.errors import UserError

log = logging.getLogger(__name__)

SEVERAL_VALUES = ("--served-model-name", "--api-key", "--lora-modules")
INPUTS = ("config", "prompts", "trace")  # a repeat is refused, since dropping an input would change the result


def add_log_flag(parser: argparse.ArgumentParser) -> None:
    text = f"no level logs a prompt (default: ${LEVEL_VARIABLE}, or info)"
    parser.add_argument("--log-level", type=str.lower, choices=LEVELS, help=text)


def parse_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """The result's `flags` are those on the line.

    JSON objects add up. Any other later value replaces an earlier one, as scripts that append to a line expect, and
    the log says so. Watching the namespace also finds two flags that set one thing, such as `-q` and `--quantize`.
    """

    class Watched(argparse.Namespace):
        def __setattr__(self, name: str, value: Any) -> None:
            if isinstance(earlier := getattr(self, name, None), dict):
                value = earlier | value
            if earlier not in (None, parser.get_default(name), value) and not extends(value, earlier):
                if name in INPUTS:
                    raise UserError(f"--{name} is given twice, and takes one")
                log.warning("--%s is set more than once, and the last value holds", name.replace("_", "-"))
            super().__setattr__(name, value)

    flags = {word.partition("=")[0] for word in argv if word.startswith("-")}
    return argparse.Namespace(**vars(parser.parse_args(argv, Watched())), flags=flags)


def extends(value: Any, earlier: Any) -> bool:
    if isinstance(earlier, dict):
        return earlier.items() <= value.items()
    return isinstance(earlier, list) and value[: len(earlier)] == earlier


def json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    raise argparse.ArgumentTypeError("expected a JSON object")


def refuse_flags(args: argparse.Namespace, flags: str, reason: str) -> None:
    """Refuse any of these flags that was given. Ignoring it would give another result than the one asked for."""
    if given := args.flags.intersection(flags.split()):
        raise UserError(f"{min(given)} has no effect {reason}")


def note_flags(args: argparse.Namespace, flags: str, reason: str) -> None:
    """Warn that any of these flags is ignored. It could not have changed the result, so the command goes on."""
    for flag in sorted(args.flags.intersection(flags.split())):
        log.warning("%s has no effect %s", flag, reason)


def normalize_arguments(argv: list[str]) -> list[str]:
    """Rewrites `--max_model_len`, `--speculative-config.method ngram` and `--served-model-name a b`."""
    # A flag takes several words only if the model is named elsewhere. Otherwise its last word may be the model.
    model_named = not argv[:1] or not argv[0].startswith("-") or any(a.partition("=")[0] == "--model" for a in argv)
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = list(argv)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        flag, dot, key = name.partition(".")
        if not (flag.startswith("--") or flag in ("-O", "-cc", "-sc")):
            plain.append(word)
            continue
        flag = flag.replace("_", "-")
        if dot:
            *parents, key = key.split(".")
            fields = objects.setdefault(flag, {})
            for parent in parents:
                if not isinstance(fields := fields.setdefault(parent, {}), dict):
                    raise UserError(f"{flag}.{parent} has both a value and keys of its own")
            fields[key] = value = value if equals or not rest else rest.pop(0)
            with suppress(ValueError, RecursionError):  # `false` and `3` keep their types, and other words are text
                fields[key] = json.loads(value)
        elif flag in SEVERAL_VALUES and model_named and not equals:
            values = list(takewhile(lambda each: not each.startswith("-"), rest))
            plain += [f"{flag}={each}" for each in values] or [flag]
            del rest[: len(values)]
        else:
            plain.append(flag + equals + value)
    return [*plain, *(f"{flag}={json.dumps(fields)}" for flag, fields in objects.items()), *rest]


def given_values(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those flags that were given. The others are None, so that a config's defaults can fill them."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
