"""The trained processes, in which every step predicts every token anew from its own level of noise."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from dlmsteer.backbones.base import shifting
from dlmsteer.backbones.denoiser import Denoiser
from dlmsteer.backbones.tensors import download, padded, upload
from dlmsteer.engine.allocation import Clock, Texts, allocate
from dlmsteer.engine.jobs import Job
from dlmsteer.engine.noise import derive
from dlmsteer.engine.row import NAN_ERROR, Draw, Row, Step, grouped, view_of
from dlmsteer.engine.sampling import draw, log_chances
from dlmsteer.engine.schedule import plan_times
from dlmsteer.engine.vetoes import Place, vetted


class TimedRow(Row):
    backbone: Denoiser

    def __init__(self, backbone: Denoiser, job: Job, *, frames: bool = False) -> None:
        super().__init__(backbone, job, frames=frames)
        self.horizon = job.config.sampling.steps or backbone.card.timesteps
        self.times: Sequence[float] = [job.config.timing.time_start] * self.size
        self.memory: Any = None

    @staticmethod
    @abstractmethod
    def start_step(rows: Sequence[Any]) -> "TimedStep":
        """Return the process's next step for rows that are at the same point of the same schedule."""

    @property
    def cost(self) -> int:
        return self.size

    @property
    def stepper(self) -> Callable[[Sequence[Any]], Mapping[Any, Step]]:
        return _denoise

    def _move_on(self, step: Step) -> bool:
        self.times, self.memory = step.times, step.memory
        return self.steps < self.horizon


class TimedStep(ABC):
    """One step of a group of rows. A place is an editable position, and tensors are [places] or [places, …]."""

    inputs: Tensor  # the noisy embeddings that the network reads
    shown: Tensor  # the token that shows in each place's noise

    def __init__(self, rows: Sequence[TimedRow]) -> None:
        first = rows[0]
        self.rows, self.backbone, self.sampling = rows, first.backbone, first.job.config.sampling
        number, times = first.steps, plan_times(first.job.config.timing, first.horizon)
        self.clock = Clock(number, times[number], times[number + 1], first.horizon, number / first.horizon)
        self.is_last = number == first.horizon - 1
        self.sizes = [len(row.job.editable) for row in rows]
        self.view = view_of(rows, [row.job.editable for row in rows], [self.clock.progress] * len(rows))
        own = torch.tensor([row.times[position] for row in rows for position in row.job.editable], dtype=torch.float32)
        self.own = upload(own, self.backbone.device)  # t_i/T

    @abstractmethod
    def interpret(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From the network's output, return the likeliest clean tokens, and the logits to steer and draw from."""

    def memories(self, steered: Tensor) -> Sequence[Any]:
        """Return what each row's next step needs, besides its tokens."""
        return [None] * len(self.rows)

    def finish(self, output: Tensor) -> dict[TimedRow, Step]:
        """Steer, draw, and give each token its next timestep. Vetoes act in the last step only."""
        controls = self.rows[0].acting(self.clock.step)
        predicted, logits = self.interpret(output)
        steered = controls.rescore(self.view, controls.reshape(self.view, logits))
        keys = derive(torch.cat([row.keys[row.job.editable] for row in self.rows]), self.clock.step)
        keys = upload(keys, self.backbone.device)
        tokens = draw(steered, self.sampling, keys)
        fetched = download(self.shown, predicted, tokens, log_chances(steered, tokens), log_chances(logits, tokens))
        places, start, steps, texts = zip(*fetched, strict=True), 0, [], []
        for row, size in zip(self.rows, self.sizes, strict=True):
            shown, likeliest, *drawn = zip(*islice(places, size), strict=True)
            step = Step(list(map(Draw, row.job.editable, *drawn)))
            if any(math.isnan(each.steered) for each in step.draws):
                step = Step(error=NAN_ERROR)
            elif self.is_last:
                step = vetted(row, step.draws, _places_from(start, steered, logits, keys), self.sampling)
            steps.append(step)
            written = [each.token for each in step.draws] or drawn[0]
            texts.append(Texts(*(_with_draft(row, draft) for draft in (shown, likeliest, written))))
            start += size
        found = allocate(self.rows, texts, [row.times for row in self.rows], controls, self.clock, just_steered=True)
        return {
            row: replace(step, times=times, frame=frame, memory=memory)
            for row, step, (times, frame), memory in zip(self.rows, steps, found, self.memories(steered), strict=True)
        }


def _denoise(rows: Sequence[TimedRow]) -> dict[TimedRow, Step]:
    """The network is told the global time, unless it was trained with each token's own."""
    backbone = rows[0].backbone
    groups = grouped(rows, lambda row: (row.acting(row.steps), row.job.config, row.steps))
    started, rows = [group[0].start_step(group) for group in groups], list(chain(*groups))
    view = view_of(rows, [row.job.editable for row in rows], [0.0] * len(rows))
    attention = upload(padded([[1] * row.size for row in rows], 0).bool(), backbone.device)
    told = [each.own if backbone.card.token_times else torch.full_like(each.own, each.clock.time) for each in started]
    inputs, visit = torch.cat([each.inputs for each in started]), shifting([row.job.controls.shifts for row in rows])
    logits = backbone.timed_logits(view.tokens, attention, view.owners, view.positions, inputs, torch.cat(told), visit)
    steps: dict[TimedRow, Step] = {}
    for each, output in zip(
        started, logits.add_(backbone.bans).split([len(each.own) for each in started]), strict=True
    ):
        steps |= each.finish(output)
    return steps


def _places_from(start: int, *tensors: Tensor) -> Callable[[int], Place]:
    return lambda number: Place(*(tensor[start + number] for tensor in tensors))


def _with_draft(row: Row, draft: Sequence[int]) -> list[int | None]:
    tokens = row.tokens.copy()
    for position, token in zip(row.job.editable, draft, strict=True):
        tokens[position] = token
    return tokens
