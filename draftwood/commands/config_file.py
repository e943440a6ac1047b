"""`--config FILE`: a command's flags, kept in TOML, YAML or JSON."""

import argparse
import difflib
import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from draftwood.spec.errors import UserError

VERSION = 1
READERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".json": json.loads,
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
}


def fill_from_file(
    args: argparse.Namespace, path: Path, add_arguments: Callable[[argparse.ArgumentParser], None]
) -> None:
    """Set what the command line left unset. Each value goes through its flag's parser, so the two cannot differ."""
    parser = argparse.ArgumentParser(exit_on_error=False, allow_abbrev=False)
    add_arguments(parser)
    defaults = vars(parser.parse_args([]))
    for key, value in read_settings(path).items():
        name = key.replace("-", "_")
        if name not in defaults or name == "config":
            close = difflib.get_close_matches(name, defaults.keys() - {"config"}, 1)
            raise UserError(f"{path}: unknown setting {key!r}" + (f"; did you mean {close[0]}?" if close else ""))
        if value is None:
            continue
        try:
            parsed = getattr(parser.parse_args(as_arguments(name, value)), name)
        except argparse.ArgumentError as error:
            raise UserError(f"{path}: {key}: {error.message}") from None
        if isinstance(value, list) and not isinstance(parsed, list):
            raise UserError(f"{path}: {key} takes one value, not a list")
        if getattr(args, name) == defaults[name]:
            setattr(args, name, parsed)


def as_arguments(name: str, value: object) -> list[str]:
    if name == "draft" and value is False:  # how YAML reads a bare `off`
        value = "off"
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
    return {str(key): value for key, value in settings.items()}
