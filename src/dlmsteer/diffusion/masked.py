"""Block-wise masked diffusion (DLM-SWAI §3.3): predict, steer, rank the positions, and commit the best.

With revision, the draft's tokens are then masked again, each at the rate of its own timestep, and rewritten.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dlmsteer.backbones.base import Backbone
from dlmsteer.diffusion.allocation import Allocator
from dlmsteer.diffusion.jobs import FIXED, Job
from dlmsteer.diffusion.noise import derive, uniform
from dlmsteer.diffusion.run import NEVER, Run, Step
from dlmsteer.diffusion.sampling import certainty
from dlmsteer.diffusion.schedule import plan_commits, plan_times
from dlmsteer.steering.base import View
from dlmsteer.tensors import true_indexes

_LAST = -1e30  # ranks below any certainty, but above positions that are not open
_HORIZON = 1000  # T, for the allocation policies


class MaskedRun(Run):
    def __init__(self, backbone: Backbone, jobs: Sequence[Job], *, snapshots: bool = False) -> None:
        super().__init__(backbone, jobs, snapshots=snapshots)
        self.revises = self.settings.revisions > 0
        self.plans = [plan_commits(_block_sizes(job), self.settings.steps) for job in jobs]
        self.may_stop = self.editable.cumsum(dim=1) > self.settings.min_new_tokens

    def __iter__(self) -> Iterator[Step]:
        for block in range(max(map(len, self.plans))):
            commits = [plan[block] if block < len(plan) else [] for plan in self.plans]
            yield from self._write(self.blocks == block, self.appears <= block, commits, 0)
        if self.revises:
            yield from self._revise()

    def _revise(self) -> Iterator[Step]:
        allocator = Allocator(self.settings, _HORIZON, self.tokens)
        times = plan_times(self.settings, self.settings.revisions)
        visible, revisable = (self.appears != NEVER) & ~self.open, self.written & ~self.ended
        self.may_stop[:] = False
        noisy = self.tokens.masked_fill(self.editable, self.backbone.mask_id)
        for number, time in enumerate(times):
            rows = self.running.nonzero()[:, 0]
            if not len(rows):
                return
            nowhere = rows[:0]
            view = self._view(rows, nowhere, nowhere, torch.ones_like(rows), number)
            span = times[number - 1] if number else 1.0, time
            snapshot = self._allocate(allocator, view, number, span, noisy[rows], self.tokens[rows])
            if number == self.settings.revisions:
                self.running[:] = False
            yield Step(nowhere, nowhere, nowhere, nowhere.float(), nowhere.float(), snapshot)

            self.keys = derive(self.keys, number)
            again = revisable & self.running[:, None] & (uniform(derive(self.keys, -2)) < allocator.times)
            self.open |= again
            self.tokens[again] = self.backbone.mask_id
            noisy = self.tokens.clone()
            commits = [
                self._refill_plan(count, plan)
                for count, plan in zip(again.sum(dim=1).tolist(), self.plans, strict=True)
            ]
            yield from self._write(again, visible, commits, number + 1)

    def _refill_plan(self, count: int, draft: Sequence[Sequence[int]]) -> list[int]:
        """Commit as many tokens a step as the draft did."""
        steps = math.ceil(count * sum(map(len, draft)) / sum(map(sum, draft)))
        return plan_commits([count], steps)[0] if count else []

    def _write(self, block: Tensor, visible: Tensor, plans: Sequence[Sequence[int]], turn: int) -> Iterator[Step]:
        """Write the `block`, in which each row commits as its plan says. The draft is turn 0, and revisions follow."""
        commits = self._pad([[*plan, 0] for plan in plans], 0)  # [batch, steps]
        rows = (self._unfinished() & (commits[:, 0] > 0)).nonzero()[:, 0]
        if not len(rows):
            return
        layout, attention = true_indexes(visible[rows])  # the position in each input column
        active = block[rows].gather(1, layout) & attention
        cache = self.backbone.new_cache(active) if self.settings.cache else None
        for quota in commits.T:
            busy = (self._unfinished() & (quota > 0))[rows]
            if not busy.all():
                if not busy.any():
                    return
                rows, layout, attention, active = rows[busy], layout[busy], attention[busy], active[busy]
                if cache is not None:
                    cache.keep(busy)
            owners, columns = (active & self.open[rows].gather(1, layout)).nonzero(as_tuple=True)
            done = self.written[rows].sum(dim=1)
            share = torch.zeros_like(done) if turn else done / self.editable[rows].sum(dim=1)
            progress = (turn + share) / (1 + self.settings.revisions)
            view = self._view(rows, owners, layout[owners, columns], progress, done + turn * NEVER)
            with torch.no_grad():
                with self.steering.predicting(view):
                    logits = self.backbone.logits(view.tokens.gather(1, layout), attention, owners, columns, cache)
                step = self._commit_best(view, logits, quota[rows])
            self.running &= ~self.broken if self.revises else self._unfinished()
            yield step

    def _unfinished(self) -> Tensor:
        return self.running & ~self.broken & (self.open & ~self.ended).any(dim=1)

    def _commit_best(self, view: View, logits: Tensor, quota: Tensor) -> Step:
        """Rank the open positions, with ties going to the left, and draw tokens only for each row's best."""
        owners, positions, rows = view.owners, view.positions, view.rows[view.owners]
        logits += self.backbone.bans  # -inf, which no bias can lift
        logits[:, self.stops] = logits[:, self.stops].masked_fill(~self.may_stop[rows, positions, None], -torch.inf)
        steered = self.steering.reshape(view, logits)
        keys = self.keys[rows, positions]
        merit = certainty(steered, self.settings.order, keys)
        self.broken[rows[merit.isnan()]] = True
        if self.settings.eos_last:
            merit[torch.isin(steered.argmax(dim=1), self.stops)] = _LAST
        table = merit.new_full(view.tokens.shape, -torch.inf).index_put_((owners, positions), merit)
        ranks = table.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        chosen = ((ranks[owners, positions] < quota[owners]) & ~self.broken[rows]).nonzero()[:, 0]
        return self._commit(view.at(chosen), logits[chosen], steered[chosen], keys[chosen], self.settings, vet=True)


def _block_sizes(job: Job) -> list[int]:
    return [size for block, size in sorted(Counter(job.blocks).items()) if block != FIXED]
