"""What every request must pass before it is routed: its host, its origin, the key and the body's size."""

import base64
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 200_000
MAX_UPLOAD_BYTES = 5_000_000
_TABLE_PATHS = ("/playground/upload", "/playground/download")


def is_loopback(host: str) -> bool:
    """Say whether a host is localhost or a loopback address. No other name counts, since DNS can change."""
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    """Return OpenAI's error shape."""
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    text = message.encode(errors="backslashreplace").decode()
    return {"error": {"message": text, "type": kind, "param": param, "code": None}}


@dataclass
class Gate:
    """The ASGI middleware that applies these checks."""

    app: ASGIApp
    api_key: str | None
    local_only: bool  # refuse other host names, so that a web page cannot reach a server with no key by rebinding DNS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        limit = MAX_UPLOAD_BYTES if scope["path"] in _TABLE_PATHS else MAX_BODY_BYTES
        too_large = HTTPException(413, f"The request is over the limit of {limit:,} bytes.")
        connection = HTTPConnection(scope)
        try:
            self._check_access(connection)
            if int(connection.headers.get("content-length", 0)) > limit:
                raise too_large
        except HTTPException as error:
            response = JSONResponse(error_body(error.status_code, error.detail), error.status_code, error.headers)
            return await response(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:  # for a body that does not declare its length
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise too_large
            return message

        return await self.app(scope, receive_within_limit, send)

    def _check_access(self, connection: HTTPConnection) -> None:
        """Refuse a request for another host, from another site's page, or without the key."""
        host = re.sub(r":\d+$", "", connection.headers.get("host", "")).strip("[]")
        if self.local_only and not is_loopback(host):
            message = "With no API key, this server answers only to localhost. Its operator can set one."
            raise HTTPException(403, message)
        if _is_cross_origin(connection.headers):
            message = "This server does not answer another site's page. Call it from a program, or its own page."
            raise HTTPException(403, message)
        if self.api_key and connection.scope["path"] != "/health":
            offered = _offered_key(connection.headers.get("authorization", ""))
            if not secrets.compare_digest(offered, self.api_key.encode()):
                message = "Give the API key as a bearer token or, in a browser, as the password."
                raise HTTPException(401, message, {"WWW-Authenticate": 'Basic realm="dlmsteer"'})


def _is_cross_origin(headers: Headers) -> bool:
    """Say whether another site's page sent this. A browser lets any page post a form, and adds a saved password.

    A proxy gives the public host in X-Forwarded-Host. Another site's page cannot send that without a CORS preflight.
    """
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    our_origins = [f"{scheme}://{host.strip().lower()}" for scheme in ("http", "https") for host in hosts if host]
    return "origin" in headers and headers["origin"].lower() not in our_origins


def _offered_key(authorization: str) -> bytes:
    """Return the bearer token, or the password of Basic authentication."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
