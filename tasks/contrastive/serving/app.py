"""The routes of the page and of search, and the application that has them all."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import ValidationError
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from samestep.tasks.contrastive.index.searching import Nearest
from samestep.tasks.contrastive.serving.batching import Batcher
from samestep.tasks.contrastive.serving.catalogue import Catalogue
from samestep.tasks.contrastive.serving.embeddings import embedding_routes
from samestep.tasks.contrastive.serving.guards import Guard, Hosts, refusal
from samestep.tasks.contrastive.serving.inputs import Decoder, checked_text
from samestep.utils.errors import UserError

MOST_RESULTS = 1000
Top = Annotated[int, Query(ge=1, le=MOST_RESULTS)]
# By name and type: nothing else in that folder can be asked for, and Windows may call a script text/plain.
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}


def make_app(
    names: dict[str, str], catalogue: Catalogue, batcher: Batcher, decoder: Decoder, hosts: Hosts, most_bytes: int
) -> FastAPI:
    """`names` are those of the `model` and the `data`, for the page."""
    app = FastAPI(openapi_url=None)  # and so without the documentation pages, which load scripts from elsewhere
    app.add_middleware(Guard, hosts=hosts, most_bytes=most_bytes)
    for kind in (UserError, HTTPException, RequestValidationError, ValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _explain)
    for route, (file, media_type) in _PAGE.items():
        app.add_route(route, partial(_send, (Path(__file__).parent / "page" / file).read_bytes(), media_type))
    about: dict[str, Any] = names | {
        "items": len(catalogue.index),
        "rows": catalogue.index.rows.num_rows or len(catalogue.index),
    }
    about |= {"text_column": catalogue.text_column, "image_column": catalogue.images.column}
    about |= {"has_images": catalogue.images.are_named, "most_bytes": most_bytes}
    about["examples"] = catalogue.examples(batcher.model.tokenizer)

    @app.get("/about")
    async def describe() -> Any:
        return about

    app.include_router(_search_routes(catalogue, batcher, decoder))
    app.include_router(embedding_routes(names["model"], batcher, decoder))
    return app


async def _send(content: bytes, media_type: str, request: Request) -> Response:
    return Response(content, media_type=media_type, headers={"Cache-Control": "no-cache"})


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    if isinstance(error, RequestValidationError | ValidationError):
        first = error.errors()[0]
        return refusal(400, f"{first['loc'][-1] if first['loc'] else 'The request'}: {first['msg']}.")
    return refusal(400, str(error))


def _search_routes(catalogue: Catalogue, batcher: Batcher, decoder: Decoder) -> APIRouter:
    routes, count = APIRouter(), len(catalogue.index)

    def check_item(item: int) -> None:
        if not 0 <= item < count:
            raise HTTPException(404, f"There is no item {item}. They are numbered from 0 to {count - 1}.")

    def listed(query: Any, nearest: Nearest) -> JSONResponse:
        ranked = enumerate(nearest, 1)
        results = [{"rank": rank, "score": round(x, 6), **catalogue.describe(item)} for rank, (x, item) in ranked]
        return JSONResponse({"query": query, "results": results})

    @routes.get("/search")
    async def search(q: str | None = None, like: int | None = None, top: Top = 10) -> JSONResponse:
        if (q is None) == (like is None):
            raise UserError("Ask with /search?q=TEXT, or with /search?like=ID for the items like a result.")
        if like is None:
            return listed(q, (await batcher.ask(checked_text(q or "", "q"), top)).nearest)
        check_item(like)
        nearest = (await batcher.ask(like, top + 1)).nearest
        return listed(catalogue.describe(like), [each for each in nearest if each[1] != like][:top])

    @routes.post("/search")
    async def search_by_image(request: Request, top: Top = 10) -> JSONResponse:
        pixels = await decoder.pixels(await _upload(request), "The upload")
        return listed(None, (await batcher.ask(pixels, top)).nearest)

    @routes.get("/items")
    async def some_items(top: Top = 10) -> JSONResponse:
        return JSONResponse({"results": list(map(catalogue.describe, catalogue.spread(top)))})

    @routes.get("/image/{item}")
    async def image(item: int, size: Annotated[int, Query(ge=16, le=2048)] = 512, v: str = "") -> Response:
        check_item(item)
        if (encoded := await decoder.thumbnail(partial(catalogue.image_of, item), size)) is None:
            raise HTTPException(404, f"The image of item {item} is missing or cannot be read.")
        keeping = "private, max-age=86400" if v == catalogue.version else "no-store"
        return Response(encoded, media_type="image/jpeg", headers={"Cache-Control": keeping})

    return routes


async def _upload(request: Request) -> bytes:
    """The body itself, or a form's one file."""
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        return await request.body()
    async with request.form(max_files=1) as form:
        for part in form.values():
            if isinstance(part, UploadFile):
                return await part.read()
    raise UserError("The form has no file. Send one image.")
