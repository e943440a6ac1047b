"""The draft, for operators. No request can name a path: what is loaded was chosen when the server started."""

from litestar import get, post

from draftwood.server.http.routes.reading import HttpRequest, read_body, service_of
from draftwood.server.protocol.base import Json
from draftwood.server.protocol.errors import ApiError
from draftwood.spec.errors import UserError


@get("/draft", summary="The draft that is serving, and what has been learned")
async def draft(request: HttpRequest) -> Json:
    return service_of(request).drafts.describe()


@post("/draft/reload", status_code=200, summary="Read the folder of --draft or --learn again, and serve its draft")
async def reload(request: HttpRequest) -> Json:
    service = service_of(request)
    if (await read_body(request)).strip() not in (b"", b"{}") or request.query_params:
        raise ApiError(400, "This route takes no fields. It reads the folder that the server was started with.")
    service.health.check()
    try:
        await service.drafts.reload()
    except UserError as error:
        raise ApiError(409, f"The draft stays as it was: {error}.", code="draft_not_replaced") from None
    return service.drafts.describe()


HANDLERS = [draft, reload]
