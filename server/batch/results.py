"""A batch's output file. Results are added as they finish, and put in the input's order once all are there."""

import fcntl
import os
import re
import shutil
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from draftwood.server.batch.identity import FORMAT_VERSION, RESULT_ID, Identity
from draftwood.server.batch.rows import Row, Rows
from draftwood.server.protocol.base import Json, encode
from draftwood.server.protocol.errors import ApiError
from draftwood.spec.errors import UserError
from draftwood.spec.utils.folders import replacing

HEAD = b'{"id":"batch_req_dw'  # of every line
ADVICE = "name another output file"


class Result(msgspec.Struct):
    id: str
    custom_id: str | None
    error: Any = None


class ResultFile:
    """It is locked while it is open. Nothing is changed in a file that holds anything but this batch's results."""

    def __init__(self, path: Path, source: BinaryIO | None) -> None:
        self.name, self._path = path, path.resolve()
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file, which a batch needs in order to carry on; {ADVICE}")
        taken = {1: "standard output", 2: "the log"} | ({source.fileno(): "the input file"} if source else {})
        for descriptor, use in taken.items():
            if path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                raise UserError(f"{path} is {use}; {ADVICE}")
        self._created = not path.exists()
        with self._writing():
            self._file = self._locked(self._path)
        if not self._in_place():  # another run has just put its results in order
            raise self._busy()

    def close(self) -> None:
        if self._created and self._in_place() and not self._path.stat().st_size:
            self._path.unlink()
        self._file.close()

    def match(self, rows: Rows, identity: Identity) -> Iterator[Row]:
        """Yield every row of the input, and then find which of them have answers."""
        self._rows, self._identity = rows, identity
        self._numbers: dict[str, int] = {}  # by result id
        self._repeats: dict[int, str] = {}  # for a row whose custom_id is taken, the place of the first
        places: dict[str, str] = {}
        for row in rows:
            if row.custom_id is not None and not row.error:
                if row.custom_id in places:
                    self._repeats[row.number] = places[row.custom_id]
                places.setdefault(row.custom_id, row.place)
            self._numbers[self._id_of(row)] = row.number
            yield row
        self.total = len(self._numbers)
        if not self.total:
            raise UserError(f"{rows.path} holds no requests or prompts")
        self._starts, self._tidy = self._scan(keep_errors=False)
        self.missing = self._starts.count(-1)

    def unanswered(self) -> Iterator[tuple[str, Row]]:
        """The rows to run, with their results' ids. Those that failed in an earlier run are among them."""
        if not self._tidy:
            self._rewrite(self._starts)
        return self._read_again()

    def add(self, result_id: str, row: Row, body: Json | msgspec.Raw, error: ApiError | None) -> None:
        """OpenAI gives a refusal as the response, and vLLM as `error`, so it is in both."""
        request_id, problem = f"req_{result_id.rpartition('_')[2]}", None
        response = {"status_code": error.status if error else 200, "request_id": request_id, "body": body}
        if error:
            line = int(found[1]) if (found := re.fullmatch(r"line (\d+)", row.place)) else None
            code = error.code or error.body["error"]["type"]
            problem = {"code": code, "message": error.message, "param": error.param, "line": line}
        data = encode({"id": result_id, "custom_id": row.custom_id, "response": response, "error": problem}) + b"\n"
        with self._writing():
            size = self._file.seek(0, os.SEEK_END)
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self._file.truncate(size)
                raise

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())

    def finish(self) -> None:
        starts, tidy = self._scan(keep_errors=True)
        if -1 in starts:
            raise UserError(f"{self.name} lost lines while the batch ran; repeat the command to answer them")
        if not (tidy and self._in_place()) or any(map(int.__gt__, starts, starts[1:])):
            self._rewrite(starts)
        self.sync()

    def _id_of(self, row: Row) -> str:
        if first := self._repeats.get(row.number):
            row.error = ApiError(400, f"{first} has this custom_id already", "custom_id", "duplicate_custom_id")
        return self._identity.of(row)

    def _read_again(self) -> Iterator[tuple[str, Row]]:
        rows = iter(self._rows)
        for number, start in enumerate(self._starts):
            if (row := next(rows, None)) is None or self._numbers.get(result_id := self._id_of(row)) != number:
                raise UserError(f"{self._rows.path} changed while the batch ran; repeat the command to carry on")
            if start < 0:
                yield result_id, row

    def _scan(self, keep_errors: bool) -> tuple["array[int]", bool]:
        """Where each row's line starts, or -1, and whether the file holds just those lines, whole."""
        starts, end, tidy = array("q", [-1]) * self.total, 0, True
        with self._reader() as file:
            for at, line in enumerate(file, 1):
                start, end, ended = end, end + len(line), line.endswith(b"\n")
                result, result_id = read_result(line)
                if not (result and result_id):
                    # A kill leaves part of a line, and a power cut may leave zeros.
                    head = HEAD if at == 1 else HEAD[:1]
                    torn = not ended and not result and head.startswith(line.rstrip(b"\0")[: len(head)])
                    if line.strip() and not torn:
                        raise UserError(f"line {at} of {self.name} is not a result that run-batch wrote; {ADVICE}")
                    tidy = False
                elif int(result_id["version"]) > FORMAT_VERSION:
                    raise UserError(f"{self.name} has format version {result_id['version']}: upgrade draftwood")
                elif result.error and not keep_errors:
                    tidy = False
                elif (number := self._numbers.get(result.id)) is None or starts[number] >= 0:
                    fault = self._identity.difference(result_id) if number is None else "repeats an earlier line"
                    raise UserError(f"line {at} of {self.name} {fault}; undo that, delete the line, or {ADVICE}")
                else:
                    starts[number], tidy = start, tidy and ended
        return starts, tidy

    def _rewrite(self, starts: "array[int]") -> None:
        """Keep those lines, in that order. The new file is locked before it takes the old one's place."""
        if self._path.exists() and not self._in_place():
            raise UserError(f"{self.name} was replaced while the batch ran, and is left as it is")
        with replacing(self._path) as partial, self._reader() as old, partial.open("wb") as new:
            if self._path.exists():
                shutil.copymode(self._path, partial)
            locked = self._locked(partial)
            for start in starts:
                if start >= 0:
                    old.seek(start)
                    new.write(old.readline().rstrip() + b"\n")
        self._file.close()
        self._file = locked

    @contextmanager
    def _reader(self) -> Iterator[BinaryIO]:
        self._file.seek(0)
        with open(self._file.fileno(), "rb", closefd=False) as file:
            yield file

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise self._busy() from None
        return file

    def _busy(self) -> UserError:
        return UserError(f"another run is writing {self.name}; wait for it, or {ADVICE}")

    def _in_place(self) -> bool:
        return self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot write {self.name}: {error.strerror}; mend that, and repeat the command") from None


def read_result(line: bytes) -> tuple[Result | None, re.Match[str] | None]:
    """Both are None for a line that is not whole JSON. Someone else's JSON gives a result with no id."""
    try:
        result = msgspec.json.decode(line, type=Result)
    except msgspec.ValidationError:
        return Result("", None), None
    except (ValueError, RecursionError):
        return None, None
    return result, RESULT_ID.fullmatch(result.id)
