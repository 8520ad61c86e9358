"""What the page can ask for. Its routes are for the page alone, and may change with it."""

import asyncio
import json
import math
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, wraps
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse

from dlmsteer import Attribute, Event, InputError, Result, Steering
from dlmsteer.defaults import REWRITE_STATUSES
from dlmsteer.errors import collecting_warnings
from dlmsteer.io.tables import LABEL_COLUMNS, TEXT_COLUMNS
from dlmsteer.io.tables.writing import WRITERS
from dlmsteer.names import fold
from dlmsteer.server.gate import MAX_UPLOAD_BYTES
from dlmsteer.server.orders import raise_failure
from dlmsteer.server.playground.uploads import Upload, Uploads
from dlmsteer.server.service import Service
from dlmsteer.text.words import word_changes

# How the page is answered: in lines of JSON, of which the last has the `answer` or the `error`, and the `notes`.
#
# Results hold only plain text, and the page never reads any of it as markup.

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


# By class. The page opens on the first that the server offers.
EXAMPLES = {
    "positive": "The soup at Luigi's was terrible.",
    "polite": "Stop wasting our time and send the invoice today.",
    "non-toxic": "Your code is shit and you didn't even run the tests.",
    "formal": "gonna be a bit late, my train's stuck again lol",
    "elementary": "The committee subsequently postponed the ceremony owing to inclement weather.",
}
_AGAIN_TEMPERATURE = 0.7
_LOADING_SECONDS = 0.5  # a rewrite that takes longer to start is waiting for its models
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# The page runs only its own script, and reaches only its own server.
_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}
MAX_TOKENS, MAX_STYLE_CHARACTERS = 128, 200
Text = Annotated[str, Body()]


class Target(BaseModel):
    """A class of an offered or an uploaded attribute, a style in words, or both."""

    attribute: str | None = None
    upload: str | None = None
    label: str = ""
    strength: Annotated[float, Field(ge=0, le=2)] = 0  # 0 leaves it to the model
    style: Annotated[str, Field(max_length=MAX_STYLE_CHARACTERS)] = ""
    preset: str | None = None


class Reviewed(BaseModel):
    output: str | None
    review: Literal["accepted", "refused", "edited", "mixed", "not reviewed", "not rewritten"]
    needs_review: bool
    review_reason: str | None


async def _content(request: Request) -> bytes:
    return await request.body()


