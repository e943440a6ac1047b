"""Turn a trace's column of times into seconds. Units and the order of day and month hold for the whole column."""

import math
import re
import warnings
from collections.abc import Mapping
from datetime import UTC, datetime

from dateutil import parser

UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400.0}
UNIX_TIME_S = (9e8, 5e9)  # from 1998 to 2128; no trace lasts as long as the first
SERIAL_DAYS = (36526, 73050)  # from 2000 to 2099, as spreadsheets count
NUMERIC_DATE = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b")
YEAR = re.compile(r"\b\d{4}\b|\d-[A-Za-z]{3}-\d\d\b")
CLOCK = re.compile(r"\d:\d\d")
ROUNDED = re.compile(r"\d[.,]\d{1,5}E\+(09|[1-9]\d)")  # how a spreadsheet saves a long number, without its last digits

Column = Mapping[int, str]  # cells by line


def to_seconds(column: Column, unit: str | None, decimal_comma: bool) -> list[float]:
    """Raises `ValueError`, with a line, where a cell is not a time or could mean two."""
    numbers = {line: _number(cell.replace(",", ".") if decimal_comma else cell) for line, cell in column.items()}
    if next(iter(numbers.values())) is None:
        return _dates(column)
    for line, cell in column.items():
        if numbers[line] is None:
            raise ValueError(f"line {line}: {cell[:40]!r} is not a number, as the first time is")
        if ROUNDED.fullmatch(cell):
            raise ValueError(f"line {line}: {cell!r} was rounded by a spreadsheet; save the column with all its digits")
    values = [number for number in numbers.values() if number is not None]
    unit_s = UNITS_S[unit or _unit_of(sorted(values), min(column))]
    return [(value - values[0]) * unit_s for value in values]


def _number(cell: str) -> float | None:
    try:
        return number if math.isfinite(number := float(cell)) else None
    except ValueError:
        return None


def _unit_of(values: list[float], line: int) -> str:
    for unit in ("ms", "us", "ns"):
        if UNIX_TIME_S[0] <= values[0] * UNITS_S[unit] <= UNIX_TIME_S[1]:
            return unit
    if SERIAL_DAYS[0] <= values[0] < values[-1] <= SERIAL_DAYS[1]:
        span, finer_than_ms = values[-1] - values[0], any(value != round(value, 3) for value in values)
        if span < 1 or (finer_than_ms and span <= 366):
            raise ValueError(
                f"line {line}: the times may be a spreadsheet's dates; add --time-unit days, or --time-unit s"
            )
    return "s"


def _dates(column: Column) -> list[float]:
    numeric = {line: match for line, cell in column.items() if (match := NUMERIC_DATE.match(cell))}
    day_first, month_first = (any(int(match[part]) > 12 for match in numeric.values()) for part in (1, 2))
    two_days = len({match[0] for match in numeric.values()}) > 1 or 0 < len(numeric) < len(column)
    if day_first == month_first and two_days:
        line = min(numeric)
        raise ValueError(f"line {line}: {numeric[line][0]!r} may have its day or its month first; write 2026-01-31")
    return [_date(cell, line, day_first and line in numeric) for line, cell in column.items()]


def _date(cell: str, line: int, day_first: bool) -> float:
    try:
        try:
            moment = datetime.fromisoformat(cell.replace("/", "-").removesuffix(" UTC"))
        except ValueError:
            if not ((YEAR.search(cell) or NUMERIC_DATE.match(cell)) and CLOCK.search(cell)):
                raise  # dateutil would fill in what is missing
            with warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
                moment = parser.parse(cell, dayfirst=day_first)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError, parser.UnknownTimezoneWarning):
        advice = "write seconds, or a date as 2026-01-31 14:05:09.250"
        raise ValueError(f"line {line}: {cell[:40]!r} is not a time; {advice}") from None
