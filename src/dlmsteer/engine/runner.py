"""The entry to the engine for one call: it binds steering, turns jobs into sequences, and runs them."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar

from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.engine.causal import BlockCausalSequence, SeededSequence
from dlmsteer.engine.jobs import Canvas, Job, Update
from dlmsteer.engine.masked import MaskedSequence
from dlmsteer.engine.masked_simplex import MaskedSimplexSequence
from dlmsteer.engine.revision import RevisingSequence
from dlmsteer.engine.scheduler import Scheduler
from dlmsteer.engine.sequence import Schedulable, SequenceState, Step, Stepper
from dlmsteer.engine.simplex import SimplexSequence
from dlmsteer.engine.structured import structured_sequence
from dlmsteer.engine.uniform import UniformSequence
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import Query, SharedPrefix
from dlmsteer.steering.base import Steering
from dlmsteer.steering.combined import Controls, bind_all

# Sequences that ask the model about some positions, and write nothing.


class Probe(NamedTuple):
    """The tokens on either side of one mask. None is another mask."""

    before: Sequence[int | None]
    after: Sequence[int | None]

    def blanks(self, backbone: Backbone) -> "Blanks":
        opening, closing = backbone.frame(chat=False)
        text = [*opening, *self.before, None, *self.after, *closing]
        return Blanks(
            [backbone.mask_id if token is None else token for token in text], [len(opening) + len(self.before)]
        )


class Blanks(NamedTuple):
    """A whole input, and the positions to predict. A causal model reads the tokens there; any other sees masks."""

    tokens: Sequence[int]
    positions: Sequence[int]
    shared: int = 0  # how many of its first tokens other inputs have too


class ProbeSequence(Schedulable):
    answer: Tensor  # once it is done: log-probabilities [positions, vocab], on the host

    def __init__(self, backbone: Backbone, blanks: Blanks) -> None:
        self.backbone = backbone
        self._blanks = blanks
        can_share = backbone.block == 1 and backbone.can_cache
        self._shared = min(blanks.shared, blanks.positions[0] - 1) if can_share else 0
        self.size = len(blanks.tokens) - self._shared

    @property
    def cost(self) -> int:
        return self.size

    @property
    def stepper(self) -> Stepper:
        return _answer

    def query(self) -> Query:
        backbone = self.backbone
        tokens, positions, _ = self._blanks
        if backbone.block != 1:
            tokens = [backbone.mask_id if position in positions else token for position, token in enumerate(tokens)]
        if not self._shared:
            return Query(tokens, positions, range(len(tokens)))
        prefix = SharedPrefix(backbone.prefix_cache(tuple(tokens[: self._shared])), self._shared)
        slot = backbone.cache.slot(len(tokens), prefix)
        return Query(tokens, positions, range(self._shared, len(tokens) - 1), slot)

    def apply(self, step: Step) -> Update:
        self.answer = step.memory
        self.done = True
        return Update(draft=[], done=True, error=step.error)


def _answer(sequences: Sequence[ProbeSequence]) -> dict[ProbeSequence, Step]:
    queries = [sequence.query() for sequence in sequences]
    log_probs = sequences[0].backbone.predict(queries).log_softmax(dim=1).cpu()
    answers = log_probs.split([len(query.predicted) for query in queries])
    return {sequence: Step(memory=answer) for sequence, answer in zip(sequences, answers, strict=True)}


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
