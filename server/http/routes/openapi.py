"""The OpenAPI document, made from the handlers and their bodies, and a page that shows it without a CDN."""

import re
from html import escape

import msgspec
from litestar import Litestar, get
from litestar.routes import HTTPRoute

from draftwood import __version__
from draftwood.server.http.routes.reading import HttpRequest
from draftwood.server.protocol.base import Json
from draftwood.server.protocol.dialects import dialect_at

REFERENCE = "#/components/schemas/{name}"
KEYS = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
BOUNDS = {
    "minimum": "≥ {}",
    "exclusiveMinimum": "> {}",
    "maximum": "≤ {}",
    "maxLength": "≤ {} characters",
    "maxItems": "≤ {} items",
}
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>draftwood API</title><link rel="icon" href="data:,"><style>:root{color-scheme:light dark}
body{font:15px/1.5 system-ui;max-width:60rem;margin:2rem auto;padding:0 1rem;overflow-wrap:anywhere}
h2{font:600 1.05rem ui-monospace,monospace;margin:2rem 0 0}table{width:100%;border-collapse:collapse;table-layout:fixed}
td,th{text-align:left;vertical-align:top;padding:.2rem .6rem .2rem 0;border-bottom:1px solid #8884}
th:last-child{width:22%}</style>"""
OPENING = """<nav><a href="{root}dashboard">Dashboard</a></nav><article><h1>draftwood API</h1>
<p>The same as an <a id="openapi" href="{root}openapi.json">OpenAPI document</a>. A null means unset.</p>"""


@get("/openapi.json", summary="This API as an OpenAPI document")
async def document(request: HttpRequest) -> Json:
    return describe(request.app)


@get("/docs", summary="This API as a page", media_type="text/html")
async def page(request: HttpRequest) -> str:
    root = "../" if request.scope["raw_path"].endswith(b"/") else ""  # relative links also work under a proxy's prefix
    api, parts = describe(request.app), [HEAD, OPENING.format(root=root)]
    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            parts.append(f"<h2>{method.upper()} {escape(path)}</h2><p>{escape(operation['summary'])}</p>")
            if body := operation.get("requestBody"):
                name = summarize(body["content"]["application/json"]["schema"])
                parts.append(f'<p>Body: <a href="#{name}">{name}</a></p>')
    for name, schema in api["components"]["schemas"].items():
        parts.append(f'<h2 id="{name}">{name}</h2><table><tr><th>Field<th>Type<th>Default')
        for field, kind in schema["properties"].items():
            default = "required" if field in schema["required"] else msgspec.json.encode(kind.get("default")).decode()
            parts.append(f"<tr><td><code>{field}</code><td>{escape(summarize(kind))}<td>{escape(default)}")
        parts.append("</table>")
    return "\n".join([*parts, "</article>"])


def describe(app: Litestar) -> Json:
    paths: Json = {}
    bodies: list[tuple[type, Json]] = []  # each with the place for its schema
    for route in app.routes:
        for method, (handler, _) in route.route_handler_map.items() if isinstance(route, HTTPRoute) else ():
            if method not in ("GET", "POST", "DELETE"):
                continue
            operation: Json = {"summary": handler.summary or "", "responses": responses(route.path_format)}
            if names := re.findall(r"\{(\w+)\}", route.path_format):
                parameter = {"in": "path", "required": True, "schema": {"type": "string"}}
                operation["parameters"] = [{"name": name, **parameter} for name in names]
            if body := handler.opt.get("body"):
                content: Json = {}
                bodies.append((body, content))
                operation["requestBody"] = {"required": True, "content": {"application/json": content}}
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    # All at once, so that two dialects' classes of one name are kept apart.
    references, schemas = msgspec.json.schema_components([body for body, _ in bodies], ref_template=REFERENCE)
    for (_, content), reference in zip(bodies, references, strict=True):
        content["schema"] = reference
    for schema in schemas.values():
        if "model" in schema["properties"]:
            schema["properties"]["model"] = {"enum": app.state.service.config.model_names}
    return {
        "openapi": "3.1.0",
        "info": {"title": "draftwood", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": KEYS},
        "security": [{}, *({name: []} for name in KEYS)],
    }


def responses(path: str) -> Json:
    error = {"application/json": {"schema": dialect_at(path).error_schema}}
    return {"200": {"description": "Success"}, "default": {"description": "An error", "content": error}}


def summarize(schema: Json) -> str:
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if "anyOf" in schema:
        return " or ".join(summarize(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "enum" in schema:
        return " or ".join(f'"{value}"' for value in schema["enum"])
    kind = f"[{summarize(schema['items'])}]" if schema.get("items") else schema.get("type", "anything")
    return " ".join([kind, *(text.format(schema[bound]) for bound, text in BOUNDS.items() if bound in schema)])


HANDLERS = [document, page]
