"""Spellings of a command line that vLLM's parser takes and argparse does not."""

import json
from itertools import takewhile
from typing import Any


def normalize_arguments(argv: list[str]) -> list[str]:
    """Rewrites `--max_model_len`, `--speculative-config.method ngram` and `--served-model-name a b`."""
    # Otherwise the word after a served name may be the model.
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
            objects.setdefault(flag, {})[key] = value if equals or not rest else rest.pop(0)
        elif flag in ("--served-model-name", "--lora-modules") and model_named and not equals:
            values = list(takewhile(lambda each: not each.startswith("-"), rest))
            plain += [f"{flag}={each}" for each in values] or [flag]
            del rest[: len(values)]
        else:
            plain.append(flag + equals + value)
    return [*plain, *(f"{flag}={json.dumps(fields)}" for flag, fields in objects.items()), *rest]
