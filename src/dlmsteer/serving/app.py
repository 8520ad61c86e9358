"""The routes. docs/serve.md is their manual."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException

from dlmsteer.errors import InputError
from dlmsteer.serving.completions import Reply, seed_of
from dlmsteer.serving.gate import Gate, error_body
from dlmsteer.serving.schemas import Chat, Completion, Rewrite
from dlmsteer.serving.service import BusyError, Service
from dlmsteer.text.words import literal

_log = logging.getLogger(__name__)


def create_app(
    service: Service, *, api_key: str | None = None, local_only: bool = True, playground: bool = True
) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    def refuse(_request: Request, error: Exception) -> Response:
        status, body = _explain(error, service)
        return JSONResponse(body, status, {"Retry-After": "1"} if status == 429 else None)

    app = FastAPI(title="dlmsteer", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.add_middleware(Gate, api_key=api_key, local_only=local_only and not api_key)
    for kind in (InputError, BusyError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "waiting": service.load}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": [{"id": service.name, "object": "model", "created": 0, "owned_by": "dlmsteer"}],
        }

    @app.get("/v1/attributes")
    async def attributes() -> dict[str, Any]:
        catalogue = service.catalogue
        return {
            "object": "list",
            "data": [{"id": name, "classes": catalogue.classes(name)} for name in catalogue.attributes],
        }

    @app.post("/v1/completions")
    async def completions(body: Completion, request: Request) -> Response:
        return await _answer(Reply(service, body), request)

    @app.post("/v1/chat/completions")
    async def chat(body: Chat, request: Request) -> Response:
        return await _answer(Reply(service, body), request)

    @app.post("/v1/rewrite")
    async def rewrite(body: Rewrite, request: Request) -> Response:
        async def answer() -> dict[str, Any]:
            steering, keep = service.catalogue.steering(body.steer or []), [literal(body.keep)] if body.keep else []
            result = await service.rewrite(body.text, steer=steering, seed=seed_of(body), keep=keep)
            outcome = {
                "text": result.text,
                "changed": result.text != body.text,
                "rewrite_status": result.rewrite_status,
            }
            return {"object": "rewrite", "model": service.name, **outcome}

        return await _while_connected(answer(), request)

    @app.api_route("/v1/{path:path}", methods=["GET", "POST"], include_in_schema=False)
    async def unknown(path: str, request: Request) -> None:  # or the playground would answer
        raise HTTPException(404, f"There is no route {request.method} /v1/{path}.")

    if playground:
        from dlmsteer.serving.playground import mount

        mount(app, service)
    return app


async def _answer(reply: Reply, request: Request) -> Response:
    if not reply.body.stream:
        return await _while_connected(reply.whole(), request)

    async def events() -> AsyncIterator[str]:
        try:
            async for chunk in reply.chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
        except Exception as error:  # the status is sent already
            yield f"data: {json.dumps(_explain(error, reply.service)[1])}\n\n"
        finally:
            reply.order.cancel()
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream", background=BackgroundTask(reply.order.cancel))


async def _while_connected(work: Awaitable[dict[str, Any]], request: Request) -> Response:
    """Cancel the work if the client leaves. Once the body is read, that is all there is to receive."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return JSONResponse(working.result()) if working.done() else Response(status_code=499)
    finally:
        working.cancel()
        leaving.cancel()


def _explain(error: Exception, service: Service) -> tuple[int, dict[str, Any]]:
    if isinstance(error, RequestValidationError):
        problem = error.errors()[-1]
        param = next((part for part in problem["loc"][1:] if isinstance(part, str)), None)
        cause = "This server does not support it" if problem["type"] == "extra_forbidden" else problem["msg"]
        return 400, error_body(400, f"{param or 'The body must be a JSON object'}: {cause}.", param)
    if isinstance(error, HTTPException):
        return error.status_code, error_body(error.status_code, error.detail)
    if isinstance(error, InputError | BusyError):
        status = 429 if isinstance(error, BusyError) else 400
        return status, error_body(status, str(error).replace(service.model.name, service.name))
    _log.error("A request failed.", exc_info=error)
    return 500, error_body(500, "The server failed. Its log says why.")
