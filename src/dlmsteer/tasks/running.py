"""Running many jobs: in batches of similar length, with each row handed back as soon as it ends."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

from dlmsteer import defaults
from dlmsteer.backbones.base import Backbone
from dlmsteer.diffusion.jobs import Job
from dlmsteer.diffusion.masked import MaskedRun
from dlmsteer.diffusion.run import Run
from dlmsteer.diffusion.simplex import SimplexRun
from dlmsteer.diffusion.uniform import UniformRun
from dlmsteer.errors import InputError, check_number
from dlmsteer.tasks.results import Commit, Frame
from dlmsteer.tasks.tracing import Tracer

T = TypeVar("T")
Draft = list[int | None]  # a job's editable positions, with None where nothing is written yet

_RUNS: dict[str, Callable[..., Run]] = {"masked": MaskedRun, "simplex": SimplexRun, "uniform": UniformRun}
NAN_ERROR = "The model's logits are NaN. Try --dtype float32."


class Outcome(NamedTuple):
    draft: Draft
    error: str | None
    trace: tuple[Commit, ...] | None = None
    frames: tuple[Frame, ...] | None = None


@dataclass(frozen=True)
class Runner:
    backbone: Backbone
    batch_size: int = defaults.BATCH_SIZE
    trace: bool = False
    watch: Callable[[list[str | None]], None] | None = None  # sees each step's draft of the first running row

    def __post_init__(self) -> None:
        check_number("batch_size", self.batch_size, 1, 4096, whole=True)

    def windows(self, items: Iterable[T], batches: int) -> Iterator[list[T]]:
        """Cut a long input into lists of so many batches, so that memory and the work lost to a kill stay bounded."""
        iterator = iter(items)
        while window := list(islice(iterator, self.batch_size * batches)):
            yield window

    def check_fit(self, job: Job) -> None:
        if len(job.tokens) > self.backbone.window:
            raise InputError(
                f"The prompt and output need {len(job.tokens):,} tokens, but the model's window holds "
                f"{self.backbone.window:,}. Shorten the prompt, or ask for fewer new tokens."
            )

    def run(
        self, jobs: Sequence[Job], enough: Callable[[Job, Draft], bool] | None = None
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield each job's number with its outcome. A row ends early once its draft is `enough`."""
        groups = defaultdict(list)
        for number in sorted(range(len(jobs)), key=lambda number: len(jobs[number].tokens)):
            groups[jobs[number].settings].append(number)
        for settings, numbers in groups.items():
            if settings.cache and not self.backbone.can_cache:
                raise InputError(f"{self.backbone.vocabulary.name} does not support the cache. Use --no-cache.")
            for start in range(0, len(numbers), self.batch_size):
                batch = numbers[start : start + self.batch_size]
                for row, outcome in self._run_batch([jobs[number] for number in batch], enough):
                    yield batch[row], outcome

    def _run_batch(
        self, jobs: Sequence[Job], enough: Callable[[Job, Draft], bool] | None
    ) -> Iterator[tuple[int, Outcome]]:
        run = _RUNS[self.backbone.process](self.backbone, jobs, snapshots=self.trace)
        tracer = Tracer(jobs, self.backbone) if self.trace else None

        def draft(row: int) -> Draft:
            editable = jobs[row].editable
            tokens, open_ = run.tokens[row, editable].tolist(), run.open[row, editable].tolist()
            return [None if masked else token for token, masked in zip(tokens, open_, strict=True)]

        running = run.running.clone()
        for step in run:
            if tracer:
                tracer.record(step)
            if self.watch:
                texts = self.backbone.vocabulary.texts
                self.watch([None if token is None else texts[token] for token in draft(int(running.byte().argmax()))])
            if enough and not run.revises:
                run.running[[row for row in step.rows.unique().tolist() if enough(jobs[row], draft(row))]] = False
            for row in (running & ~run.running).nonzero()[:, 0].tolist():
                error = NAN_ERROR if run.broken[row] else None
                yield row, Outcome(draft(row), error, *tracer.of(row) if tracer else ())
            running = run.running.clone()
