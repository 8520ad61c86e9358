"""Running many jobs: in batches of similar length, with each row handed back as soon as it ends."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

import torch

from dlmsteer.backbones.base import Backbone
from dlmsteer.batching import by_length
from dlmsteer.diffusion.jobs import Job
from dlmsteer.diffusion.masked import MaskedRun
from dlmsteer.diffusion.revision import RevisingRun
from dlmsteer.diffusion.run import Run
from dlmsteer.diffusion.simplex import SimplexRun
from dlmsteer.diffusion.uniform import UniformRun
from dlmsteer.errors import InputError, check_number
from dlmsteer.tasks.results import Commit, Frame
from dlmsteer.tasks.tracing import Tracer

T = TypeVar("T")
Draft = list[int | None]  # a job's editable positions, with None where nothing is written yet
Enough = Callable[[int, Draft], bool]  # takes a job's number and the tokens that will not change; True ends the job

NAN_ERROR = "The model's logits are NaN. Try --dtype float32."
_RUNS: dict[str, Callable[..., Run]] = {"masked": MaskedRun, "simplex": SimplexRun, "uniform": UniformRun}
_BATCH_TOKENS, _WINDOW_ROWS = 4096, 64


class Outcome(NamedTuple):
    draft: Draft
    error: str | None
    trace: tuple[Commit, ...] | None = None
    frames: tuple[Frame, ...] | None = None


@dataclass(frozen=True)
class Runner:
    backbone: Backbone
    batch_size: int | None = None  # None: by a budget of tokens
    trace: bool = False
    watch: Callable[[list[str | None]], None] | None = None  # sees each step's draft of the first running row

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            check_number("batch_size", self.batch_size, 1, 4096, whole=True)

    def windows(self, items: Iterable[T], batches: int) -> Iterator[list[T]]:
        """Cut a long input into lists of about so many batches, so that memory stays bounded."""
        iterator = iter(items)
        while window := list(islice(iterator, (self.batch_size or _WINDOW_ROWS) * batches)):
            yield window

    def batches(self, items: Iterable[T], length: Callable[[T], int]) -> Iterator[list[T]]:
        return by_length(items, length, _BATCH_TOKENS, self.batch_size)

    def check_fit(self, job: Job) -> None:
        if len(job.tokens) > self.backbone.window:
            raise InputError(
                f"The prompt and output need {len(job.tokens):,} tokens, but the model's window holds "
                f"{self.backbone.window:,}. Shorten the prompt, or ask for fewer new tokens."
            )

    def run(self, jobs: Sequence[Job], enough: Enough | None = None) -> Iterator[tuple[int, Outcome]]:
        """Yield each job's number with its outcome. After running out of memory, go on with batches half as large."""
        groups = defaultdict(list)
        for number, job in enumerate(jobs):
            groups[job.sampling].append(number)
        most = len(jobs)
        for settings, numbers in groups.items():
            if settings.cache and not self.backbone.can_cache:
                raise InputError(f"{self.backbone.vocabulary.name} does not support the cache. Use --no-cache.")
            for waiting in self.batches(numbers, lambda number: len(jobs[number].tokens)):
                while batch := waiting[:most]:
                    try:
                        for number, outcome in self._run_batch(jobs, batch, enough):
                            waiting.remove(number)
                            yield number, outcome
                    except torch.OutOfMemoryError:
                        if len(batch) == 1:
                            raise
                        most = len(batch) // 2

    def _run_batch(
        self, all_jobs: Sequence[Job], numbers: list[int], enough: Enough | None
    ) -> Iterator[tuple[int, Outcome]]:
        jobs = [all_jobs[number] for number in numbers]
        kind = RevisingRun if jobs[0].settings.revisions else _RUNS[self.backbone.process]
        run = kind(self.backbone, jobs, snapshots=self.trace)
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
            for row in run.running.nonzero()[:, 0].tolist() if enough else ():
                if enough and enough(numbers[row], [] if run.revises else draft(row)):
                    run.running[row] = False
            for row in (running & ~run.running).nonzero()[:, 0].tolist():
                error = NAN_ERROR if run.broken[row] else None
                yield numbers[row], Outcome(draft(row), error, *tracer.of(row) if tracer else ())
            running = run.running.clone()
