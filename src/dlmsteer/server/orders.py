"""One client's work, between the threads that call the model and the event loop, and what /metrics reports of it."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from dlmsteer import Event, InputError, Result, Stream
from dlmsteer.errors import cancellation

T = TypeVar("T")
_BUCKET_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The server's Prometheus metrics."""

    def __init__(self, waiting: Callable[[], int]) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self.last_progress = -math.inf  # when the model last wrote something, if nothing has failed since
        seconds = partial(Histogram, labelnames=["task"], buckets=_BUCKET_SECONDS, registry=registry)
        Gauge("dlmsteer_outputs_waiting", "Outputs queued or being written.", registry=registry).set_function(waiting)
        self.first_text_seconds = seconds("dlmsteer_first_text_seconds", "From a request to its first text.")
        self.request_seconds = seconds("dlmsteer_request_seconds", "From a request to its last output.")
        self._outputs = Counter("dlmsteer_outputs", "Finished outputs.", ["task", "outcome"], registry=registry)
        self._prompts = Counter("dlmsteer_prompt_tokens", "Tokens in the prompts of completions.", registry=registry)
        self._completions = Counter("dlmsteer_completion_tokens", "Tokens in completions.", registry=registry)

    def count(self, task: str, event: Event) -> None:
        if event.commits:
            self.last_progress = time.monotonic()
        if event.result:
            self._outputs.labels(task, event.result.rewrite_status or event.result.finish_reason).inc()
            self._prompts.inc(event.prompt_tokens if event.sample == 0 else 0)  # samples share one prompt
            self._completions.inc(event.completion_tokens)

    def count_failure(self, task: str) -> None:
        self._outputs.labels(task, "error").inc()
        self.last_progress = -math.inf


class Order:
    """The outputs that one request asked for. Threads call the model, and post its events to the event loop.

    The threads are daemons, so that one which waits for an endpoint cannot keep the process alive.
    """

    def __init__(self, task: str, outputs: int, metrics: Metrics) -> None:
        self.waiting = outputs  # how many are not yet finished
        self.first_events: list[Event] = []
        self.threads: list[threading.Thread] = []
        self._task = task
        self._metrics = metrics
        self._streams: list[Stream] = []
        self._cancelled = threading.Event()
        self._began = time.monotonic()
        self._queue: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()  # a stream's number, and what it gave

    @property
    def is_running(self) -> bool:
        return bool(self.waiting) or any(thread.is_alive() for thread in self.threads)

    async def call(self, function: Callable[[], T]) -> T:
        """Run a function in a thread, since it may load models. If it fails or the client leaves, cancel the order."""
        self._start(lambda: [function()])
        try:
            _, outcome = await self._queue.get()
            if isinstance(outcome, Exception):
                raise outcome
        except BaseException:
            self.close()
            raise
        return outcome

    def read(self, stream: Stream, first_events: Sequence[Event] = ()) -> None:
        """Read a stream in a thread, for `follow`. Its `first_events` have been taken from it already."""
        self._start(lambda: chain(first_events, stream), len(self._streams))
        self._streams.append(stream)
        self.first_events += first_events

    def close(self) -> None:
        """Cancel the work that is left."""
        self.waiting = 0
        self._cancelled.set()
        for stream in self._streams:
            stream.close()

    def fail(self, error: Exception) -> None:
        """Make `call` or `follow` raise this."""
        self._queue.put_nowait((0, error))

    async def follow(self) -> AsyncGenerator[tuple[int, Event]]:
        """Yield each event with its stream's number. Leaving early cancels the rest."""
        has_text = False
        try:
            while self.waiting:
                number, event = await self._queue.get()
                if isinstance(event, Exception):
                    self._metrics.count_failure(self._task)
                    raise event
                if not has_text and (event.text or event.result):
                    has_text = True
                    self._metrics.first_text_seconds.labels(self._task).observe(time.monotonic() - self._began)
                self._metrics.count(self._task, event)
                if event.result:
                    self.waiting -= 1
                    if not self.waiting:
                        self._metrics.request_seconds.labels(self._task).observe(time.monotonic() - self._began)
                yield number, event
        finally:
            self.close()

    async def results(self) -> list[Result]:
        results = [event.result async for _, event in self.follow() if event.result]
        return sorted(results, key=lambda result: result.index)

    def _start(self, work: Callable[[], Iterable[Any]], number: int = 0) -> None:
        """Start a thread that posts to the queue each item of `work()`, or its exception."""
        loop = asyncio.get_running_loop()

        def post(item: Any) -> None:
            with suppress(RuntimeError):  # the server is shutting down
                loop.call_soon_threadsafe(self._queue.put_nowait, (number, item))

        def run() -> None:
            cancellation.set(self._cancelled)
            try:
                for item in work():
                    post(item)
            except Exception as error:
                post(error)

        self.threads.append(threading.Thread(target=copy_context().run, args=[run], daemon=True))
        self.threads[-1].start()


def raise_failure(event: Event) -> None:
    if event.result and event.result.error:
        raise InputError(event.result.error)
