"""The playground's routes, which are for its page alone and may change with it.

An action answers in lines of JSON. The last has the `answer` or the `error`, and the `notes`. Results hold only plain
text, and the page never reads any of it as markup.
"""

import asyncio
import json
import re
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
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
from dlmsteer.io.writing import WRITERS
from dlmsteer.names import fold
from dlmsteer.server.gate import MAX_UPLOAD_BYTES
from dlmsteer.server.orders import raise_failure
from dlmsteer.server.playground.uploads import Upload, Uploads
from dlmsteer.server.service import Service, public_name
from dlmsteer.text.figures import MASK
from dlmsteer.text.words import word_changes

# By class. The page opens on the first that the server offers.
EXAMPLES = {
    "polite": "Stop wasting our time and send the invoice today.",
    "positive": "The soup at Luigi's was terrible.",
    "non-toxic": "Your code is shit and you didn't even run the tests.",
    "formal": "gonna be a bit late, my train's stuck again lol",
    "elementary": "The committee subsequently postponed the ceremony owing to inclement weather.",
}
SOURCE = "The sources need page numbers. When will they be added?"  # of the comparison that the page opens on
MAX_SOURCE_CHARACTERS = 500  # since it is written once for each class
_AGAIN_TEMPERATURE = 0.7
_LOADING_SECONDS = 0.5  # a rewrite that takes longer to start is waiting for its models
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# The page runs only its own script, and reaches only its own server.
_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}
MAX_TOKENS = 128
MAX_STYLE_CHARACTERS = 200
Text = Annotated[str, Body()]
Length = Annotated[int, Body(ge=1, le=MAX_TOKENS)]
_SILENT_SECONDS = 5  # then an empty line goes out, or a proxy would take a long wait for a dead server
_outbox: ContextVar[asyncio.Queue[dict[str, Any]]] = ContextVar("outbox")  # the lines of the running action


def _send(line: dict[str, Any]) -> None:
    """Send the page a line of the running action's answer."""
    _outbox.get().put_nowait(line)


def _streamed(action: Callable[..., Awaitable[Any]], service: Service) -> Callable[..., Awaitable[Response]]:
    """Make a route of an action. Its work ends when the page stops listening, as it does on Stop and on a reload."""

    async def run(arguments: dict[str, Any], outbox: asyncio.Queue[dict[str, Any]]) -> None:
        _outbox.set(outbox)
        with collecting_warnings() as warnings:
            try:
                last = {"answer": await action(**arguments)}
            except Exception as error:
                last = {"error": _without_flags(service.explain(error)[1])}
        notes = (_without_flags(message.replace(service.model.name, service.name)) for message in warnings)
        _send(last | {"notes": list(dict.fromkeys(notes))})

    async def lines(arguments: dict[str, Any]) -> AsyncIterator[str]:
        outbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        running = asyncio.create_task(run(arguments, outbox))
        line: dict[str, Any] = {}
        try:
            while "notes" not in line:
                try:
                    async with asyncio.timeout(_SILENT_SECONDS):
                        line = await outbox.get()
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


def _review(result: Result) -> dict[str, Any]:
    """Cut a rewrite into parts that join to give it back. What lies between two passages has no status."""
    source = result.input
    if result.text is None:
        return _failed_review(source, result.error or "")
    parts = []
    end = 0
    for passage in result.passages or ():
        assert passage.start is not None
        parts.append(_part(source[end : passage.start]))
        parts.append(_part(passage.source, passage.text, passage.status, passage.reason, passage.writer))
        end = passage.start + len(passage.source)
    if parts:
        parts.append(_part(source[end:]))
    else:  # a free paraphrase, or a text with no prose that can be read
        parts = [_part(source, result.text, result.rewrite_status or "unchecked", result.review_reason, result.writer)]
    doubt = None if result.review_reason in [part["reason"] for part in parts] else result.review_reason
    return {"parts": [part for part in parts if part["source"]], "doubt": doubt}


def _failed_review(source: str, reason: str) -> dict[str, Any]:
    return {"parts": [_part(source, source, "failed", reason)], "doubt": None}


def _part(
    source: str,
    text: str | None = None,
    status: str | None = None,
    reason: str | None = None,
    writer: str | None = None,
) -> dict[str, Any]:
    """Describe one stretch of a rewrite, with its changed words. With no `text`, it is unchanged."""
    text = source if text is None else text
    changes = [(words, kind) for words, kind in word_changes(source, text) if words] if text != source else None
    reason = reason and _without_flags(reason)
    writer = writer and public_name(writer)
    return {"source": source, "text": text, "status": status, "reason": reason, "changes": changes, "writer": writer}


