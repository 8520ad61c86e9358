"""Masked diffusion with revision: a draft's tokens are masked again, each at the rate of its own timestep."""

import math
from collections.abc import Iterator, Sequence

import torch

from dlmsteer.diffusion.allocation import Allocator
from dlmsteer.diffusion.masked import MaskedRun
from dlmsteer.diffusion.noise import derive, uniform
from dlmsteer.diffusion.run import NEVER, Step
from dlmsteer.diffusion.schedule import plan_commits, plan_times

_HORIZON = 1000  # T, for the allocation policies


class RevisingRun(MaskedRun):
    revises = True

    def __iter__(self) -> Iterator[Step]:
        yield from super().__iter__()
        allocator = Allocator(self.settings, _HORIZON, self.tokens)
        times = plan_times(self.settings, self.settings.revisions)
        visible, revisable = (self.appears != NEVER) & ~self.open, self.written & ~self.ended
        self.may_stop[:] = False
        noisy = self.tokens.masked_fill(self.editable, self.backbone.mask_id)
        for turn, span in enumerate(zip([1.0, *times], times, strict=False)):
            rows = self.running.nonzero()[:, 0]
            if not len(rows):
                return
            none = rows[:0]
            view = self._view(rows, none, none, torch.ones_like(rows), turn)
            snapshot = self._allocate(allocator, view, turn, span, noisy[rows], self.tokens[rows])
            self.running &= turn < self.settings.revisions
            yield Step(none, none, none, none.float(), none.float(), snapshot)

            self.keys = derive(self.keys, turn)
            again = revisable & self.running[:, None] & (uniform(derive(self.keys, -2)) < allocator.times)
            self.open |= again
            self.tokens[again] = self.backbone.mask_id
            noisy = self.tokens.clone()
            yield from self._write(again, visible, [*map(_refill, again.sum(dim=1).tolist(), self.plans)], turn + 1)


def _refill(count: int, draft: Sequence[Sequence[int]]) -> list[int]:
    """Commit as many tokens a step as the draft did."""
    steps = math.ceil(count * sum(map(len, draft)) / sum(map(sum, draft)))
    return plan_commits([count], steps)[0] if count else []
