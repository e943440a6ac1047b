"""`--config FILE`: a command's flags, kept in TOML, YAML or JSON."""

import argparse
import difflib
import json
import re
import tomllib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from draftwood.commands.arguments import add_log_flag
from draftwood.commands.engine_flags import context_length, readable_int
from draftwood.commands.vllm_flags import Translate
from draftwood.server.logs import set_log_level
from draftwood.server.settings import KEY_VARIABLE
from draftwood.spec.errors import UserError, one_line
from draftwood.spec.utils.text_files import SpelledFloat, YamlLoader, read_text

VERSION = 1
TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "none", "0"), False)
OFF_UNLESS_GIVEN = ("learn", "capture", "wandb", "lookup_memory")  # these take a value, or `false`
JSON_SETTINGS = ("_config", "_kwargs", "_overrides", "_scaling", "_per_prompt", "_modules")  # whose values are objects
# As shells, Compose, Helm, Windows and LiteLLM spell one. Taken as text, it would be a key that anyone can guess.
VARIABLE = re.compile(r"\$\{.*\}|\$\(.*\)|^\{\{.*\}\}$|^\$(env:)?[A-Z_][A-Z0-9_]*$|^%\w+%$|^os\.environ/")
PASTED = {r"^```": "a Markdown fence", r"\xa0": "a no-break space", r"[\u201c\u201d\u2018\u2019]": "curly quotes"}


class FlagParser(argparse.ArgumentParser):
    """Keeps the action that `add_argument` returns for each flag, by the flag's name in a config file."""

    def __init__(self) -> None:
        self.flags: dict[str, argparse.Action] = {}
        super().__init__(add_help=False, exit_on_error=False, conflict_handler="resolve")

    def add_argument(self, *args: Any, **kwargs: Any) -> argparse.Action:
        action = super().add_argument(*args, **kwargs)
        self.flags |= {flag[2:].replace("-", "_"): action for flag in action.option_strings if flag.startswith("--")}
        return action

    def add_argument_group(self, *args: Any, **kwargs: Any) -> Any:
        """Groups only arrange the help, so their flags go to the parser itself."""
        group: Any = super().add_argument_group(*args, **kwargs)
        group.add_argument = self.add_argument
        return group


def fill_from_file(
    args: argparse.Namespace, path: Path, add_arguments: Callable[[argparse.ArgumentParser], None]
) -> None:
    """Set what the command line left unset. Each value goes through its flag's parser, so the two cannot differ."""
    add_arguments(parser := FlagParser())
    add_log_flag(parser)
    del parser.flags["config"]
    defaults, set_by = vars(parser.parse_args([])), dict[str, str]()
    if not (settings := read_settings(path)):
        args.notes = [*args.notes, f"{path} sets nothing"]
    for name, value in settings.items():
        try:
            parsed = vars(parser.parse_args(as_arguments(name, value, parser.flags)))
        except argparse.ArgumentError as error:
            raise UserError(f"{path}: {name}: {error.message}") from None
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        args.notes = [*args.notes, *parsed.pop("notes")]
        for field, result in parsed.items():
            if result == defaults[field]:
                continue
            if isinstance(value, list) and not isinstance(result, list):
                raise UserError(f"{path}: {name} takes one value, not a list")
            if set_by.setdefault(field, name) != name:
                raise UserError(f"{path}: {set_by[field]} and {name} both set {field}")
            if getattr(args, field) == defaults[field]:
                setattr(args, field, result)
    if "log_level" in set_by:
        set_log_level(args.log_level)


def as_arguments(name: str, value: object, flags: dict[str, argparse.Action]) -> list[str]:
    """The words of a command line that give this one setting."""
    if name not in flags:
        hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, flags, 1))
        hint = "; flags go at the top of the file, not in a table" if isinstance(value, dict) and not hint else hint
        raise UserError(f"unknown setting {name!r}{hint}")
    flag, on = name.replace("_", "-"), TRUTHS.get(str(value).lower())
    if name == "api_key" and value in (None, []):  # as a template leaves it when its variable is unset
        raise UserError("api_key is empty; leave it out to serve without a key")
    if value is None or (name in OFF_UNLESS_GIVEN and on is False):
        return []
    if name == "draft" and value is False:  # YAML's reading of `off`
        return ["--draft=off"]
    if flags[name].nargs != 0:
        items = value if isinstance(value, list) else [value]
        return [f"--{flag}={as_text(name, item, flags[name])}" for item in items]
    if on is None:
        raise UserError(f"{name} must be true or false")
    return [f"--{flag}"] if on else [f"--no-{flag}"] if f"no_{name}" in flags else []


def as_text(name: str, value: object, action: argparse.Action) -> str:
    if isinstance(value, dict) and name.endswith(JSON_SETTINGS):
        return json.dumps(value, default=str)
    if isinstance(value, dict | list | bool | None):
        hint = ", not true or false; leave it out, or put text in quotes" if isinstance(value, bool) else ""
        raise argparse.ArgumentError(None, f"expected text or a number{hint}")
    counts = action.type in (int, readable_int, context_length) or isinstance(action, Translate)
    text = str(int(value) if counts and isinstance(value, float) and value.is_integer() else value)
    if VARIABLE.search(text) and name != "chat_template":
        advice = f"leave it out and set {KEY_VARIABLE}" if name == "api_key" else "give it on the command line"
        raise UserError(f"{name} names a variable, and a config file expands none; {advice}")
    return text


def by_name(pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key).replace("-", "_")) in settings:
            raise ValueError(f"{name} is set twice")
        settings[name] = value
    return settings


class ConfigLoader(YamlLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return by_name((key, None if value == "" else value) for key, value in self.construct_pairs(node, deep))


ConfigLoader.add_multi_constructor("!", lambda *_: "${}")  # a tag, as in `!ENV KEY`, is refused as a variable
READERS: dict[str, Callable[[str], Any]] = {
    ".toml": lambda text: by_name(tomllib.loads(text, parse_float=SpelledFloat).items()),
    ".json": partial(json.loads, object_pairs_hook=by_name, parse_float=SpelledFloat),
    **dict.fromkeys((".yaml", ".yml"), partial(yaml.load, Loader=ConfigLoader)),
}


def read_settings(path: Path) -> dict[str, Any]:
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise UserError(f"{path}: a config file's name must end in {', '.join(READERS)}")
    text = read_text(path)
    try:
        settings = reader(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        problem = one_line(error)
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:  # its own text could quote an API key
            problem = f"{error.problem} (at line {error.problem_mark.line + 1})"
        pasted = "".join(f"; it holds {what}" for mark, what in PASTED.items() if re.search(mark, text, re.MULTILINE))
        raise UserError(f"{path} is not valid {path.suffix[1:].upper()}: {problem}{pasted}") from None
    if settings is None:
        return {}
    if not isinstance(settings, dict):
        raise UserError(f"{path}: expected settings by name, such as port = 8000")
    version = settings.pop("version", VERSION)
    if str(version) != str(VERSION):
        raise UserError(f"{path} has config version {version}, and this draftwood reads version {VERSION}")
    return settings
