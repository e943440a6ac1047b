"""What wraps every request, routed or not: its id, the API key, and its line in the log."""

import hmac
import logging
from typing import Any

from litestar import Litestar
from litestar.types import ASGIApp, Receive, Scope, Send

from draftwood.server.http.context import RequestContext
from draftwood.server.http.responses import send_error
from draftwood.server.protocol.dialects import dialect_at
from draftwood.server.protocol.errors import ApiError
from draftwood.server.service import Service
from draftwood.server.telemetry.dashboard.routes import locked_page

log = logging.getLogger(__name__)

OPEN_PATHS = frozenset({"/health", "/health/ready", "/health/live", "/metrics"})
POLLED_PATHS = OPEN_PATHS | {"/dashboard/curves"}  # these would drown the log
PAGES = frozenset({"", "/dashboard", "/docs"})


class Middleware:
    def __init__(self, app: Litestar, service: Service) -> None:
        self._app, self._metrics, self._bodies = app, service.metrics, service.bodies
        key = service.config.api_key
        self._key = None if key is None else key.strip().encode()

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        headers, path = dict(scope["headers"]), scope["path"].removesuffix("/")
        context = RequestContext.begin(
            scope["method"], scope["path"], headers.get(b"x-request-id", b"").decode("latin-1")
        )
        scope["state"]["context"] = context
        id_headers = {"x-request-id", dialect_at(path).request_id_header}

        async def send_with_id(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message["headers"],
                    *((name.encode(), context.id.encode()) for name in id_headers),
                ]
                context.status = message["status"]
                if context.status == 401:  # or a page could not tell a wrong key from a server that is down
                    message["headers"] += self._cors_headers(headers.get(b"origin", b""))
            await send(message)

        try:
            with scope["state"]["connection"].serving(context):
                await self._app_for(scope["method"], path, headers)(scope, receive, send_with_id)
        finally:
            self._bodies.release(context)
            if path not in POLLED_PATHS:
                self._metrics.responses[context.status] += 1
                log.info("%s", context)

    def _cors_headers(self, origin: bytes) -> list[tuple[bytes, bytes]]:
        cors = self._app.cors_config
        allowed = origin and cors and cors.is_origin_allowed(origin.decode("latin-1"))
        return [(b"access-control-allow-origin", origin), (b"vary", b"origin")] if allowed else []

    def _app_for(self, method: str, path: str, headers: dict[bytes, bytes]) -> ASGIApp:
        if self._key is None or path in OPEN_PATHS:
            return self._app
        if self._app.cors_config and method == "OPTIONS" and b"origin" in headers:
            return self._app  # a browser's preflight carries no key, and Litestar answers it before any route
        if any(hmac.compare_digest(key.strip(), self._key) for key in offered_keys(headers)):
            return self._app
        # A browser cannot send a key when it opens a page, so it gets one that asks for it.
        return locked_page if path in PAGES and b"text/html" in headers.get(b"accept", b"") else refuse


def offered_keys(headers: dict[bytes, bytes]) -> list[bytes]:
    """OpenAI's clients send a bearer token, and Anthropic's an `x-api-key`."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]


async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
    await send_error(scope, send, ApiError(401, "Incorrect API key provided.", code="invalid_api_key"))
