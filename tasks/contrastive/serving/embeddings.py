"""`POST /v1/embeddings`, as OpenAI's clients call it, with images as well as texts."""

import asyncio
import base64
import binascii
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from samestep.tasks.common.inference import batches
from samestep.tasks.contrastive.index.embedding import check_width
from samestep.tasks.contrastive.serving.batching import Answer, Batcher
from samestep.tasks.contrastive.serving.inputs import Decoder, checked_text
from samestep.utils.errors import BadExample, UserError

MOST_INPUTS = 2048  # as at OpenAI


class Asked(BaseModel):
    """A `model` may be named, and is ignored: there is only one."""

    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, strict=True)


def embedding_routes(name: str, batcher: Batcher, decoder: Decoder) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    async def answer(number: int, given: str | bytes) -> Answer | BadExample:
        try:
            query = given if isinstance(given, str) else await decoder.pixels(given, f"input[{number}]")
        except BadExample as bad:
            return bad
        return await batcher.ask(query)

    @routes.get("/models")
    async def models() -> Any:
        return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "samestep"}]}

    @routes.post("/embeddings")
    async def embeddings(request: Request) -> JSONResponse:
        asked = await run_in_threadpool(Asked.model_validate_json, await request.body())
        if asked.dimensions is not None:
            check_width(batcher.model, asked.dimensions, "dimensions")
        answers: list[Answer | BadExample] = []
        # A batch at a time, so that other requests take their turns in between.
        for some in batches(enumerate(await run_in_threadpool(_inputs, asked.input)), batcher.batch_size):
            answers += await asyncio.gather(*(answer(*each) for each in some))
        if all(isinstance(each, BadExample) for each in answers):
            raise UserError(str(answers[0]))
        return await run_in_threadpool(_response, name, asked, answers)

    return routes


def _inputs(given: Any) -> list[str | bytes]:
    several = given if isinstance(given, list) else [given]
    if several and all(isinstance(each, int | list) for each in several):
        raise UserError(
            "input holds token ids, which are another tokenizer's. Send texts. In LangChain, set "
            "check_embedding_ctx_length=False."
        )
    if not 0 < len(several) <= MOST_INPUTS:
        raise UserError(f"input has {len(several):,} items. Send from 1 to {MOST_INPUTS:,}.")
    return [_input(each, f"input[{number}]") for number, each in enumerate(several)]


def _input(given: Any, name: str) -> str | bytes:
    """A text, or an image's bytes. A plain string is an image only if it is an image's data URL."""
    if isinstance(given, str):
        return _image(given, name) if given.startswith("data:image/") else checked_text(given, name)
    parts = given if isinstance(given, dict) else {}
    text, image = parts.get("text"), parts.get("image", parts.get("image_url"))
    image = image.get("url") if isinstance(image, dict) else image
    if isinstance(image, str) and text is None:
        return _image(image, name)
    if isinstance(text, str) and image is None:
        return checked_text(text, name)
    raise UserError(f'{name} must be a text, or an object with either "text" or "image".')


def _image(text: str, name: str) -> bytes:
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    if "://" in encoded[:20]:
        raise UserError(f"{name} is a URL, and this server fetches none. Send the image's bytes in base64.")
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except (binascii.Error, ValueError):
        raise UserError(f"{name} is not base64. Send the image's bytes in base64, or as a data URL.") from None


def _response(name: str, asked: Asked, answers: list[Answer | BadExample]) -> JSONResponse:
    def cells(answer: Answer | BadExample) -> dict[str, Any]:
        if isinstance(answer, BadExample):
            return {"embedding": None, "error": str(answer)}
        vector = answer.vector[: asked.dimensions]
        vector = (vector / np.linalg.norm(vector)).astype("<f4")
        is_base64 = asked.encoding_format == "base64"
        return {"embedding": base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()}

    data = [{"object": "embedding", "index": number, **cells(each)} for number, each in enumerate(answers)]
    tokens = sum(each.tokens for each in answers if isinstance(each, Answer))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JSONResponse({"object": "list", "data": data, "model": name, "usage": usage})
