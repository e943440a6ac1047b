"""What wraps every request, routed or not: its id, the check of who sent it, and its line in the log."""

import logging
from functools import partial
from typing import Any

from litestar import Litestar
from litestar.types import ASGIApp, Receive, Scope, Send

from draftwood.server.http.access import Access, Headers
from draftwood.server.http.context import RequestContext
from draftwood.server.http.responses import send_error
from draftwood.server.protocol.dialects import dialect_at
from draftwood.server.protocol.errors import ApiError
from draftwood.server.service import Service
from draftwood.server.telemetry.dashboard.routes import locked_page

log = logging.getLogger(__name__)

OPEN_PATHS = frozenset({"/health", "/health/ready", "/health/live", "/metrics"})
POLLED_PATHS = OPEN_PATHS | {"/dashboard/curves"}  # these would drown the log, except at debug
PAGES = frozenset({"", "/dashboard", "/docs"})


class Middleware:
    def __init__(self, app: Litestar, service: Service, listening_on: str) -> None:
        self._app, self._metrics, self._bodies = app, service.metrics, service.bodies
        self._monitor = service.monitor
        self._access = Access(service.config, listening_on)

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
                # Without these, a page could not tell a wrong key from a server that is down.
                if context.status == 401 and self._origin_allowed(headers):
                    message["headers"] += [(b"access-control-allow-origin", headers[b"origin"]), (b"vary", b"origin")]
            await send(message)

        try:
            with scope["state"]["connection"].serving(context):
                await self._app_for(scope["method"], path, headers)(scope, receive, send_with_id)
        finally:
            self._bodies.release(context)
            if scope["method"] == "POST":  # the dashboard counts requests for work, and not pages or probes
                self._monitor.on_response(context.status)
                if context.status == 408 and (timings := context.timings):  # or latencies would omit the slowest
                    self._monitor.on_request(timings.first_token_s or timings.total_s, timings.token_s, timings.queue_s)
            if path not in POLLED_PATHS or context.status == 403:
                self._metrics.responses[context.status] += 1
                log.info("%s", context)
            else:
                log.debug("%s", context)

    def _origin_allowed(self, headers: Headers) -> bool:
        cors, origin = self._app.cors_config, headers.get(b"origin")
        return bool(origin and cors and cors.is_origin_allowed(origin.decode("latin-1")))

    def _app_for(self, method: str, path: str, headers: Headers) -> ASGIApp:
        origin_allowed = self._origin_allowed(headers)
        if error := self._access.refusal(headers, origin_allowed):
            return partial(refuse, error)
        # A browser's preflight carries no key, and Litestar answers it before any route.
        if path in OPEN_PATHS or (method == "OPTIONS" and origin_allowed) or self._access.has_key(headers):
            return self._app
        # A browser cannot send a key when it opens a page, so it gets one that asks for it.
        if path in PAGES and b"text/html" in headers.get(b"accept", b""):
            return locked_page
        return partial(refuse, ApiError(401, "Incorrect API key provided.", code="invalid_api_key"))


async def refuse(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    await send_error(scope, send, error)
