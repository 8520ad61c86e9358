"""How the page is answered: in lines of JSON, of which the last has the `answer` or the `error`, and the `notes`.

Results hold only plain text, and the page never reads any of it as markup.
"""

import asyncio
import json
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any

from starlette.responses import Response, StreamingResponse

from dlmsteer import Event, Result
from dlmsteer.errors import collecting_warnings
from dlmsteer.server.service import Service
from dlmsteer.text.words import word_changes

_news: ContextVar[asyncio.Queue[dict[str, Any]]] = ContextVar("news")
_SILENT_SECONDS = 5  # then an empty line goes out, or a proxy would take a long wait for a dead server
_FAVOURED = math.log(2)  # the boost from which a token is highlighted


def tell(news: dict[str, Any]) -> None:
    """Send the page a line before the answer."""
    _news.get().put_nowait(news)


def streamed(action: Callable[..., Awaitable[Any]], service: Service) -> Callable[..., Awaitable[Response]]:
    """Make a route of an action. Its work ends when the page stops listening, as it does on Stop and on a reload."""

    async def run(arguments: dict[str, Any], news: asyncio.Queue[dict[str, Any]]) -> None:
        _news.set(news)
        with collecting_warnings() as told:
            try:
                last = {"answer": await action(**arguments)}
            except Exception as error:
                last = {"error": _without_flags(service.explain(error)[1])}
        notes = (_without_flags(message.replace(service.model.name, service.name)) for message in told)
        tell(last | {"notes": [*dict.fromkeys(notes)]})

    async def lines(arguments: dict[str, Any]) -> AsyncIterator[str]:
        news: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        running = asyncio.create_task(run(arguments, news))
        line: dict[str, Any] = {}
        try:
            while "notes" not in line:
                try:
                    async with asyncio.timeout(_SILENT_SECONDS):
                        line = await news.get()
                except TimeoutError:
                    line = {}
                yield json.dumps(line) + "\n"
        finally:
            running.cancel()

    @wraps(action)
    async def route(**arguments: Any) -> Response:
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(lines(arguments), 200, headers, "application/x-ndjson")

    return route


def review(result: Result) -> dict[str, Any]:
    """Cut a rewrite into parts that join to give it back. What lies between two passages has no status."""
    source, end = result.input, 0
    if result.text is None:
        return failed(source, result.error or "")
    parts = []
    for each in result.passages or ():
        assert each.start is not None
        parts += [_part(source[end : each.start]), _part(each.source, each.text, each.status, each.reason)]
        end = each.start + len(each.source)
    if parts:
        parts.append(_part(source[end:]))
    else:  # a free paraphrase, or a text with no prose that can be read
        parts = [_part(source, result.text, result.rewrite_status or "unchecked", result.review_reason)]
    doubt = None if result.review_reason in [each["reason"] for each in parts] else result.review_reason
    return {"parts": [each for each in parts if each["source"]], "doubt": doubt}


def failed(source: str, reason: str) -> dict[str, Any]:
    return {"parts": [_part(source, source, "failed", reason)], "doubt": None}


def _part(source: str, text: str | None = None, status: str | None = None, reason: str | None = None) -> dict[str, Any]:
    text = source if text is None else text
    changes = [each for each in word_changes(source, text) if each[0]] if text != source else None
    reason = reason and _without_flags(reason)
    return {"source": source, "text": text, "status": status, "reason": reason, "changes": changes}


def draft(opening: str, event: Event, boosts: Mapping[int, float]) -> list[tuple[str, str | None]]:
    """Return stretches of text, each "favoured" or None."""
    tokens = [
        (" ░", None) if token is None else (token, "favoured" if boosts.get(position, 0) > _FAVOURED else None)
        for position, token in enumerate(event.tokens)
    ]
    return [(opening, None), *tokens]


def _without_flags(message: str) -> str:
    """A message names its cause first, and then remedies. The page has no flags, so it drops those that need one."""
    cause, *remedies = re.split(r"(?<=\.) (?=[A-Z-])", message)
    return " ".join([cause, *(each for each in remedies if not re.search(r"(?<![\w-])--[a-z]", each))])
