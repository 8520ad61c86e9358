"""Masked diffusion with revision: a draft's tokens are masked again, each at the rate of its own timestep."""

import math
from collections.abc import Sequence

from dlmsteer.engine import masked
from dlmsteer.engine.jobs import Frame, Job
from dlmsteer.engine.masked import MaskedSequence
from dlmsteer.engine.sampling import derive, plan_commits, plan_times, uniform
from dlmsteer.engine.sequence import Step, Stepper, grouped
from dlmsteer.engine.timed import Clock, allocate, trace_frames
from dlmsteer.models.backbone import Backbone
from dlmsteer.steering.combined import Controls

_HORIZON = 1000  # T, for the allocation policies
_ROUND_STRIDE = 2**31  # keeps the noise counters of different rounds apart


class RevisingSequence(MaskedSequence):
    """Round 0 writes the draft. After each round comes a step that allocates timesteps, and masks by them."""

    revises = True

    def __init__(self, backbone: Backbone, job: Job, *, frames: bool = False) -> None:
        super().__init__(backbone, job, frames=frames)
        self.round = 0
        self._allocating = False
        self.noisy = self.tokens.copy()  # as the round began

    @property
    def stepper(self) -> Stepper:
        return _reallocate if self._allocating else masked.step

    @property
    def progress(self) -> float:
        return (self.round or super().progress) / (1 + self.job.config.revisions)

    @property
    def controls(self) -> Controls:
        return self.controls_at(self.round if self._allocating else self.written + self.round * _ROUND_STRIDE)

    def may_stop(self, position: int) -> bool:
        return not self.round and super().may_stop(position)

    def _advance(self, step: Step) -> bool:
        if not self._allocating:
            self._allocating = not super()._advance(step)
            return True
        if self.round == self.job.config.revisions:
            return False
        self.times = step.times
        self._mask_again()
        return True

    def _mask_again(self) -> None:
        self.keys = derive(self.keys, self.round)
        self.round += 1
        chances = uniform(derive(self.keys, -2)).tolist()
        end = self.end(self.tokens)
        again = [
            position for position in self.job.editable if position < end and chances[position] < self.times[position]
        ]
        unwritten = {position for position in self.job.editable if self.tokens[position] is None}
        for position in again:
            self.tokens[position] = None
        self.noisy = self.tokens.copy()
        if again:  # with as many tokens a step as in the draft
            steps = math.ceil(len(again) * sum(map(len, self.plan)) / len(self.job.editable))
            self._allocating = False
            self._stale = None
            visible = [position for position in range(self.size) if position not in unwritten]
            self._begin(again, visible, plan_commits([len(again)], steps)[0])


def _reallocate(sequences: Sequence[RevisingSequence]) -> dict[RevisingSequence, Step]:
    """Give each token of the finished drafts its timestep, which is its chance of being masked again."""
    steps = {}
    for batch in grouped(sequences, lambda each: (each.controls, each.job.config, each.round)):
        first = batch[0]
        times = [1.0, *plan_times(first.job.config, first.job.config.revisions)]
        clock = Clock(first.round, times[first.round], times[first.round + 1], _HORIZON, progress=1.0)
        texts = [sequence.tokens for sequence in batch]
        allocation = allocate(batch, texts, first.controls, clock, just_steered=[[] for _ in batch])
        frames: Sequence[Frame | None] = [None] * len(batch)
        if any(sequence.wants_frames for sequence in batch):
            frames = trace_frames(batch, allocation, clock, [sequence.noisy for sequence in batch], texts, texts)
        for sequence, token_times, frame in zip(batch, allocation.times, frames, strict=True):
            steps[sequence] = Step(times=token_times, frame=frame)
    return steps
