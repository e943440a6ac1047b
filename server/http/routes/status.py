"""Models, the version, health and metrics. None of them waits for the engine."""

from litestar import HttpMethod, Response, get, route

from draftwood import __version__
from draftwood.server.http.routes.reading import HttpRequest, service_of
from draftwood.server.protocol.base import Json
from draftwood.server.service import Service

PROBE = [HttpMethod.GET, HttpMethod.HEAD]


@get("/v1/models", summary="The names served")
async def models(request: HttpRequest) -> Json:
    service = service_of(request)
    return {"object": "list", "data": [describe(service, name) for name in service.config.model_names]}


@get("/v1/models/{name:path}", summary="One of the names served")
async def model(request: HttpRequest) -> Json:
    service, name = service_of(request), request.path_params["name"].strip("/")
    # The router folds slashes, and a model that was given as a folder may have some at either end.
    name = next((served for served in service.config.model_names if served.strip("/") == name), name)
    return describe(service, service.name_for(name))


@get("/version", summary="The version of draftwood")
async def version() -> Json:
    return {"version": __version__}


@route(["/health", "/health/ready"], http_method=PROBE, summary="Readiness: 503 unless the engine is serving")
async def ready(request: HttpRequest) -> Json:
    service_of(request).health.check()
    return {"status": "ok"}


@route("/health/live", http_method=PROBE, summary="Liveness: 200 for as long as the server responds")
async def live() -> Json:
    return {"status": "ok"}


@get("/metrics", summary="Prometheus metrics", media_type="text/plain")
async def metrics(request: HttpRequest) -> Response[bytes]:
    return Response(service_of(request).metrics.render(), media_type="text/plain; version=0.0.4")


def describe(service: Service, name: str) -> Json:
    card = {"id": name, "object": "model", "created": service.started, "owned_by": "draftwood"}
    card |= {"max_model_len": service.processor.info.max_model_len}
    base = service.config.served_model_name[0]
    return card | next(
        ({"parent": own.base_model_name or base} for own in service.config.lora_modules if own.name == name), {}
    )


HANDLERS = [models, model, version, ready, live, metrics]
