"""Block-wise masked diffusion (DLM-SWAI §3.3): predict, steer, rank the positions, and commit the best."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dlmsteer.backbones.base import Backbone
from dlmsteer.backbones.cache import BlockCache
from dlmsteer.diffusion.jobs import FIXED, Job
from dlmsteer.diffusion.run import NEVER, Draw, Run, Step, redraws, scored
from dlmsteer.diffusion.sampling import certainty, draw
from dlmsteer.diffusion.schedule import plan_commits
from dlmsteer.steering.base import View
from dlmsteer.tensors import download, padded, true_indexes

_LAST = -1e30  # ranks below any certainty, but above positions that are not open


class MaskedRun(Run):
    revises = False

    def __init__(self, backbone: Backbone, jobs: Sequence[Job], *, snapshots: bool = False) -> None:
        super().__init__(backbone, jobs, snapshots=snapshots)
        self.plans = [plan_commits(_block_sizes(job), self.settings.steps) for job in jobs]
        self.may_stop = self.editable.cumsum(dim=1) > self.settings.min_new_tokens
        self._cache: BlockCache | None = None
        self._cached = torch.empty(0)  # the rows that the cache holds
        self._cached_masks = self.open.clone()  # what was open at each row's last pass

    def __iter__(self) -> Iterator[Step]:
        for block in range(max(map(len, self.plans))):
            commits = [plan[block] if block < len(plan) else [] for plan in self.plans]
            yield from self._write(self.blocks == block, self.appears <= block, commits, 0)

    def _write(self, block: Tensor, visible: Tensor, plans: Sequence[Sequence[int]], turn: int) -> Iterator[Step]:
        """Write the `block`, in which each row commits at least as its plan says. Revisions count their `turn`."""
        for number, quota in enumerate(padded(plans, 0).T):
            waiting = block & self.open
            rows = (self._unfinished() & waiting.any(dim=1)).nonzero()[:, 0]
            if not len(rows):
                return
            layout, attention = true_indexes(visible[rows])  # the position in each input column
            active, waiting = (each[rows].gather(1, layout) & attention for each in (block, waiting))
            if self.settings.cache:
                self._plan_pass(rows, layout, active, attention, first=number == 0, revising=turn > 0)
            owners, columns = waiting.nonzero(as_tuple=True)
            done = self.written[rows].sum(dim=1)
            share = torch.zeros_like(done) if turn else done / self.editable[rows].sum(dim=1)
            progress = (turn + share) / (1 + self.settings.revisions)
            view = self._view(rows, owners, layout[owners, columns], progress, done + turn * NEVER)
            there = view.to(self.backbone.device)
            with torch.no_grad():
                with self.steering.predicting(there):
                    inputs, attention, columns = map(self._up, (view.tokens.gather(1, layout), attention, columns))
                    logits = self.backbone.logits(inputs, attention, there.owners, columns, self._cache)
                step = self._commit(view, there, logits, quota[rows])
            self.running &= ~self.broken if self.revises else self._unfinished()
            yield step

    def _unfinished(self) -> Tensor:
        return self.running & ~self.broken & (self.open & ~self.ended).any(dim=1)

    def _plan_pass(
        self, rows: Tensor, layout: Tensor, active: Tensor, attention: Tensor, *, first: bool, revising: bool
    ) -> None:
        """A block's first pass refreshes the cache. The others compute the block, or under `refresh` only its masks.

        A refresh covers the masks together with the text, since a two-way model's keys depend on what follows.
        """
        recent, masks = self.settings.refresh, self._cached_masks[rows].gather(1, layout) & attention
        self._cached_masks[rows] = self.open[rows]
        if self._cache is None or (first and (revising or not recent)):
            self._cache, self._cached, wanted = self.backbone.new_cache(self.tokens.shape[1]), rows, attention
        elif first:
            since = active.byte().argmax(dim=1, keepdim=True) - recent
            wanted = masks | attention & (torch.arange(attention.shape[1]) >= since)
        else:
            wanted = active & masks if recent else active
        self._cache.select(torch.searchsorted(self._cached, rows), wanted, attention)

    def _commit(self, view: View, there: View, logits: Tensor, quota: Tensor) -> Step:
        """Draw tokens only for each row's best places, and take the sure ones as they are. `there` is on the device."""
        settings, rows, stops = self.settings, view.rows[view.owners], self._up(self.stops)
        logits += self.backbone.bans  # -inf, which no bias can lift
        logits[:, stops] = logits[:, stops].masked_fill(
            self._up(~self.may_stop[rows, view.positions, None]), -torch.inf
        )
        steered, keys = self.steering.reshape(there, logits), self._up(self.keys[rows, view.positions])
        merit = certainty(steered, settings.order, keys)
        if settings.eos_last:
            merit = merit.masked_fill((steered.argmax(dim=1, keepdim=True) == stops).any(dim=1), _LAST)
        best = self._best(view.owners, merit, quota)
        chosen = self.steering.rescore(there.at(best), steered[best])
        proposals = [best, *scored(draw(chosen, settings, keys[best]), chosen, logits[best])]
        if settings.threshold:
            extra = self._sure(logits, steered, merit)
            proposals = [torch.cat(pair) for pair in zip(proposals, extra, strict=True)]
        fetched = download(*proposals)
        taken = list(range(len(best)))
        taken += self._parallel(view, fetched, len(best)) if settings.threshold else []
        places, draws = fetched[0, taken].long(), fetched[1:, taken]

        def mend(i: int) -> Iterator[Draw]:
            own = chosen[i] if i < len(best) else steered[places[i]]
            return redraws(int(draws[0, i]), own, logits[places[i]], keys[places[i]], settings)

        return self._write_draws(rows[places], view.positions[places], draws, mend)

    def _best(self, owners: Tensor, merit: Tensor, quota: Tensor) -> Tensor:
        """Return each row's `quota` best places, from left to right. Ties go to the left, and NaN comes first."""
        counts = owners.bincount()
        starts = counts.cumsum(dim=0) - counts
        slots = self._up(owners), self._up(torch.arange(len(owners)) - starts[owners])
        table = merit.new_full((len(counts), int(counts.max())), -torch.inf).index_put_(slots, merit)
        rows, ranks = (torch.arange(table.shape[1]) < counts.minimum(quota)[:, None]).nonzero(as_tuple=True)
        order = table.argsort(dim=1, descending=True, stable=True)
        return (self._up(starts[rows]) + order[self._up(rows), self._up(ranks)]).sort().values

    def _sure(self, logits: Tensor, steered: Tensor, merit: Tensor) -> list[Tensor]:
        """Propose the likeliest token at every place, with the place set to -1 where that token is not sure.

        It must pass the threshold without the bias too, since a shared bias makes neighbours sure of the same word.
        """
        tokens, with_bias, without = scored(steered.argmax(dim=1), steered, logits)
        sure = (with_bias.minimum(without).exp() >= self.settings.threshold) & (merit > _LAST)
        return [torch.arange(len(tokens), device=tokens.device).masked_fill(~sure, -1), tokens, with_bias, without]

    def _parallel(self, view: View, proposals: Tensor, drawn: int) -> list[int]:
        """Return the sure proposals that may join the first `drawn`: no row writes a token twice in one step."""
        owners, (places, tokens) = view.owners.tolist(), proposals[:2].long().tolist()
        filled, written = set(places[:drawn]), {(owners[places[i]], tokens[i]) for i in range(drawn)}
        joining = []
        for i in range(drawn, len(places)):
            if places[i] >= 0 and places[i] not in filled and (owners[places[i]], tokens[i]) not in written:
                written.add((owners[places[i]], tokens[i]))
                joining.append(i)
        return joining


def _block_sizes(job: Job) -> list[int]:
    return [size for block, size in sorted(Counter(job.blocks).items()) if block != FIXED]
