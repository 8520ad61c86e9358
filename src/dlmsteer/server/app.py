"""The routes, the health check, and the server that runs them. docs/serve.md is their manual."""

import asyncio
import json
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable
from dataclasses import asdict
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException

from dlmsteer import InputError, Result
from dlmsteer.config import listed
from dlmsteer.server.completions import Reply, seed_of, steering_of
from dlmsteer.server.gate import Gate, error_body
from dlmsteer.server.playground.actions import page_routes
from dlmsteer.server.schemas import Chat, Check, Completion, Rewrite
from dlmsteer.server.service import Service

FRESH_SECONDS = 5  # for which a written token, or a trial's result, counts as proof of health
PATIENCE_SECONDS = 60  # without a token, after which it is failing. A slow CPU needs most of this for a long prompt
DRAIN_SECONDS = 25  # Kubernetes kills a process 30 s after SIGTERM
_CLOSING_SECONDS = 2  # for the last answers to be sent, and again for the model's last step
_log = logging.getLogger(__name__)


class Health:
    """Says whether the model can still write. With no recent progress, one trial of one token serves all who ask."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._trial: asyncio.Task[bool] | None = None
        self._trial_began = 0.0

    async def status(self) -> str:
        if self._service.is_draining:
            return "draining"
        if self._since_progress < FRESH_SECONDS:
            return "ok"
        if self._trial is None or (self._trial.done() and time.monotonic() - self._trial_began >= FRESH_SECONDS):
            self._trial = asyncio.create_task(asyncio.to_thread(self._can_write))
            self._trial_began = time.monotonic()
        seconds_left = self._trial_began + PATIENCE_SECONDS - time.monotonic()
        done, _ = await asyncio.wait([self._trial], timeout=max(seconds_left, 0))
        is_alive = done.pop().result() if done else self._since_progress < PATIENCE_SECONDS
        return "ok" if is_alive else "failing"

    @property
    def _since_progress(self) -> float:
        return time.monotonic() - self._service.metrics.last_progress

    def _can_write(self) -> bool:
        keywords = self._service.shared_keywords
        critic = "none" if keywords.get("preset") == "best" else None  # the model that ranks texts is slow to load
        try:
            [result] = self._service.model.generate("", max_new_tokens=1, critic=critic, **keywords)
        except Exception:
            _log.exception("The model cannot write.")
            return False
        return result.error is None


def create_app(
    service: Service, *, api_key: str | None = None, local_only: bool = True, playground: bool = True
) -> FastAPI:
    """Return the app. With `local_only` and no key, it answers only to the names of loopback."""

    def refuse(_request: Request, error: Exception) -> Response:
        status, body = _explain(error, service)
        return JSONResponse(body, status, {"Retry-After": "1"} if status in (429, 503) else None)

    app = FastAPI(title="dlmsteer", docs_url=None, redoc_url=None)
    health_check = Health(service)
    app.add_middleware(Gate, api_key=api_key, local_only=local_only and not api_key)
    for kind in (InputError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

    @app.get("/health")
    async def health() -> Response:
        status = await health_check.status()
        return JSONResponse({"status": status, "waiting": service.load}, 200 if status == "ok" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [_model_card(name, service) for name in service.names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != service.name and not service.catalogue.steering(service.specs_in(name)):
            raise HTTPException(404, f"There is no model {name!r}. This server has {service.name}.")
        return _model_card(name, service)

    @app.get("/v1/attributes")
    async def attributes() -> dict[str, Any]:
        catalogue = service.catalogue
        data = [{"id": name, "classes": catalogue.classes(catalogue[name])} for name in catalogue.attributes]
        return {"object": "list", "data": data}

    @app.post("/v1/completions", dependencies=[Depends(_no_fields_in_url)])
    async def completions(body: Completion, request: Request) -> Response:
        return await _answer(Reply(service, body), request)

    @app.post("/v1/chat/completions", dependencies=[Depends(_no_fields_in_url)])
    async def chat(body: Chat, request: Request) -> Response:
        return await _answer(Reply(service, body), request)

    @app.post("/v1/rewrite", dependencies=[Depends(_no_fields_in_url)])
    async def rewrite(body: Rewrite, request: Request) -> Response:
        return await _while_connected(_rewrite(body, service), request)

    @app.post("/v1/check", dependencies=[Depends(_no_fields_in_url)])
    async def check(body: Check, request: Request) -> Response:
        return await _while_connected(_check(body, service), request)

    if playground:
        app.include_router(page_routes(service))

    @app.api_route("/{path:path}", methods=["GET", "POST"], include_in_schema=False)
    async def unknown(path: str, request: Request) -> None:
        raise HTTPException(404, f"There is no route {request.method} /{path}.")

    return app


async def _no_fields_in_url(request: Request) -> None:
    """Refuse a query parameter that names a field of the body. Clients may add their own, such as api-version."""
    for name in request.query_params:
        if any(name in body.model_fields for body in (Completion, Chat, Check)):
            raise InputError(f"{name} belongs in the JSON body, and not in the URL.")


def _model_card(name: str, service: Service) -> dict[str, Any]:
    """Return an entry of /v1/models. `root` is vLLM's field for the name under which the tokenizer is found."""
    return {"id": name, "object": "model", "created": 0, "owned_by": "dlmsteer", "root": service.name}


