"""The one thread that runs the model. Whatever is waiting when it falls free goes into shared batches."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dlmsteer.diffusion.jobs import Job
from dlmsteer.errors import InputError
from dlmsteer.tasks.base import Task
from dlmsteer.tasks.generation import Generation
from dlmsteer.tasks.results import Request, Result
from dlmsteer.tasks.running import Draft

MAX_WAITING = 256  # outputs that are queued or being written
_GATHERING = 0.02  # seconds for which a first request waits for company
_log = logging.getLogger(__name__)


class BusyError(Exception):
    """The queue is full."""


class Update(NamedTuple):
    """A ticket's news. The last one has a `result`, or else the `error` that ended it."""

    ticket: "Ticket"
    draft: Draft
    result: Result | None = None
    error: Exception | None = None

    @property
    def is_last(self) -> bool:
        return self.result is not None or self.error is not None


@dataclass(eq=False)
class Ticket:
    """One output to make. `notify` is called on the engine's thread. Any thread may set `cancelled`."""

    task: Task
    request: Request
    notify: Callable[[Update], None]
    cancelled: bool = False
    job: Job | None = field(init=False, default=None)  # only a plain generation has one, and can share a batch

    def __post_init__(self) -> None:
        if isinstance(self.task, Generation):
            self.job = self.task.job(self.request)  # so a bad request is refused before it meets a batch


class _CancelledError(Exception):
    pass


class Engine:
    def __init__(self) -> None:
        self._queue: deque[Ticket] = deque()
        self._taken: list[Ticket] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="dlmsteer engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """The number of outputs still wanted."""
        with self._changed:
            return sum(not ticket.cancelled for ticket in (*self._queue, *self._taken))

    def submit(self, tickets: Sequence[Ticket]) -> None:
        with self._changed:
            if self.load + len(tickets) > MAX_WAITING:
                raise BusyError(f"The server has its limit of {MAX_WAITING} outputs waiting. Try again soon.")
            self._queue = deque(ticket for ticket in (*self._queue, *tickets) if not ticket.cancelled)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for ticket in (*self._queue, *self._taken):
                ticket.cancelled = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return
            time.sleep(_GATHERING)
            with self._changed:  # the oldest ticket, and all that can run beside it
                first = self._queue[0] if self._queue else None
                self._taken = [each for each in self._queue if first and (each is first or _share(first, each))]
                self._queue = deque(each for each in self._queue if each not in self._taken)
            self._attempt(self._taken.copy())
            self._taken = []

    def _attempt(self, tickets: list[Ticket]) -> None:
        """If a batch fails, each of its tickets runs alone, so that only the one at fault fails."""
        tickets = [ticket for ticket in tickets if not ticket.cancelled]
        try:
            if tickets:
                self._write(tickets) if tickets[0].job else self._run_alone(tickets[0])
        except _CancelledError:
            pass
        except Exception as error:
            if len(tickets) > 1:
                for ticket in tickets:
                    self._attempt([ticket])
                return
            if not isinstance(error, InputError):
                _log.exception("A request failed.")
            self._finish(Update(tickets[0], [], error=error))

    def _write(self, tickets: Sequence[Ticket]) -> None:
        def enough(number: int, draft: Draft) -> bool:
            tickets[number].notify(Update(tickets[number], draft))
            return tickets[number].cancelled

        jobs = [ticket.job for ticket in tickets if ticket.job]
        for number, outcome in tickets[0].task.runner.run(jobs, enough):
            ticket = tickets[number]
            assert isinstance(ticket.task, Generation)
            self._finish(Update(ticket, outcome.draft, ticket.task.result(ticket.request, jobs[number], outcome)))

    def _run_alone(self, ticket: Ticket) -> None:
        def check(_draft: object) -> None:
            if ticket.cancelled:
                raise _CancelledError

        ticket.task.runner = replace(ticket.task.runner, watch=check)
        [result] = ticket.task.run([ticket.request])
        self._finish(Update(ticket, [], result))

    def _finish(self, update: Update) -> None:
        wanted, update.ticket.cancelled = not update.ticket.cancelled, True  # which frees its slot
        if wanted:
            update.ticket.notify(update)


def _share(first: Ticket, other: Ticket) -> bool:
    return bool(first.job and other.job and first.job.sampling == other.job.sampling)
