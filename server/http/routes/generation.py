"""The routes of every API dialect. Those that generate are each a body and a format around the same path."""

from functools import partial

import litestar
from litestar.handlers import HTTPRouteHandler
from litestar.types import ASGIApp

from draftwood.server.http.responses import Answer, JsonAnswer
from draftwood.server.http.routes.reading import HttpRequest, prepare, read_json, service_of
from draftwood.server.protocol.api_dialect import BodyRoute, ResourceRoute
from draftwood.server.protocol.base import Format
from draftwood.server.protocol.dialects import DIALECTS
from draftwood.server.settings import ServerConfig


def handlers(config: ServerConfig) -> list[HTTPRouteHandler]:
    routes = [route for dialect in DIALECTS for route in dialect(config).routes()]
    return [body_handler(route) if isinstance(route, BodyRoute) else resource_handler(route) for route in routes]


def body_handler(route: BodyRoute) -> HTTPRouteHandler:
    @litestar.post(route.path, summary=route.summary, opt={"body": route.body})
    async def handle(request: HttpRequest) -> ASGIApp:
        service, body = service_of(request), await read_json(request, route.body, route.stored_bytes)
        if route.generates:
            service.check_room()  # before the work of tokenizing: under overload, a refusal must be cheap
        reply = await prepare(request, body, service.bind(route, body))
        return Answer(service, reply) if isinstance(reply, Format) else JsonAnswer(service, reply)

    return handle


def resource_handler(route: ResourceRoute) -> HTTPRouteHandler:
    path = route.path.replace("}", ":str}")

    @litestar.route(path, http_method=route.method, status_code=200, summary=route.summary)
    async def handle(request: HttpRequest) -> ASGIApp:
        service = service_of(request)
        return JsonAnswer(service, await service.off_loop(partial(route.handler, **request.path_params)))

    return handle
