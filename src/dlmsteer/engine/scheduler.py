"""Picks the rows of each step from all callers' rows, so that a short call never waits for a long one to end.

There is no engine thread. A caller that has nothing to read takes the next step, for every caller, unless another
thread is already taking one.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import torch

from dlmsteer.cancelling import stop_if_cancelled
from dlmsteer.engine.row import Step, Work, grouped
from dlmsteer.engine.updates import Update
from dlmsteer.errors import InputError, is_out_of_memory

R = TypeVar("R", bound=Work)

_STEP_TOKENS = 4096  # the most that one step computes
_ALL_TOKENS = 8192  # the most that all started rows hold, unless the device has room for more
# Sharing is by start-time fair queuing, counted in tokens computed.
_PASS_TOKENS = 16  # what a pass costs before it has computed any: the time to read the weights
_SLACK = 48  # how far a caller may run ahead of its share in order to join a step


class CancelledError(Exception):
    """The caller's work was cancelled from another thread."""


@dataclass(eq=False)
class _Caller(Generic[R]):
    waiting: Iterator[R]
    until: Callable[[R, Update], bool]
    batch_size: int | None
    cancelled: threading.Event
    served: int  # on the scheduler's clock
    started: list[R] = field(default_factory=list)
    upcoming: R | None = None
    updates: deque[tuple[R, Update]] = field(default_factory=deque)
    failure: Exception | None = None

    @property
    def is_wanted(self) -> bool:
        return self.failure is None and not self.cancelled.is_set()


class Scheduler:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._callers: list[_Caller] = []
        self._stepping = False
        self._clock = 0
        self._most_rows: int | None = None  # set when the device runs out of memory

    def run(
        self,
        rows: Iterable[R],
        *,
        until: Callable[[R, Update], bool] = lambda row, update: False,
        batch_size: int | None = None,
        cancelled: threading.Event | None = None,
    ) -> Iterator[tuple[R, Update]]:
        """Yield an update for each step of each row. Rows start in order, as there is room for them.

        A row leaves when it is done, or when `until` says so. It can then be forked, or run further.
        """
        waiting = iter(rows)
        with self._changed:
            caller = _Caller(waiting, until, batch_size, cancelled or threading.Event(), self._clock)
            caller.upcoming = next(waiting, None)
            self._callers.append(caller)
        try:
            while news := self._next_update(caller):
                yield news
        finally:
            with self._changed:
                self._callers.remove(caller)
                if not self._callers:
                    self._most_rows = None
                self._changed.notify_all()

    def cancel(self, cancelled: threading.Event) -> None:
        """Make every `run` that was given this event raise `CancelledError`. Any thread may call this."""
        with self._changed:
            cancelled.set()
            self._changed.notify_all()

    def _next_update(self, caller: _Caller[R]) -> tuple[R, Update] | None:
        while True:
            stop_if_cancelled()
            with self._changed:
                if caller.cancelled.is_set():
                    raise CancelledError
                if caller.updates:
                    return caller.updates.popleft()
                if caller.failure:
                    raise caller.failure
                if not (caller.started or caller.upcoming):
                    return None
                if self._stepping:
                    self._changed.wait()
                    continue
                picked, self._stepping = self._pick(), True
            try:
                for rows in grouped(list(picked), lambda row: (row.stepper, row.backbone)):
                    self._step(rows, picked)
            finally:
                with self._changed:
                    self._stepping = False
                    self._changed.notify_all()

    def _pick(self) -> dict[Work, _Caller]:
        """Serve the caller that would be least served after its step, with all that are nearly so or cost little."""
        callers = sorted((each for each in self._callers if each.is_wanted), key=lambda caller: caller.served)
        offers = {caller: rows for caller in callers if (rows := self._offer(caller))}
        costs = {caller: sum(row.cost for row in rows) for caller, rows in offers.items()}
        finishes = {caller: caller.served + _PASS_TOKENS + costs[caller] for caller in offers}
        first = min(offers, key=finishes.__getitem__)
        self._clock, limit = max(self._clock, first.served), finishes[first] + _SLACK
        picked: dict[Work, _Caller] = {}
        total = 0
        for caller in sorted(offers, key=finishes.__getitem__):
            fits = total + costs[caller] <= _STEP_TOKENS
            if caller is first or (fits and (finishes[caller] <= limit or costs[caller] <= _SLACK)):
                caller.served = max(caller.served, min(finishes[caller], limit))
                picked |= dict.fromkeys(offers[caller], caller)
                total += costs[caller]
        return dict(list(picked.items())[: self._most_rows])

    def _offer(self, caller: _Caller) -> list[Work]:
        """Return the rows that the caller would put into a step: its oldest, and new ones while there is room."""
        rows: list[Work] = []
        cost = 0
        while not rows or caller.batch_size or cost < rows[0].backbone.step_tokens:
            if len(rows) == len(caller.started) and not self._start_row(caller):
                break
            rows.append(caller.started[len(rows)])
            cost += rows[-1].cost
        return rows

    def _start_row(self, caller: _Caller) -> bool:
        if (row := caller.upcoming) is None:
            return False
        everyones = [each for other in self._callers if other.is_wanted for each in other.started]
        if caller.batch_size:
            has_room = len(everyones) < caller.batch_size
        else:
            own, held = (row.held + sum(each.held for each in rows) for rows in (caller.started, everyones))
            within_share = own <= row.backbone.held_tokens or not caller.started
            has_room = not everyones or (held <= max(_ALL_TOKENS, 2 * row.backbone.held_tokens) and within_share)
        if has_room:
            caller.started.append(row)
            caller.upcoming = next(caller.waiting, None)
        return has_room

    def _step(self, rows: Sequence[Work], callers: dict[Work, _Caller]) -> None:
        """If a shared pass fails, each of its rows is tried alone, so that only the one at fault fails."""
        try:
            with torch.no_grad():
                steps = rows[0].stepper(rows)
        except Exception as error:
            if len(rows) > 1 and is_out_of_memory(error):
                self._most_rows = len(rows) // 2
            elif len(rows) > 1:
                for row in rows:
                    if callers[row].is_wanted:
                        self._step([row], callers)
            elif isinstance(error, InputError):
                self._deliver(rows[0], Step(error=str(error)), callers[rows[0]])
            else:
                callers[rows[0]].failure = error
            return
        for row in rows:
            if row in steps:
                self._deliver(row, steps[row], callers[row])

    def _deliver(self, row: Work, step: Step, caller: _Caller) -> None:
        try:
            update = row.apply(step)
            if not update.done and caller.until(row, update):
                update = replace(update, done=True)
        except Exception as error:  # it belongs to this caller, and not to the thread that is stepping
            caller.failure = error
            return
        with self._changed:
            caller.updates.append((row, update))
            if update.done:
                caller.started.remove(row)