@dataclass
class Actions:
    service: Service
    uploads: Uploads = field(default_factory=Uploads)

    def setup(self) -> dict[str, Any]:
        service, preset = self.service, fold(self.service.keywords.get("preset", "default"))
        offered = [self._offer(name, attribute) for name, attribute in service.catalogue.attributes.items()]
        with_example = (each for label in EXAMPLES for each in offered if fold(each["label"]) == label)
        return {
            "model": service.name,
            "attributes": offered,
            "first": next((each["name"] for each in [*with_example, *offered]), None),
            "examples": EXAMPLES,
            "presets": [*dict.fromkeys(["fast", "default", "best", preset])],
            "preset": preset,
            "tokens": min(32, service.keywords.get("max_new_tokens") or 32),
            "statuses": REWRITE_STATUSES,
            "suffixes": [*WRITERS],
            "limits": {"tokens": MAX_TOKENS, "style": MAX_STYLE_CHARACTERS, "upload": MAX_UPLOAD_BYTES},
        }

    async def rewrite(self, target: Target, text: Text, again: Annotated[bool, Body()] = False) -> dict[str, Any]:
        if not text.strip():
            raise InputError("Type or paste a text first.")
        keywords = self._keywords(target) | {"trace": True}
        if again:  # draw freely, with a new seed
            keywords |= {"seed": secrets.randbits(63), "temperature": _AGAIN_TEMPERATURE}
        loading = asyncio.get_running_loop().call_later(_LOADING_SECONDS, tell, {"loading": True})
        try:
            order = await self.service.rewrite([text], **keywords)
        finally:
            loading.cancel()
        tell({"loading": False})
        [result] = await order.results()
        return review(result)

    async def generate(
        self,
        target: Target,
        prompt: Text,
        tokens: Annotated[int, Body(ge=1, le=MAX_TOKENS)],
        seed: Annotated[int, Body()],
    ) -> None:
        if not prompt.strip():
            raise InputError("Type a prompt first.")
        keywords = self._keywords(target)
        calls = [(prompt, keywords.pop("steer")), (prompt, None)]
        order = await self.service.generate(calls, max_new_tokens=tokens, seed=seed % 2**64, **keywords)
        opening = "" if self.service.model.can_chat else prompt
        boosts: list[dict[int, float]] = [{}, {}]
        async with aclosing(order.follow()) as events:
            async for side, event in events:
                raise_failure(event)
                boosts[side] |= {commit.position: commit.boost for commit in event.commits}
                tell({"side": side, "draft": draft(opening, event, boosts[side])})

    async def cues(self, target: Target) -> list[str]:
        chosen = self._chosen(target)
        return await asyncio.to_thread(chosen[0].typical_words, chosen[1].label) if chosen else []

    async def upload(
        self,
        name: Annotated[str, Query(min_length=1, max_length=255)],
        content: Annotated[bytes, Depends(_content)],
        owner: Annotated[str, Query(default_factory=secrets.token_hex)],
    ) -> dict[str, Any]:
        return await self._kept(await asyncio.to_thread(Upload.read, name, content, owner, self.service.model))

    async def sheet(self, upload: Text, sheet: Text) -> dict[str, Any]:
        book = self.uploads[upload]
        arguments = (book.name, book.content, book.owner, self.service.model, sheet)
        return await self._kept(await asyncio.to_thread(Upload.read, *arguments))

    async def fit(self, upload: Text, text_column: Text, label_column: Text) -> dict[str, Any]:
        table = self.uploads[upload]
        return await self._kept(await asyncio.to_thread(table.fitted, self.service.model, text_column, label_column))

    async def rows(self, upload: Text, text_column: Text) -> list[dict[str, Any]]:
        """Return each row's text. One that cannot be rewritten has its review already, so that it fails alone."""

        def row(text: str) -> dict[str, Any]:
            try:
                self.service.check_lengths([text])
            except InputError as error:
                return {"text": text, "review": failed(text, str(error))}
            return {"text": text, "review": None if text.strip() else failed(text, "This row has no text.")}

        return [*map(row, self.uploads[upload].texts(text_column))]

    async def download(self, upload: Text, suffix: Text, rows: list[Reviewed]) -> Response:
        reviews = [each.model_dump() for each in rows]
        content = await asyncio.to_thread(self.uploads[upload].with_review, reviews, suffix)
        return Response(content, media_type="application/octet-stream")

    async def _kept(self, upload: Upload) -> dict[str, Any]:
        """Keep an upload, and describe it to the page."""
        self.uploads.add(upload)
        if upload.attribute:
            offer = await asyncio.to_thread(self._offer, upload.name, upload.attribute)
            return {"attribute": offer | {"upload": upload.key}}
        columns = upload.table.columns
        return {
            "upload": upload.key,
            "name": upload.name,
            "rows": len(upload.rows),
            "sheets": upload.table.sheets,
            "sheet": upload.table.sheet,
            "columns": columns,
            "text_column": upload.obvious(TEXT_COLUMNS) or (columns[0] if len(columns) == 1 else None),
            "label_column": upload.obvious(LABEL_COLUMNS),
        }

    def _offer(self, name: str, attribute: Attribute) -> dict[str, Any]:
        classes = self.service.catalogue.classes(attribute)
        label = next((label for label in classes if fold(label) in EXAMPLES), classes[0])
        try:
            self.service.model.generate([], steer=attribute[label].at(1))
        except InputError:
            return {"name": name, "classes": classes, "label": label, "has_strength": False}
        return {"name": name, "classes": classes, "label": label, "has_strength": True}

    def _chosen(self, target: Target) -> tuple[Attribute, Steering] | None:
        """Return the target's attribute, and the steering toward its class if the server permits that."""
        catalogue = self.service.catalogue
        if target.upload:
            attribute = self.uploads[target.upload].attribute
        else:
            attribute = catalogue[target.attribute] if target.attribute else None
        return (attribute, catalogue.permitted(attribute, attribute[target.label])) if attribute else None

    def _keywords(self, target: Target) -> dict[str, Any]:
        steer: list[Steering] = []
        if chosen := self._chosen(target):
            steer.append(chosen[1].at(target.strength) if target.strength else chosen[1])
        elif not target.style.strip():
            raise InputError("Describe a style, or choose an attribute.")
        given = {"style": target.style.strip(), "preset": target.preset}
        return {"steer": steer} | {name: value for name, value in given.items() if value}


def page_routes(service: Service) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    static = {each.name: each.read_bytes() for each in (files(__package__) / "static").iterdir()}

    @router.get("/playground/static/{name}")
    async def file(name: str) -> Response:
        if name not in static:
            raise HTTPException(404, f"There is no file {name}.")
        return Response(static[name], headers=_HEADERS, media_type=_TYPES.get(PurePath(name).suffix))

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return await file("index.html")

    actions = Actions(service)
    router.get("/playground/setup")(cache(actions.setup))
    router.post("/playground/download")(actions.download)
    for name in ("rewrite", "generate", "cues", "upload", "sheet", "fit", "rows"):
        router.post(f"/playground/{name}", response_model=None)(streamed(getattr(actions, name), service))
    return router
