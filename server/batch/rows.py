"""A batch's input: requests in OpenAI's or Anthropic's batch format, or prompts in any file that the reader takes."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from draftwood.server.protocol.base import Json
from draftwood.server.protocol.bodies import ChatBody
from draftwood.server.protocol.errors import ApiError
from draftwood.spec.datasets.formats import json_rows, read_rows
from draftwood.spec.datasets.layouts import COLUMNS, conversation_of
from draftwood.spec.datasets.table import key_of
from draftwood.spec.errors import UserError, first_line

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
OBJECT_LINE = re.compile(r'\{\s*".*\}[\s,]*')
NO_ROW = re.compile(r"\s*(#|//|```|~~~|$)")
CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*"([\w .:/-]+)"')
SAMPLE_LINES = 20
# The prompt reader takes the first group. The second cannot change an answer, and tables use those names for data.
NOT_OPTIONS = {
    *("messages", "tools", "functions", "documents", "chat_template_kwargs"),
    *("prediction", "priority", "timeout", "stream", "stream_options"),
}
OPTIONS = frozenset(ChatBody.__struct_fields__) - NOT_OPTIONS
TEXT_OPTIONS = ("model", "stop", "cache_salt", "guided_regex", "guided_whitespace_pattern")


@dataclass
class Row:
    number: int  # from 0
    place: str  # such as "line 3"
    custom_id: str | None = None
    url: str = ""
    body: Json = field(default_factory=dict)
    error: ApiError | None = None
    plain: bool = False


class PromptOptions(NamedTuple):
    """How a plain prompt becomes a request."""

    fields: Json
    system: str | None = None
    raw: bool = False


class BrokenLine(NamedTuple):
    text: str
    reason: str


class Rows:
    """It can be iterated again. JSON Lines are read a line at a time, and a broken line is a row with an error."""

    def __init__(self, file: BinaryIO, path: Path, options: PromptOptions, encoding: str | None = None) -> None:
        """`file` can seek. `path` is for its suffix, and for messages."""
        self.path, self._options = path, options
        zipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        data: Any = gzip.GzipFile(fileobj=file) if zipped else file
        self._text = io.TextIOWrapper(data, "utf-8-sig", "surrogateescape")
        self._whole = None
        if encoding or not self._is_json_lines():
            file.seek(0)
            rows = read_rows(path, encoding, file.read())
            self._whole = [(place.removeprefix(f"{path}: "), value) for place, value in rows]

    def __iter__(self) -> Iterator[Row]:
        for number, (place, value) in enumerate(self._values() if self._whole is None else self._whole):
            row = Row(number, place)
            try:
                self._fill(row, value)
            except ApiError as error:
                row.error = error
            except (ValueError, RecursionError) as error:
                row.error = ApiError(400, str(error), code="invalid_prompt")
            yield row

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            self._text.seek(0)
            yield from enumerate(iter(self._text.readline, ""), 1)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"cannot read {self.path}: {first_line(error)}") from None

    def _is_json_lines(self) -> bool:
        """Whether the first line is a whole object, or else most are and the first opens nothing around them."""
        lines = list(islice((line for _, line in self._lines() if not NO_ROW.match(line)), SAMPLE_LINES))
        whole = [bool(OBJECT_LINE.fullmatch(line)) for line in lines]
        return any(whole) and (whole[0] or (2 * sum(whole) >= len(whole) and not re.match(r"\s*\[|.*[\[{]$", lines[0])))

    def _values(self) -> Iterator[tuple[str, Any]]:
        for number, line in self._lines():
            try:
                line.encode()
                yield from () if NO_ROW.match(line) else json_rows(line.rstrip(), number)
            except UnicodeError:
                yield f"line {number}", BrokenLine(line, "this row is not UTF-8; name the file's with --encoding")
            except ValueError as error:
                yield f"line {number}", BrokenLine(line, str(error).partition(": ")[2].replace("the file", "the line"))

    def _fill(self, row: Row, value: Any) -> None:
        if isinstance(value, BrokenLine):
            row.custom_id = found[1] if (found := CUSTOM_ID.search(value.text)) else None
            raise ApiError(400, value.reason, code="invalid_json_line")
        columns = {key_of(name): cell for name, cell in value.items()} if isinstance(value, dict) else {}
        row.plain, given = not is_request(columns), columns.get("custom_id")
        if row.plain:
            given = next(each for each in (given, columns.get("id"), f"row-{row.number + 1}") if each not in (None, ""))
        if isinstance(given, bool) or not isinstance(given, str | int | float) or given == "":
            raise ApiError(400, "each row needs a custom_id, as text", "custom_id", "invalid_custom_id")
        row.custom_id = str(given).encode(errors="replace").decode()
        row.url, row.body = self._prompt(value, columns) if row.plain else request_in(columns)

    def _prompt(self, value: Any, columns: Json) -> tuple[str, Json]:
        """A column that is named as a request's field sets it, and wins over the flags."""
        chat, (fields, system, raw) = conversation_of(value, ""), self._options
        if chat.prompt_tokens:
            raise ValueError("captured traffic cannot be run; give the ids as the prompt of a request")
        if inner := next((name for name in ("body", "params", "request") if isinstance(columns.get(name), dict)), None):
            raise ValueError(f"{inner} is read only in a row of OpenAI's or Anthropic's batch format")
        own = {name: option(name, cell) for name, cell in columns.items() if name in OPTIONS and cell not in (None, "")}
        if raw:
            if len(chat.messages) > 1 or chat.tools:
                raise ValueError("--raw continues one text, and this row is a chat")
            return COMPLETIONS, {"prompt": chat.messages[0]["content"], **fields, **own}
        adds_system = system is not None and chat.messages[0]["role"] != "system"
        body: Json = {"messages": [{"role": "system", "content": system}] * adds_system + chat.messages}
        kwargs = dict(chat.chat_template_kwargs)
        if "reasoning_effort" in own:  # the reader has spelled it out for a template
            kwargs.pop("enable_thinking", None)
            kwargs.pop("reasoning_effort", None)
        extras = {"tools": chat.tools, "documents": kwargs.pop("documents", None), "chat_template_kwargs": kwargs}
        return CHAT, body | {name: extra for name, extra in extras.items() if extra} | fields | own


def is_request(columns: Json) -> bool:
    """Beside a prompt, `url` and `body` may be a table's own columns."""
    if columns.keys().isdisjoint(COLUMNS):
        return not columns.keys().isdisjoint(("body", "params", "url", "method"))
    return "url" in columns and isinstance(columns.get("body"), dict)


def request_in(columns: Json) -> tuple[str, Json]:
    key = "params" if "params" in columns and "body" not in columns else "body"
    url, body = columns.get("url", MESSAGES if key == "params" else None), columns.get(key)
    if str(columns.get("method") or "POST").upper() != "POST":
        raise ApiError(400, "method must be POST", "method", "invalid_method")
    if not isinstance(url, str):
        raise ApiError(400, f"each row needs a url, such as {CHAT}", "url", "invalid_url")
    if not isinstance(body, dict):
        raise ApiError(400, f"{key} must be a JSON object", key, "invalid_body")
    return url, body


def option(name: str, cell: Any) -> Any:
    """A table holds numbers, lists and objects as text. pandas writes 12 as 12.0 in a column that has gaps."""
    with suppress(ValueError, RecursionError):
        if isinstance(cell, str) and (name not in TEXT_OPTIONS or (name == "stop" and cell.startswith('["'))):
            return json.loads(cell.lower() if cell.lower() in ("true", "false") else cell.removesuffix(".0"))
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
