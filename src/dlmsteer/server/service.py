"""The served model and its attributes, behind the limits that the API and the playground share."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from starlette.exceptions import HTTPException

from dlmsteer import Attribute, Comparison, Event, InputError, Model, Steering, Stream, load_attribute
from dlmsteer.config import FREE_TEXT_SETTINGS, LENGTH_SETTINGS, listed
from dlmsteer.defaults import BUILTINS
from dlmsteer.errors import EndpointError
from dlmsteer.names import choose, fold
from dlmsteer.options import GenerateOptions, parse_spec
from dlmsteer.server.orders import Metrics, Order, raise_failure

MAX_NEW_TOKENS = 1024
MAX_PROMPT_TOKENS = 2048
MAX_REWRITE_CHARACTERS = 5000
MAX_WAITING = 256  # outputs that are queued or being written
_SHUTTING_DOWN = "The server is shutting down. Try again soon."
_log = logging.getLogger(__name__)


@dataclass
class Catalogue:
    """The attributes that a server offers. Clients choose by name, and a name never reaches the disk or the Hub."""

    attributes: Mapping[str, Attribute]
    allow_toxic: bool = False
    _in_use: WeakValueDictionary[str, Steering] = field(default_factory=WeakValueDictionary, init=False)

    @classmethod
    def load(cls, named: Sequence[str], model: Model, *, allow_toxic: bool = False) -> "Catalogue":
        """Open attributes, each named as NAME=FILE or by a built-in's name. With none, offer all built-ins."""
        attributes: dict[str, Attribute] = {}
        for item in named or BUILTINS:
            name, _, file = (part.strip() for part in item.partition("="))
            if not (name and (file or fold(name) in BUILTINS)):
                raise InputError(f"Cannot read --attribute {item!r}. Write NAME=FILE, or a built-in's name.")
            if fold(name) in map(fold, attributes):
                raise InputError(f"Two attributes are called {name!r}. Rename one.")
            attributes[name] = load_attribute(file or name, model)
            check_fits(attributes[name], model)
        return cls(attributes, allow_toxic=allow_toxic)

    def __getitem__(self, name: str) -> Attribute:
        return self.attributes[choose(name, self.attributes, "attribute")]

    def classes(self, attribute: Attribute) -> list[str]:
        return [label for label in attribute.classes if self.allow_toxic or fold(label) != "toxic"]

    def steering(self, texts: Sequence[str]) -> tuple[Steering, ...]:
        """Return the steering for a client's ATTRIBUTE=CLASS[@STRENGTH] strings.

        Requests that run at once get one object for one string, so that the engine steers them as a batch.
        """
        return tuple(self._in_use.setdefault(text, self._parsed(text)) for text in dict.fromkeys(texts))

    def _parsed(self, text: str) -> Steering:
        spec = parse_spec(text, paths=False)
        return self.permitted(self[spec.name], spec.applied(self[spec.name][spec.label]))

    def permitted(self, attribute: Attribute, steering: Steering) -> Steering:
        """Return the steering, or refuse it if it is toward the class toxic, or away from another class beside it."""
        toward_toxic = "toxic" in map(fold, attribute.classes) and (fold(steering.label) == "toxic") != steering.away
        if toward_toxic and not self.allow_toxic:
            raise InputError("This server does not steer toward toxic text. Its operator can pass --allow-toxic.")
        return steering


def public_name(model: str) -> str:
    """Return a model's name for clients. For a folder, that is only its last part, so that they learn no path."""
    return Path(model).resolve().name if Path(model).is_dir() else model


def check_fits(attribute: Attribute, model: Model) -> None:
    """Refuse an attribute that was made for another model."""
    model.generate([], steer=attribute[attribute.classes[0]])  # with no prompts, this only checks its arguments


