"""Read a trace of arrival times and token counts from CSV, as services publish it and spreadsheets save it."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from draftwood.spec.errors import UserError

# Azure's names, BurstGPT's, and other common ones, without case, spaces or underscores.
COLUMNS = (
    ("timestamp", "time", "arrival", "arrivaltime", "arrivedat", "timestampms"),
    ("contexttokens", "requesttokens", "prompttokens", "inputtokens", "inputlength"),
    ("generatedtokens", "responsetokens", "completiontokens", "outputtokens", "outputlength"),
)
MAX_TITLE_LINES = 20
MAX_TOKENS = 10**7
COUNT = re.compile(r"(\d+|\d{1,3}(?:[,'\s]\d{3})+)(?:[.,]00?)?")
EXPONENT = re.compile(r"\d(\.\d*)?[eE]\+?\d+")


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int


def read_trace(path: Path) -> list[Arrival]:
    """In order of arrival, with the first at zero."""
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        arrivals = sorted(parse(data.decode(encoding, "replace")), key=lambda arrival: arrival.at_s)
    except (ValueError, csv.Error) as error:
        raise UserError(f"{path}: {error}") from None
    if not arrivals:
        raise UserError(f"{path} holds no requests")
    return [arrival._replace(at_s=arrival.at_s - arrivals[0].at_s) for arrival in arrivals]


def parse(text: str) -> Iterator[Arrival]:
    lines = io.StringIO(text, newline=None).readlines()
    title_lines, delimiter, names, places = find_header(lines)
    unit_s = 1e-3 if names[places[0]] == "timestampms" else 1.0
    rows = csv.reader(lines[title_lines + 1 :], delimiter=delimiter, skipinitialspace=True)
    for row in rows:
        if not any(cell.strip() for cell in row) or row[0].startswith("# ") or list(map(key, row)) == names:
            continue
        try:
            if len(row) <= max(places) or any(cell.strip() for cell in row[len(names) :]):
                raise ValueError(f"it has {len(row)} cells, and the header has {len(names)}")
            time, prompt, output = (row[place].strip() for place in places)
            yield Arrival(seconds(time, unit_s, delimiter), tokens(prompt), tokens(output))
        except ValueError as error:
            raise ValueError(f"line {title_lines + 1 + rows.line_num}: {error}") from None


def key(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def find_header(lines: list[str]) -> tuple[int, str, list[str], list[int]]:
    for number, line in enumerate(lines[:MAX_TITLE_LINES]):
        for delimiter in ",;\t|":
            names = [key(name) for name in next(csv.reader([line], delimiter=delimiter), [])]
            places = [next((names.index(name) for name in known if name in names), -1) for known in COLUMNS]
            if min(places) >= 0:
                return number, delimiter, names, places
    raise ValueError("found no CSV header with the columns timestamp, prompt_tokens and output_tokens")


def seconds(cell: str, unit_s: float, delimiter: str) -> float:
    try:
        if math.isfinite(number := float(cell if delimiter == "," else cell.replace(",", "."))):
            return number * unit_s
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(cell.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        raise ValueError(f"{cell[:40]!r} is not a time; write seconds, or a date as 2026-01-31 14:05:09.250") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def tokens(cell: str) -> int:
    if match := COUNT.fullmatch(cell):
        count = float(re.sub(r"\D", "", match[1]))
    else:
        count = float(cell) if EXPONENT.fullmatch(cell) else math.inf
    if count > MAX_TOKENS:
        raise ValueError(f"{cell[:40]!r} is not a count of tokens from 0 to {MAX_TOKENS}")
    return round(count)