def _shown_tokens(event: Event, favoured: dict[int, bool]) -> list[tuple[str, str | None]]:
    """Return each token, or ░ for a mask, with its kind. `favoured` remembers the positions that steering chose."""
    favoured |= {commit.position: commit.is_favoured for commit in event.commits}
    return [
        (MASK, None) if token is None else (token, "favoured" if favoured.get(position) else None)
        for position, token in enumerate(event.tokens)
    ]


def _without_flags(message: str) -> str:
    """Drop from a message each remedy that names a flag, since the page has none. Its first sentence stays."""
    cause, *remedies = re.split(r"(?<=\.) (?=[A-Z-])", message)
    return " ".join([cause, *(remedy for remedy in remedies if not re.search(r"(?<![\w-])--[a-z]", remedy))])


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
    """What the page can ask for. Each public method is a route under /playground/."""

    service: Service
    uploads: Uploads = field(default_factory=Uploads)

    def setup(self) -> dict[str, Any]:
        """Return what the page needs to draw its controls."""
        service = self.service
        preset = fold(service.keywords.get("preset", "default"))
        offered = [self._offer(name, attribute) for name, attribute in service.catalogue.attributes.items()]
        with_example = [offer for label in EXAMPLES for offer in offered if fold(offer["label"]) == label]
        return {
            "model": service.name,
            "attributes": offered,
            "first": next((offer["name"] for offer in with_example + offered), None),
            "examples": EXAMPLES,
            "source": SOURCE,
            "presets": [*dict.fromkeys(["fast", "default", "best", preset])],
            "preset": preset,
            "tokens": min(32, service.keywords.get("max_new_tokens") or 32),
            "statuses": REWRITE_STATUSES,
            "suffixes": [*WRITERS],
            "limits": {
                "tokens": MAX_TOKENS,
                "style": MAX_STYLE_CHARACTERS,
                "upload": MAX_UPLOAD_BYTES,
                "source": MAX_SOURCE_CHARACTERS,
            },
        }

    async def compare(self, target: Target, text: Text) -> dict[str, Any]:
        """Send each step of one text toward each class that the server offers, and return the finished texts."""
        if not text.strip() or len(text) > MAX_SOURCE_CHARACTERS:
            raise InputError(f"Type a text of at most {MAX_SOURCE_CHARACTERS} characters first.")
        favoured: dict[tuple[str, int], dict[int, bool]] = defaultdict(dict)

        def watch(label: str, event: Event) -> None:
            if event.tokens:
                _send({"label": label, "part": event.part, "draft": _shown_tokens(event, favoured[label, event.part])})

        keywords = self._keywords(target, each_class=True)
        comparison = await self.service.compare(text, watch=watch, **keywords)
        texts = [
            (label, [(span.text, "favoured" if span.is_favoured else None) for span in result.spans])
            for label, result in comparison.items()
        ]
        note = comparison.note.replace(self.service.model.name, self.service.name)
        return {"texts": texts, "note": note, "prefix": text if comparison["unsteered"].task == "continue" else ""}

    async def rewrite(self, target: Target, text: Text, again: Annotated[bool, Body()] = False) -> dict[str, Any]:
        if not text.strip():
            raise InputError("Type or paste a text first.")
        keywords = self._keywords(target) | {"trace": True}
        if again:  # draw freely, with a new seed
            keywords |= {"seed": secrets.randbits(63), "temperature": _AGAIN_TEMPERATURE}
        loading = asyncio.get_running_loop().call_later(_LOADING_SECONDS, _send, {"loading": True})
        try:
            order = await self.service.rewrite([text], **keywords)
        finally:
            loading.cancel()
        _send({"loading": False})
        [result] = await order.results()
        return _review(result)

    async def generate(self, target: Target, prompt: Text, tokens: Length, seed: Annotated[int, Body()]) -> None:
        """Send each step of a steered text, as side 0, and of an unsteered one, as side 1."""
        if not prompt.strip():
            raise InputError("Type a prompt first.")
        keywords = self._keywords(target)
        calls = [(prompt, keywords.pop("steer")), (prompt, None)]
        order = await self.service.generate(calls, max_new_tokens=tokens, seed=seed % 2**64, **keywords)
        prefix = "" if self.service.model.can_chat else prompt
        favoured: list[dict[int, bool]] = [{}, {}]
        async with aclosing(order.follow()) as events:
            async for side, event in events:
                raise_failure(event)
                _send({"side": side, "draft": [(prefix, None), *_shown_tokens(event, favoured[side])]})

    async def cues(self, target: Target) -> list[str]:
        """Return the words that most set the target's class apart."""
        attribute = self._attribute(target)
        if not attribute:
            return []
        steering = self.service.catalogue.permitted(attribute, attribute[target.label])
        return await asyncio.to_thread(attribute.typical_words, steering.label)

    async def upload(
        self,
        name: Annotated[str, Query(min_length=1, max_length=255)],
        content: Annotated[bytes, Depends(_content)],
        owner: Annotated[str, Query(default_factory=secrets.token_hex)],
    ) -> dict[str, Any]:
        return await self._keep(await asyncio.to_thread(Upload.read, name, content, owner, self.service.model))

    async def sheet(self, upload: Text, sheet: Text) -> dict[str, Any]:
        book = self.uploads[upload]
        arguments = (book.name, book.content, book.owner, self.service.model, sheet)
        return await self._keep(await asyncio.to_thread(Upload.read, *arguments))

    async def fit(self, upload: Text, text_column: Text, label_column: Text) -> dict[str, Any]:
        table = self.uploads[upload]
        return await self._keep(await asyncio.to_thread(table.fitted, self.service.model, text_column, label_column))

    async def rows(self, upload: Text, text_column: Text) -> list[dict[str, Any]]:
        """Return each row's text. One that cannot be rewritten has its review already, so that it fails alone."""

        def row(text: str) -> dict[str, Any]:
            try:
                self.service.check_lengths([text])
            except InputError as error:
                return {"text": text, "review": _failed_review(text, str(error))}
            return {"text": text, "review": None if text.strip() else _failed_review(text, "This row has no text.")}

        return [*map(row, self.uploads[upload].texts(text_column))]

    async def download(self, upload: Text, suffix: Text, rows: list[Reviewed]) -> Response:
        reviews = [row.model_dump() for row in rows]
        content = await asyncio.to_thread(self.uploads[upload].with_review, reviews, suffix)
        return Response(content, media_type="application/octet-stream")

    async def _keep(self, upload: Upload) -> dict[str, Any]:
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
            "text_column": upload.obvious_column(TEXT_COLUMNS) or (columns[0] if len(columns) == 1 else None),
            "label_column": upload.obvious_column(LABEL_COLUMNS),
        }

    def _offer(self, name: str, attribute: Attribute) -> dict[str, Any]:
        """Describe an attribute to the page: its classes, the one to select, and whether it takes a strength."""
        classes = self.service.catalogue.classes(attribute)
        label = next((label for label in classes if fold(label) in EXAMPLES), classes[0])
        has_strength = False
        with suppress(InputError):
            self.service.model.generate([], steer=attribute[label].at(1))
            has_strength = True
        return {"name": name, "classes": classes, "label": label, "has_strength": has_strength}

    def _attribute(self, target: Target) -> Attribute | None:
        if target.upload:
            return self.uploads[target.upload].attribute
        return self.service.catalogue[target.attribute] if target.attribute else None

    def _keywords(self, target: Target, *, each_class: bool = False) -> dict[str, Any]:
        """Return the model's keywords for a target, if the server permits it."""
        steer: list[Steering] = []
        attribute = self._attribute(target)
        if attribute:
            catalogue = self.service.catalogue
            for label in catalogue.classes(attribute) if each_class else [target.label]:
                steering = catalogue.permitted(attribute, attribute[label])
                steer.append(steering.at(target.strength) if target.strength else steering)
        elif not target.style.strip():
            raise InputError("Describe a style, or choose an attribute.")
        given = {"style": target.style.strip(), "preset": target.preset}
        return {"steer": steer} | {name: value for name, value in given.items() if value}


def page_routes(service: Service) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    static = {path.name: path.read_bytes() for path in (files(__package__) / "static").iterdir()}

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
    for name in ("compare", "rewrite", "generate", "cues", "upload", "sheet", "fit", "rows"):
        router.post(f"/playground/{name}", response_model=None)(_streamed(getattr(actions, name), service))
    return router
