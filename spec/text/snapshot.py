"""A tokenizer as its files were at one moment. Opening a large one takes a second, which a start need not wait for."""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.spec.utils.cache import DiskCache
from draftwood.spec.utils.gguf_file import read_gguf
from draftwood.spec.utils.hub import find
from draftwood.spec.utils.sources import tokenizer_of

SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".spm", ".codes")  # of what transformers may read
LARGEST_BYTES = 128 << 20  # a larger file is a data set that shares the folder


class TokenizerSnapshot(NamedTuple):
    eos_token: int | None
    digest: bytes  # the same for tokenizers that encode alike
    pickled: bytes

    @classmethod
    def of(
        cls, model: str | Path, *options: Any, run: Callable[[Callable[[], bytes]], bytes] = lambda job: job()
    ) -> "TokenizerSnapshot":
        """Takes the arguments of `Tokenizer.load`. What the cache lacks, `run` makes, perhaps in another process."""
        sources = partial(files_behind, find(tokenizer_of(str(model)), weights=False), options or (None, False, None))
        saved = DiskCache().get("tokenizer", sources, partial(run, partial(save, model, *options)))
        return cls(*pickle.loads(saved))

    def open(self) -> Tokenizer:
        return pickle.loads(self.pickled)


def save(model: str | Path, *options: Any) -> bytes:
    hf = (tokenizer := Tokenizer.load(model, *options)).hf
    digest = hashlib.sha256(hf.backend_tokenizer.to_str().encode()).digest()
    return pickle.dumps((hf.eos_token_id, digest, pickle.dumps(tokenizer)))


def files_behind(place: Path, options: tuple[Any, ...]) -> Iterator[bytes]:
    """All that decides a tokenizer: the code, the options, a template's file, and the folder or a GGUF header."""
    yield from (code_digest(), ascii(options).encode())
    paths = [*place.glob("*"), *place.glob("additional_chat_templates/*")]
    paths = sorted(path for path in paths if path.suffix in SUFFIXES)
    if place.is_file():
        yield pickle.dumps(read_gguf(place).keys)
    for path in paths:
        with suppress(OSError):  # loading reports it, if it needs the file
            if path.is_file() and path.stat().st_size <= LARGEST_BYTES:
                yield from (os.fsencode(path.relative_to(place)), path.read_bytes())
    if options[0] and os.path.isfile(template := os.path.expanduser(options[0])):
        with suppress(OSError):
            yield Path(template).read_bytes()


@cache
def code_digest() -> bytes:
    versions = " ".join([sys.version, version("transformers"), version("tokenizers")]).encode()
    code = map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join([versions, *code])).digest()
