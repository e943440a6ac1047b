"""Reading the text files that users give us. Importing this does not import torch."""

import gzip
import logging
import re
import zlib
from pathlib import Path

import yaml

from draftwood.spec.errors import UserError

# With other Latin code pages among these, short Windows-1252 files are often taken for them.
CODE_PAGES = ("cp1252", "cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp932", "euc-jp", "cp949", "gb18030", "big5")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", *CODE_PAGES)

log = logging.getLogger("draftwood")


def detect_encoding(data: bytes) -> str | None:
    import chardet  # the trainer reads its presets without it

    return chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)["encoding"]


def read_text(path: Path, encoding: str | None = None, data: bytes | None = None) -> str:
    """The text of a file that may be gzipped, with `\\n` for line ends. chardet names the encoding unless given."""
    try:
        data = path.expanduser().read_bytes() if data is None else data
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        codec = encoding or detect_encoding(data)
        text = data.decode(codec or "utf-8")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except LookupError:
        raise UserError(f"{codec} is not the name of a text encoding; try utf-8 or cp1252") from None
    except UnicodeError as error:
        at = getattr(error, "start", 0)
        raise UserError(f"{path} is not valid {codec or 'text'}, at byte {at}; save it as text in UTF-8") from None
    if "\0" in text:
        raise UserError(f"{path} is not a text file; save it as text in UTF-8")
    if not (encoding or text.isascii() or str(codec).lower().startswith("utf")):
        log.warning("%s is not UTF-8, and was read as %s; if that is wrong, save it as UTF-8", path, codec)
    return re.sub(r"\r{1,2}\n|\r", "\n", text.removeprefix("\ufeff")).rstrip("\x1a")


class SpelledFloat(float):
    """A number that prints as it was written, since 1.10 or 1e3 may be meant as text."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


class YamlLoader(yaml.SafeLoader):
    """Gives only JSON's types, and loses no spelling. YAML would read 0123 as 83, and 12:30 as 750."""

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        if re.fullmatch(r"0|-?[1-9]\d*", node.value):
            return int(node.value)
        return SpelledFloat(node.value) if re.fullmatch(r"-?\d*\.\d+([eE][-+]\d+)?", node.value) else node.value


for tag in ("int", "float", "timestamp"):
    YamlLoader.add_constructor(f"tag:yaml.org,2002:{tag}", YamlLoader.construct_number)
