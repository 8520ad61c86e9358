"""Simplex diffusion with a masked model as its denoiser, which needs no training.

By Bayes' rule, the ideal denoiser is a prediction from the other tokens, times the likelihood of the token's own noisy
value. A masked model gives the first, and `evidence` the second. A token that still shows through its noise is read
as itself, and stays. One that is lost in it is read as a mask, and is predicted again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dlmsteer.backbones.base import Backbone
from dlmsteer.backbones.packing import Query
from dlmsteer.backbones.tensors import upload
from dlmsteer.engine.jobs import Job
from dlmsteer.engine.noise import derive, uniform
from dlmsteer.engine.row import Step
from dlmsteer.engine.simplex import evidence
from dlmsteer.engine.timed import TimedRow, TimedStep, in_step
from dlmsteer.steering.base import TokenContext
from dlmsteer.steering.loops import repeats, stutters

_GROWING = 0.7  # the share of the steps over which the canvas's blocks come in
_STEPS_A_TOKEN = 2


class MaskedSimplexRow(TimedRow):
    """An encoder writes nonsense among many masks. So the text grows from the left, and each token enters as noise."""

    def __init__(self, backbone: Backbone, job: Job, *, frames: bool = False) -> None:
        def allows(token: int, context: TokenContext) -> bool:
            loops = stutters(backbone, token, context) or repeats(backbone, token, context)
            return not loops and job.allows(token, context)

        super().__init__(
            backbone,
            replace(job, allows=allows),
            job.config.sampling.steps or _STEPS_A_TOKEN * len(job.editable),
            frames=frames,
        )
        self._beliefs = torch.zeros(self.size)  # each token's unsteered log-probability, when it was last predicted
        self._add_noise()

    def _add_noise(self) -> None:
        """Find the tokens that are lost: those that are less likely than not, by their belief and their evidence."""
        blocks = self.job.canvas.blocks
        self._newest = int((max(blocks) + 1) * self.steps / (_GROWING * self.horizon))
        noise = torch.special.ndtri(uniform(derive(derive(self.keys, self.steps), -2)))
        is_written = torch.tensor([token is not None for token in self.tokens])
        self.evidence = evidence(torch.tensor(self.times), noise) * is_written
        is_lost = (~is_written | (self._beliefs.exp().logit(eps=1e-9) + self.evidence < 0)).tolist()
        self._lost = [each for each in self.job.editable if is_lost[each] and blocks[each] <= self._newest]

    def _move_on(self, step: Step) -> bool:
        self._beliefs = self._beliefs.clone()  # a fork shares them
        for each in step.draws:
            self._beliefs[each.position] = each.unsteered
        if goes_on := super()._move_on(step):
            self._add_noise()
        return goes_on

    @property
    def places(self) -> Sequence[int]:
        return self._lost

    @property
    def stepper(self) -> Callable[[Sequence[Any]], Mapping[Any, Step]]:
        return _denoise

    def query(self) -> Query:
        visible = [position for position, first in enumerate(self.job.canvas.appears) if first <= self._newest]
        read = [None if position in self._lost else self.tokens[position] for position in visible]
        tokens = [self.backbone.mask_id if token is None else token for token in read]
        predicted = [visible.index(position) for position in self._lost]
        return Query(tokens, predicted, range(len(tokens)), shifts=self.job.controls.shifts)


class _MaskedSimplexStep(TimedStep):
    def __init__(self, rows: Sequence[MaskedSimplexRow]) -> None:
        super().__init__(rows)
        self.shown = torch.full_like(self.view.positions, self.backbone.mask_id)
        self._evidence = upload(torch.cat([row.evidence[list(row.places)] for row in rows]), self.backbone.device)

    @property
    def may_be_final(self) -> bool:
        return True

    def interpret(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        before = self.view.tokens[self.view.owners, self.view.positions]
        logits = logits.scatter_add_(1, before[:, None], self._evidence[:, None])
        return logits.argmax(dim=1), logits


def _denoise(rows: Sequence[MaskedSimplexRow]) -> dict[TimedRow, Step]:
    """A row that has lost no token skips the model."""
    backbone, groups = rows[0].backbone, in_step(rows)
    queries = [row.query() for group in groups for row in group if row.places]
    logits = backbone.predict(queries) if queries else backbone.bans.new_zeros(0, backbone.width)
    outputs = logits.add_(backbone.bans).split([sum(len(row.places) for row in group) for group in groups])
    steps: dict[TimedRow, Step] = {}
    for group, output in zip(groups, outputs, strict=True):
        steps |= _MaskedSimplexStep(group).finish(output)
    return steps
