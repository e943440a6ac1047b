"""The built-in page and its data."""

import asyncio
import base64
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from litestar import Response, get
from litestar.handlers import HTTPRouteHandler
from litestar.response.base import ASGIResponse
from litestar.types import Receive, Scope, Send

from draftwood.server.health import Health
from draftwood.server.telemetry.dashboard.monitor import Monitor

PAGE = Path(__file__).parent / "page"
SCRIPTS = ("dom.js", "server.js", "charts.js", "learning.js", "tree.js", "playground.js", "main.js")


def dashboard_routes(monitor: Monitor, health: Health) -> list[HTTPRouteHandler]:
    @get(["/", "/dashboard"], media_type="text/html", summary="The dashboard")
    async def page() -> Response[str]:
        html, headers = _page()
        return Response(html, headers=headers)

    @get("/dashboard/curves", summary="What the dashboard draws")
    async def curves() -> Response[dict[str, Any]]:
        data = await asyncio.to_thread(monitor.curves)
        status = {"state": health.state, "silent_s": health.silent_s}
        return Response(data | status, headers={"Cache-Control": "no-store"})

    return [page, curves]


async def locked_page(scope: Scope, receive: Receive, send: Send) -> None:
    """A browser cannot send a key when it navigates. Its 401 comes with the page, which has no data and asks."""
    html, headers = _page()
    headers = headers | {"WWW-Authenticate": "Bearer"}
    await ASGIResponse(body=html, status_code=401, media_type="text/html", headers=headers)(scope, receive, send)


@cache
def _page() -> tuple[str, dict[str, str]]:
    """One document with its style and script inside, so that it needs no further request, and may run nothing else."""
    style = (PAGE / "style.css").read_text("utf-8")
    script = "\n".join((PAGE / name).read_text("utf-8") for name in SCRIPTS)
    html = (PAGE / "index.html").read_text("utf-8").replace("/*style*/", style).replace("/*script*/", script)
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; img-src data:; "
        "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
    )
    return html, {"Content-Security-Policy": policy}


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
