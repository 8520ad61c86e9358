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

MAX_BODY_BYTES, MAX_UPLOAD_BYTES = 200_000, 5_000_000
_TABLE_PATHS = ("/playground/upload", "/playground/download")


def is_loopback(host: str) -> bool:
    """No other name counts, since what it resolves to can change."""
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
    app: ASGIApp
    api_key: str | None
    local_only: bool  # refuse other host names, so that a web page cannot reach a server with no key by rebinding DNS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        limit, read = MAX_UPLOAD_BYTES if scope["path"] in _TABLE_PATHS else MAX_BODY_BYTES, 0
        too_large = f"The request is over the limit of {limit:,} bytes."
        if refusal := self._refusal(HTTPConnection(scope), limit, too_large):
            headers = {"WWW-Authenticate": 'Basic realm="dlmsteer"'} if refusal[0] == 401 else None
            return await JSONResponse(error_body(*refusal), refusal[0], headers)(scope, receive, send)

        async def counted() -> Message:  # for a body that does not declare its length
            nonlocal read
            message = await receive()
            if (read := read + len(message.get("body", b""))) > limit:
                raise HTTPException(413, too_large)
            return message

        return await self.app(scope, counted, send)

    def _refusal(self, connection: HTTPConnection, limit: int, too_large: str) -> tuple[int, str] | None:
        host = re.sub(r":\d+$", "", connection.headers.get("host", "")).strip("[]")
        if self.local_only and not is_loopback(host):
            return 403, "With no API key, this server answers only to localhost. Its operator can set one."
        if _is_cross_origin(connection.headers):
            return 403, "This server does not answer another site's page. Call it from a program, or its own page."
        if self.api_key and connection.scope["path"] != "/health":
            offered = _key(connection.headers.get("authorization", ""))
            if not secrets.compare_digest(offered, self.api_key.encode()):
                return 401, "Give the API key as a bearer token or, in a browser, as the password."
        return (413, too_large) if int(connection.headers.get("content-length", 0)) > limit else None


def _is_cross_origin(headers: Headers) -> bool:
    """A browser names the page that sends a request. It lets any page post a form, and adds a password that it knows.

    A proxy gives the public host in X-Forwarded-Host. Another site's page cannot send that without asking first.
    """
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    own = [f"{scheme}://{host.strip().lower()}" for scheme in ("http", "https") for host in hosts if host]
    return "origin" in headers and headers["origin"].lower() not in own


def _key(authorization: str) -> bytes:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
