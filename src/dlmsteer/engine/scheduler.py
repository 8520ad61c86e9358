"""Continuous batching: each step takes sequences from all callers, so a short call never waits for a long one.

There is no engine thread. A caller that has nothing to read takes the next step, for every caller, unless another
thread is already taking one.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from dlmsteer.engine.jobs import Update
from dlmsteer.engine.sequence import Schedulable, Step, grouped
from dlmsteer.errors import InputError, is_out_of_memory, stop_if_cancelled

_STEP_TOKENS = 4096  # the most that one step computes
_MAX_CACHED_TOKENS = 8192  # in the KV caches of all started sequences, unless the device has room for more
# Sharing is by start-time fair queuing, counted in tokens computed.
_PASS_TOKENS = 16  # what a pass costs before it has computed any: the time to read the weights
_SLACK = 48  # how far a caller may run ahead of its share in order to join a step

Until = Callable[[int, Update], bool]  # says whether the sequence of that number should end early


@dataclass(eq=False)
class _Caller:
    """One call of `Scheduler.run`."""

    waiting: Iterator[Schedulable]  # built only when they are due
    until: Until | None
    batch_size: int | None
    cancelled: threading.Event
    served: int  # the tokens computed for it. It starts at the scheduler's clock, so that a newcomer has no credit
    started: list[Schedulable] = field(default_factory=list)
    upcoming: Schedulable | None = None  # the next to start, which has been taken from `waiting`
    updates: deque[tuple[int, Update]] = field(default_factory=deque)  # that it has yet to read
    failure: Exception | None = None

    @property
    def is_active(self) -> bool:
        return self.failure is None and not self.cancelled.is_set()


class Scheduler:
    """Runs the sequences of any number of threads in shared steps."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._callers: list[_Caller] = []
        self._stepping = False
        self._clock = 0  # fair queuing's virtual time: the `served` of the caller that last went first
        self._max_sequences: int | None = None  # set when the device runs out of memory

    def run(
        self,
        sequences: Iterable[Schedulable],
        *,
        until: Until | None = None,
        batch_size: int | None = None,
        cancelled: threading.Event | None = None,
    ) -> Iterator[tuple[int, Update]]:
        """Yield a sequence's number and its update for each of its steps.

        Sequences start in order, as there is room for them. One that ends is dropped, which frees its KV cache.
        The caller sets each `number`. `until` ends one sequence early, and `batch_size` limits those that are running.
        """
        waiting = iter(sequences)
        with self._changed:
            caller = _Caller(waiting, until, batch_size, cancelled or threading.Event(), self._clock)
            caller.upcoming = next(waiting, None)
            self._callers.append(caller)
        try:
            while self._has_more(caller):
                if caller.updates:
                    yield caller.updates.popleft()
                    continue
                with self._turn(caller) as picked:
                    for batch in grouped(list(picked), lambda sequence: (sequence.stepper, sequence.backbone)):
                        self._step(batch, picked)
        finally:
            with self._changed:
                self._callers.remove(caller)
                if not self._callers:
                    self._max_sequences = None
                self._changed.notify_all()

    def cancel(self, cancelled: threading.Event) -> None:
        """Make every `run` that was given this event raise `CancelledError`. Any thread may call this."""
        with self._changed:
            cancelled.set()
            self._changed.notify_all()

    def _has_more(self, caller: _Caller) -> bool:
        """Say whether the caller has updates to read or to wait for. Its failure is raised once it has read all."""
        stop_if_cancelled()
        with self._changed:
            if caller.cancelled.is_set():
                raise CancelledError
            if caller.updates:
                return True
            if caller.failure:
                raise caller.failure
            return bool(caller.started or caller.upcoming)

    @contextmanager
    def _turn(self, caller: _Caller) -> Iterator[dict[Schedulable, _Caller]]:
        """Give this thread the sequences of the next step. If another is stepping, wait for news and give it none."""
        picked = {}
        with self._changed:
            has_news = caller.updates or not caller.is_active
            if self._stepping and not has_news:
                self._changed.wait()
            elif not has_news:
                picked = self._pick()
                self._stepping = True
        try:
            yield picked
        finally:
            if picked:
                with self._changed:
                    self._stepping = False
                    self._changed.notify_all()

    def _pick(self) -> dict[Schedulable, _Caller]:
        """Choose the sequences of the next step, each with its caller.

        The caller that would be least served after its step goes first. Others join if they are at most `_SLACK`
        tokens ahead of it, or cost no more than that.
        """
        callers = sorted((caller for caller in self._callers if caller.is_active), key=lambda caller: caller.served)
        offers = {caller: self._offer(caller) for caller in callers}
        costs = {caller: sum(sequence.cost for sequence in offer) for caller, offer in offers.items() if offer}
        # Where each would stand on the clock after its step: its finish tag.
        finishes = {caller: caller.served + _PASS_TOKENS + cost for caller, cost in costs.items()}
        first = min(finishes, key=finishes.__getitem__)
        self._clock = max(self._clock, first.served)
        limit = finishes[first] + _SLACK
        picked: dict[Schedulable, _Caller] = {}
        total = 0
        for caller in sorted(finishes, key=finishes.__getitem__):
            fits = total + costs[caller] <= _STEP_TOKENS
            is_fair = finishes[caller] <= limit or costs[caller] <= _SLACK
            if caller is first or (fits and is_fair):
                caller.served = max(caller.served, min(finishes[caller], limit))
                picked |= dict.fromkeys(offers[caller], caller)
                total += costs[caller]
        return dict(list(picked.items())[: self._max_sequences])

    def _offer(self, caller: _Caller) -> list[Schedulable]:
        """Return the sequences that the caller would put into a step: its oldest, and new ones while there is room."""
        sequences: list[Schedulable] = []
        cost = 0
        while len(sequences) < len(caller.started) or self._start_sequence(caller):
            sequence = caller.started[len(sequences)]
            sequences.append(sequence)
            cost += sequence.cost
            if not caller.batch_size and cost >= sequence.backbone.step_tokens:
                break
        return sequences

    def _start_sequence(self, caller: _Caller) -> bool:
        """Start the caller's next sequence if there is room for its KV cache, and say whether it did."""
        sequence = caller.upcoming
        if sequence is None:
            return False
        running = [started for other in self._callers if other.is_active for started in other.started]
        if caller.batch_size:
            has_room = len(running) < caller.batch_size
        else:
            share = sequence.backbone.held_tokens  # of the KV cache, for one caller
            held_by_caller = sum(other.cached_tokens for other in [sequence, *caller.started])
            held_by_all = sum(other.cached_tokens for other in [sequence, *running])
            within_share = held_by_caller <= share or not caller.started
            has_room = not running or (held_by_all <= max(_MAX_CACHED_TOKENS, 2 * share) and within_share)
        if has_room:
            caller.started.append(sequence)
            caller.upcoming = next(caller.waiting, None)
        return has_room

    def _step(self, sequences: Sequence[Schedulable], callers: dict[Schedulable, _Caller]) -> None:
        """Take one step. With too little memory, halve the next; after other errors, try each sequence alone."""
        try:
            with torch.no_grad():
                steps = sequences[0].stepper(sequences)
        except Exception as error:
            if len(sequences) > 1 and is_out_of_memory(error):
                self._max_sequences = len(sequences) // 2
            elif len(sequences) > 1:
                for sequence in sequences:
                    if callers[sequence].is_active:
                        self._step([sequence], callers)
            elif isinstance(error, InputError):
                self._deliver(sequences[0], Step(error=str(error)), callers[sequences[0]])
            else:
                callers[sequences[0]].failure = error
            return
        for sequence in sequences:
            if sequence in steps:
                self._deliver(sequence, steps[sequence], callers[sequence])

    def _deliver(self, sequence: Schedulable, step: Step, caller: _Caller) -> None:
        """Apply a step to its sequence, and queue the update for the caller."""
        try:
            update = sequence.apply(step)
            if not update.done and caller.until and caller.until(sequence.number, update):
                update = replace(update, done=True)
        except Exception as error:  # it belongs to this caller, and not to the thread that is stepping
            caller.failure = error
            return
        with self._changed:
            caller.updates.append((sequence.number, update))
            if update.done:
                caller.started.remove(sequence)
