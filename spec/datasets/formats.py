"""Split a JSON, YAML, CSV or text file into rows."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from draftwood.spec.datasets.layouts import COLUMNS, SYSTEMS
from draftwood.spec.datasets.table import RULE, find_header, key_of, table_rows
from draftwood.spec.errors import UserError
from draftwood.spec.utils.text_files import YamlLoader, read_text

Rows = Iterator[tuple[str, Any]]  # each with its place, such as "line 3", or "row 3" of a list

UNREAD = ("toml", "ini", "xml", "html", "htm", "rtf", "xls", "xlsx", "ods", "docx", "pdf", "parquet", "arrow")
WRAPPERS = ("data", "rows", "prompts", "examples", "items", "records", "train", "instances", "requests")
MARKUP = re.compile(r"\s*(<\?xml|<!doctype|<html|\{\\rtf)", re.IGNORECASE)
FENCE = re.compile(r"^ {0,3}(?:```+|~~~+)[ \t]*([\w+-]*)[ \t]*$", re.MULTILINE)
MARKDOWN_LINE = re.compile(r"^(?:#{1,6}|[-*+]|\d+\.) ", re.MULTILINE)
DATA_LINE = re.compile(r"^ *(?:[\[{]|- )|[|>][-+]?$", re.MULTILINE)  # of JSON or YAML
JSON_OPENING = re.compile(r'\s*(\{\s*"|\[\s*[\[{"])')
YAML_OPENING = re.compile(rf"\s*(---\n)?(- ({'|'.join(COLUMNS)}):\s|({'|'.join(COLUMNS)}):\n\s*- )", re.IGNORECASE)
GAP = re.compile(r"(?:[\s,\ufeff\x1a]|^[ \t]*(?:#|//).*)*+", re.MULTILINE)  # what may stand between JSON values


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix.removeprefix(".")


def read_rows(path: Path, encoding: str | None = None, data: bytes | None = None) -> Rows:
    """The suffix names the format. Rows are strings, lists or dicts. `data` is the file's content, if known."""
    text, suffix = read_text(path, encoding, data), suffix_of(path)
    if suffix in UNREAD or MARKUP.match(text):
        raise UserError(f"{path} is not a text file that can be read; save it as JSON Lines, CSV, YAML or plain text")
    if path.name.startswith("traffic-") and suffix == "jsonl":
        text = text[: text.rfind("\n") + 1]  # a server may be writing the last line, or was killed while it did
    try:
        text, suffix = _unfenced(text, suffix)
        rows = READERS[suffix](text) if suffix in READERS else _text_rows(text, suffix in ("md", "markdown"))
        yield from ((f"{path}: {place}", row) for place, row in rows)
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None


def _unfenced(text: str, suffix: str) -> tuple[str, str]:
    """What lies inside a Markdown fence, as data comes when it is copied from a chat. Lines keep their numbers."""
    fences = list(FENCE.finditer(text))
    before = text[: fences[0].start()] if fences else ""
    if len(fences) < 2 or DATA_LINE.search(before) or find_header(before, [COLUMNS]):
        return text, suffix  # where the data began earlier, the fence is part of a prompt
    suffix = named if (named := fences[0][1].lower()) in READERS else suffix
    if (before + text[fences[-1].end() :]).strip() and (len(fences) > 2 or suffix not in READERS):
        raise _markdown_error(text, fences[0])
    return "\n" * before.count("\n") + text[fences[0].end() : fences[-1].start()], suffix


def _markdown_error(text: str, syntax: re.Match[str]) -> ValueError:
    line = text.count("\n", 0, syntax.start()) + 1
    return ValueError(f"line {line}: this is Markdown; write one prompt on each line, or use JSON Lines, CSV or YAML")


def _text_rows(text: str, markdown: bool) -> Rows:
    """One prompt a line. Editors and Excel also save data as .txt, so a file that opens as data is read as that."""
    first, second, *_ = *text.lstrip().split("\n", 2), ""
    if JSON_OPENING.match(text):
        return json_rows(text)
    if YAML_OPENING.match(text):
        return _yaml_rows(text)
    if (header := find_header(first, [COLUMNS])) and (header.plain or RULE.fullmatch(second)):
        return _csv_rows(text)
    if syntax := FENCE.search(text) or (markdown and MARKDOWN_LINE.search(text)):
        raise _markdown_error(text, syntax)
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _csv_rows(text: str) -> Rows:
    if not (header := find_header(text, [COLUMNS])):
        if not text.strip():
            return iter(())
        raise ValueError(f"line 1: no heading says which column holds the prompts; use one of {', '.join(COLUMNS)}")
    return ((f"line {line}", row) for line, row in table_rows(text, header))


def json_rows(text: str, line: int = 1) -> Rows:
    """Any number of values, so JSON, JSON Lines and what `jq` prints are one format. `line` is the first's."""
    text = re.sub(r",\s*\]\s*\Z", "]", text)  # a comma after the last row
    decode, start, end = json.JSONDecoder(strict=False).raw_decode, 0, 0
    while (gap := GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            reason = error.msg.removesuffix(" at") + (f", on line {error.lineno}" if error.lineno > line else "")
            reason = reason if text[error.pos :].strip() else "the file ends inside its array or object"
            raise ValueError(f"line {line}: this row is not valid JSON ({reason})") from None
        except (ValueError, RecursionError):
            raise ValueError(f"line {line}: this row is too large or too deeply nested") from None
        yield from _rows_in(value, f"line {line}")


def _yaml_rows(text: str) -> Rows:
    try:
        for number, value in enumerate(yaml.load_all(text, YamlLoader), 1):
            if isinstance(value, str):  # YAML joins bare lines into one text
                raise ValueError("expected a YAML list, with `- ` before each prompt")
            yield from _rows_in(value, f"document {number}") if value is not None else ()
    except (yaml.YAMLError, RecursionError) as error:  # its text would quote the line
        line = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else 1
        raise ValueError(f"line {line}: this is not valid YAML; put the text in quotes") from None


def _rows_in(value: Any, place: str) -> Rows:
    """A value is one row, a list of rows, or such a list in an object that has no prompt, as in `{"data": [...]}`."""
    if isinstance(value, dict):
        fields = {key_of(name): field for name, field in value.items() if field}
        key = next((key for key in WRAPPERS if isinstance(fields.get(key), list)), None)
        if key and not (fields.keys() - {key}).intersection(COLUMNS):
            shared = {name: fields[name] for name in (*SYSTEMS, "tools") if name in fields}
            value = [shared | (row if isinstance(row, dict) else {"prompt": row}) for row in fields[key]]
    match value:
        case [{"role": _} | {"from": _}, *_]:  # the messages of one conversation
            yield place, value
        case list():
            yield from ((f"row {number}", row) for number, row in enumerate(value, 1))
        case _:
            yield place, value


READERS = {
    **dict.fromkeys(("json", "jsonl", "ndjson"), json_rows),
    **dict.fromkeys(("csv", "tsv"), _csv_rows),
    **dict.fromkeys(("yaml", "yml"), _yaml_rows),
}
