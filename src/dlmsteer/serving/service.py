"""A model and its attributes, as the API and the playground both use them."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from dlmsteer import Event, InputError, Model, Result
from dlmsteer.config.groups import LENGTH_SETTINGS
from dlmsteer.serving.catalogue import Catalogue

MAX_NEW_TOKENS, MAX_PROMPT_TOKENS, MAX_REWRITE_CHARACTERS = 1024, 2048, 5000
MAX_WAITING = 256  # outputs that are queued or being written
_log = logging.getLogger(__name__)


class BusyError(Exception):
    """The queue is full."""


@dataclass
class Service:
    """Call its methods in the event loop."""

    model: Model
    catalogue: Catalogue
    keywords: dict[str, Any] = field(default_factory=dict)  # the operator's, for every request
    helpers: dict[str, str | None] = field(default_factory=dict)  # the drafter and verifier of rewrites
    _orders: list["Order"] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.model.generate([], **self.keywords)  # a mistake in them shows now, and not in every request

    @property
    def name(self) -> str:
        """Clients learn no path."""
        return Path(self.model.name).resolve().name if Path(self.model.name).is_dir() else self.model.name

    @property
    def load(self) -> int:
        """The number of outputs still wanted."""
        return sum(order.waiting for order in self._orders)

    def generate(self, calls: Sequence[tuple[Any, Any]], samples: int = 1, **keywords: Any) -> "Order":
        """Start to write for each pair of prompt and steering, or refuse them all."""
        self._check_room(len(calls) * samples)
        keywords = self.keywords | {name: value for name, value in keywords.items() if value is not None}
        streams = [self.model.stream([prompt], steer=steer, samples=samples, **keywords) for prompt, steer in calls]
        first_events = [event for stream in streams for event in islice(stream, samples)]  # these need no model work
        for event in first_events:
            _raise_failure(event)
            if event.prompt_tokens > MAX_PROMPT_TOKENS:
                raise InputError(f"This server reads prompts of at most {MAX_PROMPT_TOKENS:,} tokens.")
        return self._start(Order(streams, len(first_events), first_events))

    async def rewrite(self, text: str, **keywords: Any) -> Result:
        if len(text) > MAX_REWRITE_CHARACTERS:
            raise InputError(f"This server rewrites at most {MAX_REWRITE_CHARACTERS:,} characters at once.")
        self._check_room(1)
        shared = {name: value for name, value in self.keywords.items() if name not in (*LENGTH_SETTINGS, "critic")}
        order = self._start(Order([self.model.stream(text, task="rewrite", **shared | self.helpers | keywords)], 1))
        [result] = [event.result async for _, event in order.follow() if event.result]
        return result

    def close(self) -> None:
        for order in self._orders:
            order.cancel()
        for order in self._orders:
            order.join()

    def _check_room(self, outputs: int) -> None:
        if self.load + outputs > MAX_WAITING:
            raise BusyError(f"The server has its limit of {MAX_WAITING} outputs waiting. Try again soon.")

    def _start(self, order: "Order") -> "Order":
        self._orders = [each for each in self._orders if each.is_running] + [order]
        order.start()
        return order


class Order:
    """One client's streams. A thread reads each, and hands its events to the event loop."""

    def __init__(self, streams: Sequence[Any], outputs: int, first_events: Sequence[Event] = ()) -> None:
        self.waiting, self.first_events = outputs, first_events
        self._streams, self._loop = streams, asyncio.get_running_loop()
        self._news: asyncio.Queue[tuple[int, Event | Exception]] = asyncio.Queue()
        self._threads = [threading.Thread(target=self._read, args=[number]) for number in range(len(streams))]

    @property
    def is_running(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def cancel(self) -> None:
        self.waiting = 0
        for stream in self._streams:
            stream.close()

    async def follow(self) -> AsyncGenerator[tuple[int, Event]]:
        """Yield each event with its stream's number, and raise the first failure. Leaving early cancels the rest."""
        try:
            while self.waiting:
                number, news = await self._news.get()
                if isinstance(news, Exception):
                    raise news
                _raise_failure(news)
                if news.result:
                    self.waiting -= 1
                yield number, news
        finally:
            self.cancel()

    def _read(self, number: int) -> None:
        try:
            for event in self._streams[number]:
                self._post(number, event)
        except Exception as error:
            self._post(number, error)

    def _post(self, number: int, news: Event | Exception) -> None:
        with suppress(RuntimeError):  # the server is shutting down
            self._loop.call_soon_threadsafe(self._news.put_nowait, (number, news))


def _raise_failure(event: Event) -> None:
    if event.result and event.result.error:
        raise InputError(event.result.error)
