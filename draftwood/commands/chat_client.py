"""`draftwood chat`'s side of a server's /generate, the one route that says who proposed each token."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from draftwood.server.settings import KEY_VARIABLE
from draftwood.spec.errors import UserError
from draftwood.spec.outputs import TARGET

CHECK_S = 10


def check_server(url: str, key: str | None) -> str:
    """The server's root, once it has taken the key. OpenAI's base URL, which ends in /v1, will do."""
    root = url.rstrip("/").removesuffix("/v1")
    if not root.startswith(("http://", "https://")):
        raise UserError(f"a server's URL starts with http:// or https://, and {url} does not")
    with call(f"{root}/v1/models", key, timeout_s=CHECK_S):
        return root


def stream_tokens(
    root: str, key: str | None, messages: list[dict[str, str]], **options: Any
) -> Generator[tuple[str, str], None, None]:
    with call(f"{root}/generate", key, {"messages": messages, "stream": True, **options}) as response:
        for line in map(json.loads, response):
            if "error" in line:
                raise UserError(line["error"]["message"])
            yield line.get("text", ""), line.get("source", TARGET)
            if line.get("finish_reason"):
                return
    raise UserError("the server closed the stream before the reply was complete")


@contextmanager
def call(url: str, key: str | None, body: object = None, timeout_s: float | None = None) -> Iterator[HTTPResponse]:
    try:
        request = Request(url, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"})
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key.strip()}".encode().decode("latin-1"))
        with urlopen(request, timeout=timeout_s) as response:
            yield response
    except HTTPError as error:
        raise UserError(explain(error)) from None
    except UserError:
        raise
    except (OSError, HTTPException, ValueError) as error:  # a ValueError's own text may quote the key
        raise UserError(f"cannot talk to {url}: {getattr(error, 'reason', type(error).__name__)}") from None


def explain(error: HTTPError) -> str:
    if error.code == 401:
        return f"the server wants another API key; set {KEY_VARIABLE}"
    if error.code == 404:
        return f"there is no {error.url}; chat needs a draftwood server"
    with suppress(ValueError, LookupError, TypeError):
        return str(json.load(error)["error"]["message"])
    return f"{error.url} responded with HTTP {error.code}"
