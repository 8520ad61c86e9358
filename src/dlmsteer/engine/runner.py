"""The entry to the engine for one call: it binds steering, turns jobs into sequences, and runs them."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.engine.causal import BlockCausalSequence, SeededSequence
from dlmsteer.engine.jobs import Canvas, Job, Update
from dlmsteer.engine.masked import MaskedSequence
from dlmsteer.engine.masked_simplex import MaskedSimplexSequence
from dlmsteer.engine.scheduler import Scheduler, Until
from dlmsteer.engine.sequence import Schedulable, SequenceState, Step, Stepper
from dlmsteer.engine.simplex import SimplexSequence
from dlmsteer.engine.timed import RevisingSequence
from dlmsteer.engine.uniform import UniformSequence
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import Query, SharedPrefix
from dlmsteer.steering.base import Steering
from dlmsteer.steering.combined import Controls, bind_all

T = TypeVar("T")

_USUAL_BATCH = 64  # sequences, where no batch size is given
_IN_USE = WeakValueDictionary[object, Controls]()  # each lasts as long as a runner that has bound it


class Blanks(NamedTuple):
    """A whole input, and the positions to predict: a causal model from the tokens before each, any other by masks."""

    tokens: Sequence[int]
    positions: Sequence[int]
    shared: int = 0  # how many of its first tokens other inputs have too
    are_masked: bool = True  # if not, a bidirectional model reads the tokens at those positions too


@dataclass(frozen=True)
class Runner:
    """Runs one call's jobs on a model, through a scheduler that other calls may share."""

    backbone: Backbone
    scheduler: Scheduler = field(default_factory=Scheduler)
    batch_size: int | None = None  # None: by a budget of tokens
    trace: bool = False  # whether each update also describes its step
    cancelled: threading.Event = field(default_factory=threading.Event)
    _bound: dict[object, Controls] = field(default_factory=dict, init=False)

    def bind(self, steering: Sequence[Steering], config: Config) -> Controls:
        """Bind steering to the model once for all the calls that are using it, so that they are steered as a batch."""
        key = (self.backbone, config, *steering)
        if key not in self._bound:
            self._bound[key] = _IN_USE.get(key) or _IN_USE.setdefault(key, bind_all(steering, self.backbone, config))
        return self._bound[key]

    def windows(self, items: Iterable[T], batches: float) -> Iterator[list[T]]:
        """Cut a long input into lists of about so many batches, so that memory stays bounded."""
        size = max(1, round((self.batch_size or _USUAL_BATCH) * batches))
        iterator = iter(items)
        while window := list(islice(iterator, size)):
            yield window

    def check_fit(self, canvas: Canvas) -> None:
        """Refuse a canvas that is longer than the model's context window."""
        if len(canvas.tokens) > self.backbone.window:
            raise InputError(
                f"The prompt and output need {len(canvas.tokens):,} tokens, but the model's window holds "
                f"{self.backbone.window:,}. Shorten the prompt, or ask for fewer new tokens."
            )

    def sequence(self, job: Job) -> SequenceState:
        """Start a job, under the process that its model and settings call for."""
        kind: Callable[..., SequenceState]
        if self.backbone.block:
            kind = SeededSequence if self.backbone.is_seeded else BlockCausalSequence
        elif self.backbone.process == "simplex":
            kind = SimplexSequence
        elif self.backbone.process == "uniform":
            kind = UniformSequence
        elif job.config.simplex:
            kind = MaskedSimplexSequence
        else:
            kind = RevisingSequence if job.config.revisions else MaskedSequence
        sequence = kind(self.backbone, job)
        sequence.wants_frames = self.trace
        return sequence

    def run(self, jobs: Sequence[Job], until: Until | None = None) -> Iterator[tuple[int, Update]]:
        """Yield each step's update with its job's number. A job ends early when `until` says so."""
        sequences = _shortest_first(
            [len(job.canvas.tokens) for job in jobs], lambda number: self.sequence(jobs[number])
        )
        return self.scheduler.run(sequences, until=until, batch_size=self.batch_size, cancelled=self.cancelled)

    def fill(self, inputs: Sequence[Blanks]) -> Iterator[tuple[int, Tensor]]:
        """Yield each input's number with its logits [positions, vocab], in no fixed order."""
        probes = {number: ProbeSequence(self.backbone, blanks) for number, blanks in enumerate(inputs)}
        sequences = _shortest_first([len(blanks.tokens) for blanks in inputs], lambda number: probes[number])
        for number, update in self.scheduler.run(sequences, batch_size=self.batch_size, cancelled=self.cancelled):
            if update.error:
                raise InputError(update.error)
            yield number, probes.pop(number).logits

    def cancel(self) -> None:
        """End this call's work. Any thread may call this."""
        self.scheduler.cancel(self.cancelled)


def _shortest_first(lengths: Sequence[int], build: Callable[[int], Schedulable]) -> Iterator[Schedulable]:
    """Build the sequences one by one in order of length, so that each batch holds similar lengths."""
    for number in sorted(range(len(lengths)), key=lambda number: lengths[number]):
        sequence = build(number)
        sequence.number = number
        yield sequence


class ProbeSequence(Schedulable):
    """A sequence that writes nothing. Its one step reads the model's logits at some positions."""

    logits: Tensor  # [positions, vocab], on the host, once it is done

    def __init__(self, backbone: Backbone, blanks: Blanks) -> None:
        self.backbone = backbone
        self._blanks = blanks
        can_share = backbone.block == 1 and backbone.can_cache  # a causal model has blocks of one token
        self._shared = min(blanks.shared, blanks.positions[0] - 1) if can_share else 0
        self.size = len(blanks.tokens) - self._shared

    @property
    def stepper(self) -> Stepper:
        return _probe

    def query(self) -> Query:
        """Return its input to the forward pass. A causal model reads the shared prefix from the KV cache."""
        backbone = self.backbone
        tokens, positions, _, are_masked = self._blanks
        if are_masked and backbone.block != 1:
            tokens = [backbone.mask_id if position in positions else token for position, token in enumerate(tokens)]
        if not self._shared:
            return Query(tokens, positions, range(len(tokens)))
        prefix = SharedPrefix(backbone.prefix_cache(tuple(tokens[: self._shared])), self._shared)
        slot = backbone.cache.slot(len(tokens), prefix)
        return Query(tokens, positions, range(self._shared, len(tokens) - 1), slot)

    def apply(self, step: Step) -> Update:
        self.logits = step.memory  # where `_probe` put them
        return Update(draft=[], done=True, error=step.error)


def _probe(sequences: Sequence[ProbeSequence]) -> dict[ProbeSequence, Step]:
    """Run the model once, and hand each sequence its logits."""
    queries = [sequence.query() for sequence in sequences]
    logits = sequences[0].backbone.predict(queries).cpu()
    answers = logits.split([len(query.predicted) for query in queries])
    return {sequence: Step(memory=answer) for sequence, answer in zip(sequences, answers, strict=True)}
