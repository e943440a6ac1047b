"""`--config FILE`: a command's flags, kept in TOML, YAML or JSON."""

import argparse
import difflib
import json
import tomllib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from draftwood.spec.errors import UserError

VERSION = 1


class TextLoader(yaml.BaseLoader):
    """Leaves every value as text. YAML would read `off` as false, and the key 0123 as 83."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = self.construct_pairs(node, deep)
        return by_name((key, None if value in ("", "~", "null") else value) for key, value in pairs)


def by_name(pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key).replace("-", "_")) in settings:
            raise ValueError(f"{name} is set twice")
        settings[name] = value
    return settings


READERS: dict[str, Callable[[str], Any]] = {
    ".toml": lambda text: by_name(tomllib.loads(text).items()),
    ".json": partial(json.loads, object_pairs_hook=by_name),
    ".yaml": partial(yaml.load, Loader=TextLoader),
    ".yml": partial(yaml.load, Loader=TextLoader),
}


def fill_from_file(
    args: argparse.Namespace, path: Path, add_arguments: Callable[[argparse.ArgumentParser], None]
) -> None:
    """Set what the command line left unset. Each value goes through its flag's parser, so the two cannot differ."""
    parser = argparse.ArgumentParser(exit_on_error=False, allow_abbrev=False)
    add_arguments(parser)
    defaults = vars(parser.parse_args([]))
    for name, value in read_settings(path).items():
        if name not in defaults or name == "config":
            close = difflib.get_close_matches(name, defaults.keys() - {"config"}, 1)
            raise UserError(f"{path}: unknown setting {name!r}" + (f"; did you mean {close[0]}?" if close else ""))
        if value is None and name == "api_key":  # as a template leaves it when its variable is unset
            raise UserError(f"{path}: api_key is empty; leave it out to serve without a key")
        if value is None:
            continue
        try:
            parsed = getattr(parser.parse_args(as_arguments(name, value)), name)
        except argparse.ArgumentError as error:
            raise UserError(f"{path}: {name}: {error.message}") from None
        if isinstance(value, list) and not isinstance(parsed, list):
            raise UserError(f"{path}: {name} takes one value, not a list")
        if getattr(args, name) == defaults[name]:
            setattr(args, name, parsed)


def as_arguments(name: str, value: object) -> list[str]:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    values = value if isinstance(value, list) and name != "model" else [value]
    if any(isinstance(item, dict | list | bool) for item in values):
        raise argparse.ArgumentError(None, "expected text or a number")
    return ["--", str(value)] if name == "model" else [f"--{name.replace('_', '-')}={item}" for item in values]


def read_settings(path: Path) -> dict[str, Any]:
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise UserError(f"{path}: a config file's name must end in {', '.join(READERS)}")
    try:
        raw = path.expanduser().read_bytes()
        settings = reader(raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its full text quotes the line, which may hold the key
        line = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise UserError(f"{path}: {error.problem}{line}") from None
    except UnicodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None
    if settings is None:
        return {}
    if not isinstance(settings, dict):
        raise UserError(f"{path}: expected settings by name, such as port = 8000")
    version = settings.pop("version", VERSION)
    if str(version) != str(VERSION):
        raise UserError(f"{path} has config version {version}, and this draftwood reads version {VERSION}")
    return settings
