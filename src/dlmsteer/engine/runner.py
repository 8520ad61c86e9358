"""The entry to the engine for one call: it binds steering, turns jobs into sequences, and runs them."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from torch import Tensor

from dlmsteer.engine.causal import BlockCausalSequence, SeededSequence
from dlmsteer.engine.jobs import Canvas, Job
from dlmsteer.engine.masked import MaskedSequence
from dlmsteer.engine.masked_simplex import MaskedSimplexSequence
from dlmsteer.engine.probe import Blanks, Probe, ProbeSequence
from dlmsteer.engine.revision import RevisingSequence
from dlmsteer.engine.scheduler import Scheduler
from dlmsteer.engine.sequence import Schedulable, SequenceState
from dlmsteer.engine.simplex import SimplexSequence
from dlmsteer.engine.structured import structured_sequence
from dlmsteer.engine.uniform import UniformSequence
from dlmsteer.engine.updates import Update
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.options.settings import Config
from dlmsteer.steering.base import Steering
from dlmsteer.steering.combined import Controls, bind_all

T = TypeVar("T")

_SEQUENCES: dict[str, Callable[..., SequenceState]] = {
    "masked": MaskedSequence,
    "simplex": SimplexSequence,
    "uniform": UniformSequence,
}
_WINDOW_SEQUENCES = 64


@dataclass(frozen=True)
class Runner:
    backbone: Backbone
    scheduler: Scheduler = field(default_factory=Scheduler)
    batch_size: int | None = None  # None: by a budget of tokens
    trace: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)
    _bound: dict[object, Controls] = field(default_factory=dict, init=False)

    def bind(self, steering: Sequence[Steering], config: Config) -> Controls:
        """Bind steering to the model once, however many sequences share the steering."""
        key = (*steering, config)
        if key not in self._bound:
            self._bound[key] = bind_all(steering, self.backbone, config)
        return self._bound[key]

    def windows(self, items: Iterable[T], batches: int) -> Iterator[list[T]]:
        """Cut a long input into lists of about so many batches, so that memory stays bounded."""
        iterator = iter(items)
        while window := list(islice(iterator, (self.batch_size or _WINDOW_SEQUENCES) * batches)):
            yield window

    def check_fit(self, canvas: Canvas) -> None:
        if len(canvas.tokens) > self.backbone.window:
            raise InputError(
                f"The prompt and output need {len(canvas.tokens):,} tokens, but the model's window holds "
                f"{self.backbone.window:,}. Shorten the prompt, or ask for fewer new tokens."
            )

    def sequence(self, job: Job) -> SequenceState:
        """Start a job, under the process that its model and settings call for."""
        if job.cursor:
            return structured_sequence(self.backbone, job)
        if self.backbone.block:
            return (SeededSequence if self.backbone.is_seeded else BlockCausalSequence)(self.backbone, job)
        if job.config.simplex and self.backbone.process == "masked":
            return MaskedSimplexSequence(self.backbone, job, frames=self.trace)
        kind = RevisingSequence if job.config.revisions else _SEQUENCES[self.backbone.process]
        return kind(self.backbone, job, frames=self.trace)

    def run(
        self, jobs: Sequence[Job], until: Callable[[int, Update], bool] = lambda number, update: False
    ) -> Iterator[tuple[int, Update]]:
        """Yield each step's update with its job's number. A job ends early when `until` says so."""
        lengths = [len(job.canvas.tokens) for job in jobs]
        return self._run(lengths, lambda number: self.sequence(jobs[number]), until)

    def advance(
        self,
        sequences: Sequence[SequenceState],
        until: Callable[[SequenceState, Update], bool] = lambda sequence, update: False,
    ) -> Iterator[tuple[SequenceState, Update]]:
        """Run sequences that the caller holds, and may fork afterwards."""
        return self.scheduler.run(sequences, until=until, batch_size=self.batch_size, cancelled=self.cancelled)

    def ask(self, probes: Sequence[Probe]) -> Iterator[tuple[int, Tensor]]:
        """Yield each probe's number with its log-probabilities [vocab], in no fixed order."""
        blanks = [probe.blanks(self.backbone) for probe in probes]
        return ((number, log_probs[0]) for number, log_probs in self.fill(blanks))

    def fill(self, asked: Sequence[Blanks]) -> Iterator[tuple[int, Tensor]]:
        """Yield each input's number with its log-probabilities [positions, vocab], in no fixed order."""
        probes = {number: ProbeSequence(self.backbone, blanks) for number, blanks in enumerate(asked)}
        for number, update in self._run([len(blanks.tokens) for blanks in asked], probes.__getitem__, lambda *_: False):
            if update.error:
                raise InputError(update.error)
            yield number, probes.pop(number).answer

    def cancel(self) -> None:
        self.scheduler.cancel(self.cancelled)

    def _run(
        self, lengths: Sequence[int], make: Callable[[int], Schedulable], until: Callable[[int, Update], bool]
    ) -> Iterator[tuple[int, Update]]:
        """Run the sequences that `make` builds from their numbers, shortest first.

        Each is built when it is due and dropped when it ends, which frees its KV cache.
        """
        numbers: dict[Schedulable, int] = {}

        def sequences() -> Iterator[Schedulable]:
            for number in sorted(range(len(lengths)), key=lengths.__getitem__):
                sequence = make(number)
                numbers[sequence] = number
                yield sequence

        for sequence, update in self.scheduler.run(
            sequences(),
            until=lambda sequence, update: until(numbers[sequence], update),
            batch_size=self.batch_size,
            cancelled=self.cancelled,
        ):
            number = numbers.pop(sequence) if update.done else numbers[sequence]
            yield number, update
