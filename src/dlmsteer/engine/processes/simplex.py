"""Simplex diffusion (SSD-LM, TESS), on which TTA-Diffusion runs. A token is +K at its id and −K elsewhere."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from dlmsteer.engine.allocation import Clock
from dlmsteer.engine.jobs import Job
from dlmsteer.engine.noise import derive, uniform
from dlmsteer.engine.processes.timed import TimedRow, TimedStep, in_step, run_denoiser
from dlmsteer.engine.row import Step
from dlmsteer.kernels.queries import Query
from dlmsteer.kernels.tensors import upload
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families.denoiser import Denoiser
from dlmsteer.steering import tta
from dlmsteer.steering.base import TokenContext
from dlmsteer.steering.loops import repeats, stutters

_GROWING = 0.7  # on a masked model, the share of the steps over which the canvas's blocks come in


def evidence(times: Tensor, noise: Tensor) -> Tensor:
    """Return log p(x_t | the true token) − log p(x_t | another), from the standard normal `noise` on its entry.

    In units of the noise, the true entry stands d = 2·√ᾱ / √(1 − ᾱ) above the rest. Their own noise is averaged out.
    """
    lead = 2 / (times.clamp(min=1e-3) * (math.pi / 2)).tan()
    return lead * (lead / 2 + noise)


class _Memory(NamedTuple):
    belief: Tensor  # [places, hidden], the last step's prediction
    noise_state: Tensor | None  # None: start from the row's key


class SimplexRow(TimedRow):
    @property
    def stepper(self) -> Callable[[Sequence[Any]], Mapping[Any, Step]]:
        return _denoise

    def fork(self, branch: int) -> Self:
        forked = super().fork(branch)
        forked.memory = self.memory and self.memory._replace(noise_state=None)
        return forked


def _denoise(rows: Sequence[TimedRow]) -> dict[TimedRow, Step]:
    return run_denoiser(rows, lambda group: (_TtaStep if group[0].job.config.tta_details else _SimplexStep)(group))


class _SimplexStep(TimedStep):
    backbone: Denoiser

    def __init__(self, rows: Sequence[TimedRow]) -> None:
        super().__init__(rows)
        noise = torch.empty(len(self.own), self.backbone.width, device=self.backbone.device)
        self._noise_states = [_fill_normal(part, row) for row, part in zip(rows, noise.split(self.sizes), strict=True)]
        is_first, view = self.clock.step == 0, self.view
        state = tta.add_noise(
            None if is_first else view.tokens[view.owners, view.positions], self._noise_times(), noise
        )
        self.inputs = tta.soft_embeddings(state, self.backbone.embeddings)
        if not is_first:  # self-conditioning: average in the last step's prediction
            self.inputs = (self.inputs + torch.cat([row.memory.belief for row in rows])) / 2
        self.shown = self._likeliest(state)

    def _noise_times(self) -> Tensor:
        return self.own

    def interpret(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._likeliest(logits), logits

    def memories(self, logits: Tensor, steered: Tensor) -> list[_Memory]:
        beliefs = tta.soft_embeddings(
            steered if self.config.self_condition == "guided" else logits, self.backbone.embeddings
        )
        return list(map(_Memory, beliefs.split(self.sizes), self._noise_states))

    def _likeliest(self, logits: Tensor) -> Tensor:
        """Only frames show these, so without them the search through the vocabulary is saved."""
        wanted = any(row.wants_frames for row in self.rows)
        return logits.argmax(dim=1) if wanted else torch.zeros_like(self.view.positions)


class _TtaStep(_SimplexStep):
    """A step as TTA-Diffusion's authors take it, in github.com/AIDASLab/TTA-Diffusion.

    The network is told t = T − 1, …, 0. Timesteps are allocated from the t that has just run, and a token then gets
    the noise of ⌊t_i⌋ − 1. The first step self-conditions on a uniform belief, and the last takes the likeliest tokens.

    Their code seems to self-condition on the unguided prediction, since it sets that aside before guidance. But it
    takes no copy, and guidance then adds to the same tensor. So the next step reads the guided one.
    """

    def __init__(self, rows: Sequence[TimedRow]) -> None:
        super().__init__(rows)
        if self.clock.step == 0:
            self.inputs = (self.inputs + self.backbone.embeddings.mean(dim=0)) / 2
        if self.is_last:
            self.config = self.config.replace(temperature=0.0)

    def _clock(self, step: int, horizon: int) -> Clock:
        time = super()._clock(step, horizon).next_time
        return Clock(step, time, time, horizon, step / max(horizon - 1, 1))

    def _noise_times(self) -> Tensor:
        return tta.authors_times(self.own)


def _fill_normal(noise: Tensor, row: TimedRow) -> Tensor:
    """Return the generator's state afterwards. This much noise is several times faster from one than from keys."""
    generator = torch.Generator(noise.device).manual_seed(int(row.key))
    if row.memory and row.memory.noise_state is not None:
        generator.set_state(row.memory.noise_state)
    noise.normal_(generator=generator)
    return generator.get_state()


class MaskedSimplexRow(TimedRow):
    """Simplex diffusion with a masked model as its denoiser, which needs no training.

    By Bayes' rule, the ideal denoiser is a prediction from the other tokens, times the likelihood of the token's own
    noisy value. A masked model gives the first, and `evidence` the second. A token that still shows through its noise
    is read as itself, and stays. One that is lost in it is read as a mask, and is predicted again.

    An encoder writes nonsense among many masks. So the text grows from the left, and each token enters as noise.
    """

    reads_masks = True

    def __init__(self, backbone: Backbone, job: Job, *, frames: bool = False) -> None:
        def allows(token: int, context: TokenContext) -> bool:
            loops = stutters(backbone, token, context) or repeats(backbone, token, context)
            return not loops and job.allows(token, context)

        super().__init__(backbone, replace(job, allows=allows), frames=frames)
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
        return _predict_lost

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


def _predict_lost(rows: Sequence[MaskedSimplexRow]) -> dict[TimedRow, Step]:
    """A row that has lost no token skips the model."""
    backbone, groups = rows[0].backbone, in_step(rows)
    queries = [row.query() for group in groups for row in group if row.places]
    logits = backbone.predict(queries) if queries else backbone.bans.new_zeros(0, backbone.width)
    outputs = logits.add_(backbone.bans).split([sum(len(row.places) for row in group) for group in groups])
    steps: dict[TimedRow, Step] = {}
    for group, output in zip(groups, outputs, strict=True):
        steps |= _MaskedSimplexStep(group).finish(output)
    return steps
