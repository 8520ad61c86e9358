"""The processes in which each token has its own level of noise, and every step predicts tokens anew from it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from dlmsteer.engine.allocation import Clock, Texts, allocate
from dlmsteer.engine.jobs import Job
from dlmsteer.engine.noise import derive
from dlmsteer.engine.row import NAN_ERROR, Draw, Row, Step, grouped, view_of
from dlmsteer.engine.sampling import draw, log_probs
from dlmsteer.engine.schedule import plan_times
from dlmsteer.engine.vetoes import Place, vetted
from dlmsteer.kernels.tensors import download, padded, upload
from dlmsteer.models.backbone import Backbone, shifting
from dlmsteer.models.families.denoiser import Denoiser

T = TypeVar("T", bound="TimedRow")

_STEPS_A_TOKEN = 2  # where no training has set T


class TimedRow(Row):
    reads_masks = False  # whether a masked model stands in for the denoiser

    def __init__(self, backbone: Backbone, job: Job, *, frames: bool = False) -> None:
        super().__init__(backbone, job, frames=frames)
        own = backbone.card.timesteps if isinstance(backbone, Denoiser) and not self.reads_masks else None
        self.horizon = job.config.steps or own or _STEPS_A_TOKEN * len(job.editable)  # T, and the number of steps
        self.times: Sequence[float] = [job.config.time_start] * self.size
        self.memory: Any = None

    @property
    def places(self) -> Sequence[int]:
        """The positions that its next step predicts."""
        return self.job.editable

    @property
    def cost(self) -> int:
        return self.size

    def _move_on(self, step: Step) -> bool:
        self.times, self.memory = step.times, step.memory
        return self.steps < self.horizon


def in_step(rows: Sequence[T]) -> list[list[T]]:
    """Group the rows that are steered alike, and at the same point of the same schedule."""
    return grouped(rows, lambda row: (row.acting(row.steps), row.job.config, row.steps))


class TimedStep(ABC):
    """One step of a group of rows that are `in_step`. Tensors are [places] or [places, …]."""

    shown: Tensor  # the token that shows in each place's noise
    inputs: Tensor  # the noisy embeddings that a trained denoiser reads

    def __init__(self, rows: Sequence[TimedRow]) -> None:
        first = rows[0]
        self.rows, self.backbone, self.config = rows, first.backbone, first.job.config
        self.clock, self.is_last = self._clock(first.steps, first.horizon), first.steps == first.horizon - 1
        self.sizes = [len(row.places) for row in rows]
        self.view = view_of(rows, [row.places for row in rows], [self.clock.progress] * len(rows))
        own = torch.tensor([row.times[position] for row in rows for position in row.places], dtype=torch.float32)
        self.own = upload(own, self.backbone.device)  # t_i/T

    def _clock(self, step: int, horizon: int) -> Clock:
        times = plan_times(self.config, horizon)
        return Clock(step, times[step], times[step + 1], horizon, step / horizon)

    @abstractmethod
    def interpret(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From the network's output, return the likeliest clean tokens, and the logits to steer and draw from."""

    def memories(self, logits: Tensor, steered: Tensor) -> Sequence[Any]:
        """Return what each row's next step needs, besides its tokens."""
        return [None] * len(self.rows)

    @property
    def may_be_final(self) -> bool:
        """Whether a token that is drawn now may never be drawn again. Only then do vetoes act."""
        return self.is_last

    def finish(self, output: Tensor) -> dict[TimedRow, Step]:
        """Steer, draw, and give each token its next timestep."""
        controls = self.rows[0].acting(self.clock.step)
        predicted, logits = self.interpret(output)
        steered = controls.rescore(self.view, controls.apply_bias(self.view, logits)) if len(logits) else logits
        keys = derive(torch.cat([row.keys[list(row.places)] for row in self.rows]), self.clock.step)
        keys = upload(keys, self.backbone.device)
        tokens = draw(steered, self.config, keys)
        shown, likeliest, *drawn = download(
            self.shown, predicted, tokens, log_probs(steered, tokens), log_probs(logits, tokens)
        )
        steps, texts = [], []
        for row, (start, end) in zip(self.rows, pairwise([0, *accumulate(self.sizes)]), strict=True):
            step = Step(list(map(Draw, row.places, *(each[start:end] for each in drawn))))
            if any(math.isnan(each.steered) for each in step.draws):
                step = Step(error=NAN_ERROR)
            elif self.may_be_final:
                step = vetted(row, step.draws, _places_from(start, steered, logits, keys), self.config)
            steps.append(step)
            written = [each.token for each in step.draws] or drawn[0][start:end]
            texts.append(Texts(*(_with_draft(row, each) for each in (shown[start:end], likeliest[start:end], written))))

        times, places = [row.times for row in self.rows], [row.places for row in self.rows]
        found = allocate(self.rows, texts, times, controls, self.clock, just_steered=places)
        memories = self.memories(logits, steered)
        return {
            row: replace(step, times=times, frame=frame, memory=memory)
            for row, step, (times, frame), memory in zip(self.rows, steps, found, memories, strict=True)
        }


def _places_from(start: int, *tensors: Tensor) -> Callable[[int], Place]:
    return lambda number: Place(*(tensor[start + number] for tensor in tensors))


def _with_draft(row: TimedRow, draft: Sequence[int]) -> list[int | None]:
    tokens = row.tokens.copy()
    for position, token in zip(row.places, draft, strict=True):
        tokens[position] = token
    return tokens


def run_denoiser(rows: Sequence[TimedRow], start: Callable[[Sequence[TimedRow]], TimedStep]) -> dict[TimedRow, Step]:
    """Take a step with a trained denoiser, which reads noisy embeddings at every editable position.

    `start` begins the process's step for rows that are `in_step`. The network is told the global time, unless
    it was trained with each token's own.
    """
    backbone, groups = rows[0].backbone, in_step(rows)
    assert isinstance(backbone, Denoiser)
    started, rows = [start(group) for group in groups], list(chain(*groups))
    view = view_of(rows, [row.places for row in rows], [0.0] * len(rows))
    attention = upload(padded([[1] * row.size for row in rows], 0).bool(), backbone.device)
    told = [each.own if backbone.card.token_times else torch.full_like(each.own, each.clock.time) for each in started]
    inputs, visit = torch.cat([each.inputs for each in started]), shifting([row.job.controls.shifts for row in rows])
    logits = backbone.timed_logits(view.tokens, attention, view.owners, view.positions, inputs, torch.cat(told), visit)
    outputs = logits.add_(backbone.bans).split([len(each.own) for each in started])
    steps: dict[TimedRow, Step] = {}
    for each, output in zip(started, outputs, strict=True):
        steps |= each.finish(output)
    return steps
