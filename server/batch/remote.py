"""A batch's files by URL, as vLLM takes them. A signed URL's query is a secret, so no message shows it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from draftwood.spec.errors import UserError

SILENCE_S = 300


def is_url(name: str) -> bool:
    return "://" in name


def public_part(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.netloc.rpartition('@')[2]}{parts.path}"


def check_url(url: str) -> None:
    if urlsplit(url).scheme not in ("http", "https"):
        raise UserError(f"{public_part(url)}: a URL must be http or https; sign one, or copy the file")


def download(url: str) -> bytes:
    check_url(url)
    with explained(f"cannot fetch {public_part(url)}"), urlopen(url, timeout=SILENCE_S) as reply:
        return reply.read()


def staging_name(url: str) -> str:
    """The same for every signature of one URL, so that a later run finds it."""
    check_url(url)
    return f"draftwood-batch-{hashlib.sha256(public_part(url).encode()).hexdigest()[:16]}.jsonl"


def upload(path: Path, url: str) -> None:
    headers = {"Content-Length": str(path.stat().st_size), "Content-Type": "application/octet-stream"}
    with path.open("rb") as file, explained(f"the results stay in {path}, since {public_part(url)} did not take them"):
        urlopen(Request(url, file, headers, method="PUT"), timeout=SILENCE_S).close()


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException, ValueError) as error:
        cause = f"status {error.code}" if isinstance(error, HTTPError) else getattr(error, "reason", None)
        raise UserError(f"{what}: {cause or type(error).__name__}") from None