@dataclass
class Service:
    """Turns each request into an `Order`, its running work. Call its methods in the event loop."""

    model: Model
    catalogue: Catalogue
    keywords: dict[str, Any] = field(default_factory=dict)  # the operator's, for every request
    helpers: dict[str, str | None] = field(default_factory=dict)  # the models that draft and check rewrites
    is_draining: bool = field(default=False, init=False)
    _orders: list[Order] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.model.generate([], **self.keywords)  # a mistake in them shows now, and not in every request
        self.metrics = Metrics(lambda: self.load)

    @property
    def name(self) -> str:
        return public_name(self.model.name)

    @property
    def names(self) -> list[str]:
        """The model's name, and then one that steers toward each class."""
        names = [self.name]
        for name, attribute in self.catalogue.attributes.items():
            names += [f"{self.name}:{name}={label}" for label in self.catalogue.classes(attribute)]
        return names

    def specs_in(self, name: str) -> list[str]:
        """Return the ATTRIBUTE=CLASS strings in a name such as MODEL:tone=formal,sentiment=positive, whatever MODEL is.

        Steering starts at the first part that has "=" or is an offered attribute or class. So a slip such as
        MODEL:formal is refused later on, and a tag such as llama3.2:latest asks for nothing.
        """
        our_names = "|".join(map(re.escape, [self.name, self.name.rpartition("/")[2]]))  # these may hold : or =
        model, *parts = re.sub(rf"^(?:{our_names})(?=:|$)", "", name, flags=re.IGNORECASE).split(":")
        attributes = self.catalogue.attributes
        offered = {fold(word) for key in attributes for word in (key, *attributes[key].classes)}

        def is_tag(part: str) -> bool:
            return "=" not in part and offered.isdisjoint(map(fold, re.split("[,@]", part)))

        steering = name if "=" in model else ":".join(dropwhile(is_tag, parts))
        return re.split(r",(?=[^,=]+=)", steering) if steering else []

    @property
    def shared_keywords(self) -> dict[str, Any]:
        """The operator's keywords that suit every task."""
        return {name: value for name, value in self.keywords.items() if name not in (*LENGTH_SETTINGS, "critic")}

    @property
    def load(self) -> int:
        """The number of outputs still wanted."""
        return sum(order.waiting for order in self._orders)

    async def generate(
        self, calls: Sequence[tuple[Any, Any]], samples: int = 1, style: str | None = None, **keywords: Any
    ) -> Order:
        """Start to write for each (prompt, steering), or refuse them all. A steering of None turns `style` off too."""
        has_schema = keywords.get("schema") is not None
        unsuited = (*FREE_TEXT_SETTINGS, "max_new_tokens") if has_schema else ()
        from_operator = {name: value for name, value in self.keywords.items() if name not in unsuited}
        keywords = from_operator | {name: value for name, value in keywords.items() if value is not None}
        keywords |= self._growing_canvas(keywords.get("max_new_tokens", 0)) | {"samples": samples}

        def start(prompt: Any, steer: Any) -> tuple[Stream, list[Event]]:
            stream = self.model.stream([prompt], steer=steer, style=None if steer is None else style, **keywords)
            # A sample's first event needs no forward pass. Check each as it comes, since each encodes the prompt.
            return stream, [_within_limits(event, has_schema) for event in islice(stream, samples)]

        order = self._new_order("generate", len(calls) * samples)
        for stream, first_events in await order.call(lambda: [start(*call) for call in calls]):
            order.read(stream, first_events)
        return order

    async def rewrite(self, texts: Sequence[str], **keywords: Any) -> Order:
        """Start to rewrite, once the models are loaded. A text that fails has an `error`, and the rest finish."""
        self.check_lengths(texts)
        keywords = self.shared_keywords | self.helpers | keywords
        order = self._new_order("rewrite", len(texts))
        order.read(await order.call(lambda: self.model.stream(texts, task="rewrite", **keywords)))
        return order

    async def compare(
        self, text: str, steer: Sequence[Steering], watch: Callable[[str, Event], None], **keywords: Any
    ) -> Comparison:
        """Write one text under each steering, and one unsteered. `watch` is called in the event loop."""
        keywords = self.shared_keywords | keywords
        loop = asyncio.get_running_loop()

        def post(label: str, event: Event) -> None:
            self.metrics.count("compare", event)
            loop.call_soon_threadsafe(watch, label, event)

        with closing(self._new_order("compare", len(steer) + 1)) as order:
            return await order.call(lambda: self.model.compare(text, steer=steer, watch=post, **keywords))

    async def check(self, texts: Sequence[str], **keywords: Any) -> list[Any]:
        self.check_lengths([*texts, *listed(keywords.get("sources"))])
        keywords = self.helpers | keywords
        with closing(self._new_order("check", len(texts))) as order:
            return await order.call(lambda: self.model.check(texts, **keywords))

    def check_lengths(self, texts: Sequence[str]) -> None:
        if any(len(text) > MAX_REWRITE_CHARACTERS for text in texts):
            raise InputError(f"This server takes texts of at most {MAX_REWRITE_CHARACTERS:,} characters.")

    def explain(self, error: Exception) -> tuple[int, str]:
        """Return the status and the message that a client gets for an error."""
        if isinstance(error, HTTPException):
            return error.status_code, error.detail
        if isinstance(error, InputError):
            return 502 if isinstance(error, EndpointError) else 400, str(error).replace(self.model.name, self.name)
        _log.error("A request failed.", exc_info=error)
        return 500, "The server failed. Its log says why."

    def give_up(self) -> None:
        """Tell each client that is still waiting that no answer will come."""
        for order in self._orders:
            order.fail(HTTPException(503, _SHUTTING_DOWN))

    def close(self, seconds: float) -> None:
        """Cancel all work, and wait so long for its threads. One that waits for an endpoint is left behind."""
        deadline = time.monotonic() + seconds
        for order in self._orders:
            order.close()
        for thread in chain.from_iterable(order.threads for order in self._orders):
            thread.join(deadline - time.monotonic())

    def _growing_canvas(self, max_tokens: int) -> dict[str, int]:
        """Return the settings that make `max_tokens` a cap for a model that reads all of its masks in every pass.

        It then sees as many masks as it usually does, and more appear as it writes.
        """
        usual = self.model.settings(GenerateOptions(**self.keywords))
        if not usual.whole_canvas or max_tokens <= usual.max_new_tokens:
            return {}
        block_size = usual.block_size or usual.max_new_tokens
        return {"block_size": block_size, "lookahead": max(0, usual.max_new_tokens - block_size)}

    def _new_order(self, task: str, outputs: int) -> Order:
        """Add an order to the queue, unless that is full or closed."""
        if self.is_draining:
            raise HTTPException(503, _SHUTTING_DOWN)
        if self.load + outputs > MAX_WAITING:
            raise HTTPException(429, f"The server has its limit of {MAX_WAITING} outputs waiting. Try again soon.")
        order = Order(task, outputs, self.metrics)
        self._orders = [earlier for earlier in self._orders if earlier.is_running] + [order]
        return order


def _within_limits(event: Event, has_schema: bool) -> Event:
    """Return an output's first event, unless it failed or its prompt or canvas is too long."""
    raise_failure(event)
    if event.prompt_tokens > MAX_PROMPT_TOKENS:
        raise InputError(f"This server reads prompts of at most {MAX_PROMPT_TOKENS:,} tokens.")
    if has_schema and len(event.tokens) > MAX_NEW_TOKENS:
        raise InputError(f"This schema may need over {MAX_NEW_TOKENS:,} tokens. Give max_tokens to try with fewer.")
    return event