async def _check(body: Check, service: Service) -> dict[str, Any]:
    steering, name = steering_of(body, service)
    keywords = body.keywords | {"sources": body.source, "threshold": body.threshold}
    verdicts = await service.check(listed(body.text), steer=steering, **keywords)
    return {"object": "list", "model": name, "data": [asdict(item) | _review_fields(item) for item in verdicts]}


async def _rewrite(body: Rewrite, service: Service) -> dict[str, Any]:
    steering, name = steering_of(body, service)
    order = await service.rewrite(listed(body.text), steer=steering, seed=seed_of(body), **body.keywords)
    results = await order.results()
    if isinstance(body.text, list):
        rows = [{"index": result.index, **_rewrite_fields(result), "error": result.error} for result in results]
        return {"object": "list", "model": name, "data": rows}
    if results[0].error:
        raise InputError(results[0].error)
    return {"object": "rewrite", "model": name, **_rewrite_fields(results[0])}


def _rewrite_fields(result: Result) -> dict[str, Any]:
    changed = result.text not in (None, result.input)
    return {"text": result.text, "changed": changed, "rewrite_status": result.rewrite_status} | _review_fields(result)


def _review_fields(result: Any) -> dict[str, Any]:
    return {"needs_review": result.needs_review, "review_reason": result.review_reason}


async def _answer(reply: Reply, request: Request) -> Response:
    """Answer a completion or a chat, whole or as server-sent events."""
    await reply.start()
    if not reply.body.stream:
        return await _while_connected(reply.whole(), request)

    async def events() -> AsyncIterator[str]:
        try:
            async for chunk in reply.chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
        except Exception as error:  # the status 200 is sent already, so the error can only be an event
            yield f"data: {json.dumps(_explain(error, reply.service)[1])}\n\n"
        finally:
            reply.order.close()
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream", background=BackgroundTask(reply.order.close))


async def _while_connected(work: Awaitable[dict[str, Any]], request: Request) -> Response:
    """Answer with the work's result, or cancel it if the client leaves first."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())  # after the body, only a disconnection can be received
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return JSONResponse(working.result()) if working.done() else Response(status_code=499)  # client closed
    finally:
        working.cancel()
        leaving.cancel()


def _explain(error: Exception, service: Service) -> tuple[int, dict[str, Any]]:
    """Return the status and the body, in OpenAI's shape, that a client gets for an error."""
    if not isinstance(error, RequestValidationError):
        status, message = service.explain(error)
        return status, error_body(status, message)
    problem = error.errors()[-1]
    if problem["type"] == "extra_forbidden":
        param = problem["loc"][-1]  # it may lie within another field
        cause = "This server does not support it"
    else:
        param = next((part for part in problem["loc"][1:] if isinstance(part, str)), None)
        cause = problem["msg"].removeprefix("Value error, ")
    return 400, error_body(400, f"{param or 'The body must be a JSON object'}: {cause}.", param)


class Server(uvicorn.Server):
    """Runs the app, and stops it without cutting anyone off."""

    def __init__(self, app: FastAPI, service: Service) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_CLOSING_SECONDS))
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Refuse new work, and let the rest finish. A second Ctrl-C ends the wait."""
        self._service.is_draining = True
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._service.load and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        self._service.give_up()
        await super().shutdown(sockets)
        self._service.close(_CLOSING_SECONDS)
