"""Block-wise masked diffusion (DLM-SWAI §3.3): predict, steer, rank the positions, and commit the best."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dlmsteer.backbones.base import Backbone
from dlmsteer.diffusion.jobs import FIXED, Job
from dlmsteer.diffusion.noise import derive, row_keys
from dlmsteer.diffusion.sampling import certainty, draw
from dlmsteer.diffusion.schedule import plan_commits
from dlmsteer.errors import InputError
from dlmsteer.steering.base import Spot, View
from dlmsteer.steering.combined import BatchSteering
from dlmsteer.tensors import padded, true_indexes

_NEVER = 2**31  # the block in which padding appears
_LAST = -1e30  # ranks below any certainty, but above positions that are not open


class Step(NamedTuple):
    """The tokens that one step committed. Every field is [commits]."""

    rows: Tensor
    positions: Tensor
    tokens: Tensor
    steered: Tensor  # the token's log-probability, untempered
    unsteered: Tensor  # the same without the logit bias


class MaskedRun:
    """A batch of jobs with equal settings. Iterate to take its steps; clear `running[row]` to cancel a row."""

    def __init__(self, backbone: Backbone, jobs: Sequence[Job]) -> None:
        [self.settings] = {job.settings for job in jobs}
        self.backbone = backbone
        self.steering = BatchSteering([job.steering for job in jobs], backbone, self.settings)
        self.tokens = self._pad([job.tokens for job in jobs], backbone.mask_id)  # [batch, length]
        self.blocks = self._pad([job.blocks for job in jobs], FIXED)
        self.appears = self._pad([job.appears for job in jobs], _NEVER)
        self.open = self.blocks != FIXED  # editable, and not written yet
        self.running = self.open.any(dim=1)
        self.broken = torch.zeros_like(self.running)  # rows whose logits were NaN
        self.stops = torch.tensor(sorted(backbone.stop_ids), dtype=torch.long, device=backbone.device)
        # Keys count from each row's first editable position, so a longer prompt leaves the noise as it is.
        ordinals = self.open.cumsum(dim=1)
        self.keys = derive(row_keys([job.seed for job in jobs], backbone.device)[:, None], ordinals)
        self.plans = [plan_commits(_block_sizes(job), self.settings.steps) for job in jobs]

    @property
    def written(self) -> Tensor:
        return (self.blocks != FIXED) & ~self.open

    def __iter__(self) -> Iterator[Step]:
        for block in range(max(map(len, self.plans))):
            yield from self._write(block)

    def _write(self, block: int) -> Iterator[Step]:
        commits = self._pad([plan[block] if block < len(plan) else [] for plan in self.plans], 0)  # [batch, steps]
        rows = (self.running & (commits[:, 0] > 0)).nonzero()[:, 0]
        if not len(rows):
            return
        layout, attention = true_indexes(self.appears[rows] <= block)  # the position in each input column
        active = (self.blocks[rows] == block).gather(1, layout)
        cache = self.backbone.new_cache(active) if self.settings.cache else None
        for quota in commits.T:
            busy = self.running[rows] & (quota[rows] > 0)
            if not busy.all():
                if not busy.any():
                    return
                rows, layout, attention, active = rows[busy], layout[busy], attention[busy], active[busy]
                if cache is not None:
                    cache.keep(busy)
            owners, columns = (active & self.open[rows].gather(1, layout)).nonzero(as_tuple=True)
            view = self._view(rows)
            with torch.no_grad():
                with self.steering.predicting(view):
                    logits = self.backbone.logits(view.tokens.gather(1, layout), attention, owners, columns, cache)
                step = self._commit(view, owners, layout[owners, columns], logits, quota[rows])
            yield step

    def _commit(self, view: View, owners: Tensor, positions: Tensor, logits: Tensor, quota: Tensor) -> Step:
        """Rank the open positions, with ties going to the left, and draw tokens only for each row's best."""
        logits += self.backbone.bans  # -inf, which no bias can lift
        steered = self.steering.reshape(view, owners, logits)
        rows = view.rows[owners]
        keys = self.keys[rows, positions]
        merit = certainty(steered, self.settings.order, keys)
        self.broken[rows[merit.isnan()]] = True
        if self.settings.eos_last:
            merit[torch.isin(steered.argmax(dim=1), self.stops)] = _LAST
        table = merit.new_full(view.tokens.shape, -torch.inf).index_put_((owners, positions), merit)
        ranks = table.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        chosen = ((ranks[owners, positions] < quota[owners]) & ~self.broken[rows]).nonzero()[:, 0]

        rows, positions, steered, logits = rows[chosen], positions[chosen], steered[chosen], logits[chosen]
        tokens = draw(steered, self.settings, keys[chosen])
        if self.steering.vetoes:
            self._redraw_vetoed(rows, positions, tokens, steered, keys[chosen])
            logits[steered.isneginf()] = -torch.inf  # so that the two differ by the bias alone
        self.tokens[rows, positions] = tokens
        self.open[rows, positions] = False
        after_stop = (self.written & torch.isin(self.tokens, self.stops)).cumsum(dim=1) > 0
        self.running &= (self.open & ~after_stop).any(dim=1) & ~self.broken
        return Step(rows, positions, tokens, _log_chance(steered, tokens), _log_chance(logits, tokens))

    def _redraw_vetoed(self, rows: Tensor, positions: Tensor, tokens: Tensor, logits: Tensor, keys: Tensor) -> None:
        """Mend `tokens` in place. They are written one by one, so that each is checked beside the others."""
        for i, (row, position) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
            text = self.tokens[row].tolist()
            spot = Spot(text[:position], text[position + 1 :], int((self.blocks[row, :position] != FIXED).sum()))
            while not self.steering.allows(row, int(tokens[i]), spot):
                logits[i, tokens[i]] = -torch.inf
                if logits[i].isneginf().all():
                    raise InputError("The bans leave no token to write. Ban fewer words.")
                tokens[i] = draw(logits[i : i + 1], self.settings, keys[i : i + 1])[0]
            self.tokens[row, position] = tokens[i]

    def _view(self, rows: Tensor) -> View:
        written = self.written[rows]
        return View(rows, self.tokens[rows], written, written.sum(dim=1) / (self.blocks[rows] != FIXED).sum(dim=1))

    def _pad(self, rows: Sequence[Sequence[int]], filler: int) -> Tensor:
        return padded(rows, filler).to(self.backbone.device)


def _block_sizes(job: Job) -> list[int]:
    return [size for block, size in sorted(Counter(job.blocks).items()) if block != FIXED]


def _log_chance(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]
