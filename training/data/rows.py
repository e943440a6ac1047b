"""Split a JSON, JSON Lines, CSV or text file into rows, each with its line number."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from draftwood.spec.errors import UserError

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt")
WRAPPERS = ("data", "rows", "prompts", "examples", "items", "records", "train", "instances")
DELIMITERS = ",;\t|"
TITLE_ROWS = 10  # how far down a header may stand
GAP = re.compile(r"(?:[\s,\ufeff\x1a]|^[ \t]*(?:#|//).*)*", re.MULTILINE)  # what may stand between two JSON rows

Rows = Iterator[tuple[int, Any]]


class RowError(ValueError):
    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def key_of(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def read_rows(path: Path, columns: Collection[str]) -> Rows:
    """Rows are strings, lists or dicts. A table's header is the first row that names one of `columns`."""
    text, suffix = _read_text(path), suffix_of(path)
    if suffix in (".csv", ".tsv"):
        return _table_rows(text, columns)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{\s*"|\[\s*[\[{"])', text):
        return _json_rows(text, unfinished_ok=path.name.startswith("traffic-"))
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = data[: error.start]
        if not before.isascii() or data.startswith(codecs.BOM_UTF8):
            raise UserError(f"{path}: {RowError(before.count(10) + 1, 'not valid UTF-8')}") from None
        text = data.decode("cp1252", errors="replace")  # what Excel and Notepad call ANSI
    if "\0" in text or data.startswith((b"PK\x03\x04", b"PAR1")):
        raise UserError(f"{path} is not a text file; save it as JSON Lines, CSV or plain text")
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")


def _json_rows(text: str, unfinished_ok: bool) -> Rows:
    if unfinished_ok:  # a server may be writing the last line, or was killed while it did
        text = text[: text.rfind("\n") + 1]
    decode, at, line, inside = json.JSONDecoder(strict=False).raw_decode, 0, 1, False
    # A file that is one array is opened, so that each element keeps its own line.
    one_array = bool(re.match(r"\s*\[", text)) and not re.match(r"\s*\[.*\][ \t]*\n\s*\[", text)
    if re.match(r'\s*\[\s*\{\s*"(role|from)"', text):
        one_array = False  # the messages of one conversation
    while True:
        gap = GAP.match(text, at)
        assert gap
        line, at = line + gap[0].count("\n"), gap.end()
        if at == len(text):
            if inside:
                raise RowError(line, "the file ends inside its array")
            return
        if one_array and text[at] == "[]"[inside]:
            at, inside = at + 1, not inside
            continue
        try:
            value, end = decode(text, at)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or too deeply nested").removesuffix(" at")
            raise RowError(line, f"this row is not valid JSON ({reason})") from None
        wrapped = (value.get(key) for key in WRAPPERS) if isinstance(value, dict) and not inside else ()
        if (rows := next((rows for rows in wrapped if isinstance(rows, list)), None)) is None:
            yield line, value
        else:
            yield from _wrapped_rows(text, at, line, rows, value)
        line, at = line + text.count("\n", at, end), end


def _wrapped_rows(text: str, at: int, line: int, rows: list[Any], wrapper: dict[str, Any]) -> Rows:
    """The rows of `{"data": [...]}`, found again in the text for the sake of their lines."""
    key = next(key for key in WRAPPERS if wrapper.get(key) is rows)
    opening = re.compile(rf'"{key}"\s*:\s*\[').search(text, at)
    decode, start = json.JSONDecoder(strict=False).raw_decode, opening.end() if opening else None
    for row in rows:
        if start is not None and (gap := GAP.match(text, start)):
            line, at = line + text.count("\n", at, gap.end()), gap.end()
            start = decode(text, at)[1] if text[at] != "]" else None
        yield line, row


def _table_rows(text: str, columns: Collection[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for delimiter in DELIMITERS:
        rows = _cells(text, delimiter)
        try:
            headers = ([key_of(cell) for cell in cells] for _, (_, cells) in zip(range(TITLE_ROWS), rows, strict=False))
            header = next((names for names in headers if any(name in columns for name in names)), None)
        except RowError:
            continue  # quotes are in the wrong places only for the wrong delimiter
        if header is None:
            continue
        for line, cells in rows:
            if len(header) == 1:
                cells = [delimiter.join(cells)]  # one column needs no quotes, and its commas are the prompt's
            if any(cell.strip() for cell in cells[len(header) :]):
                raise RowError(line, f"{len(cells)} cells under {len(header)} headings; quote text with {delimiter!r}")
            if [key_of(cell) for cell in cells] != header:  # files joined end to end repeat it
                yield line, {name: cell for name, cell in zip(header, cells, strict=False) if cell.strip()}
        return
    if text.strip():
        raise RowError(1, f"no heading says which column holds the prompts; use one of {', '.join(columns)}")


def _cells(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise RowError(line, f"a quote is out of place ({error})") from None
