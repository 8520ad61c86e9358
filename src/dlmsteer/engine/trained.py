"""How the processes of a trained denoiser run it: on noisy embeddings, at every editable position."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dlmsteer.backbones.base import shifting
from dlmsteer.backbones.denoiser import Denoiser
from dlmsteer.backbones.tensors import padded, upload
from dlmsteer.engine.jobs import Job
from dlmsteer.engine.row import Step, view_of
from dlmsteer.engine.timed import TimedRow, TimedStep, in_step


class TrainedStep(TimedStep):
    backbone: Denoiser
    inputs: Tensor  # the noisy embeddings that the network reads


class TrainedRow(TimedRow):
    backbone: Denoiser

    def __init__(self, backbone: Denoiser, job: Job, *, frames: bool = False) -> None:
        super().__init__(backbone, job, job.config.sampling.steps or backbone.card.timesteps, frames=frames)

    @staticmethod
    @abstractmethod
    def start_step(rows: Sequence[TimedRow]) -> TrainedStep:
        """Return the process's next step for rows that are `in_step`."""

    @property
    def stepper(self) -> Callable[[Sequence[Any]], Mapping[Any, Step]]:
        return _denoise


def _denoise(rows: Sequence[TrainedRow]) -> dict[TimedRow, Step]:
    """The network is told the global time, unless it was trained with each token's own."""
    backbone, groups = rows[0].backbone, in_step(rows)
    started, rows = [group[0].start_step(group) for group in groups], list(chain(*groups))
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
