"""Block-wise masked diffusion (DLM-SWAI §3.3): predict, steer, rank the positions, and commit the best."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import Any, Self

import torch
from torch import Tensor

from dlmsteer.engine.jobs import Job
from dlmsteer.engine.noise import derive, uniform
from dlmsteer.engine.row import Draw, Row, Step, grouped, view_of
from dlmsteer.engine.sampling import certainty, draw, log_probs, odds_of
from dlmsteer.engine.schedule import plan_commits
from dlmsteer.engine.vetoes import Place, vetted
from dlmsteer.kernels.cache import Slot
from dlmsteer.kernels.queries import Pull, Query
from dlmsteer.kernels.tensors import download, upload
from dlmsteer.models.backbone import Backbone
from dlmsteer.steering.base import Reference
from dlmsteer.steering.combined import Controls

_LAST = -1e30  # ranks below any certainty, but above positions that are not open


class MaskedRow(Row):
    revises = False

    def __init__(self, backbone: Backbone, job: Job, *, frames: bool = False) -> None:
        super().__init__(backbone, job, frames=frames)
        blocks = defaultdict(list)
        for position in job.editable:
            blocks[job.canvas.blocks[position]].append(position)
        self._blocks = list(blocks.values())
        self.plan = plan_commits([len(block) for block in self._blocks], job.config.steps)
        self.slot: Slot | None = None
        self._reference_slot: Slot | None = None
        self._stale: set[int] | None = None  # the editable positions that were masks in the last pass; None: all is
        self._enter(0)

    def _enter(self, number: int) -> None:
        self._number = number
        visible = [position for position, first in enumerate(self.job.canvas.appears) if first <= number]
        self._begin(self._blocks[number], visible, self.plan[number])

    def _begin(self, block: list[int], visible: list[int], quotas: Sequence[int]) -> None:
        """Start to write the `block`, committing at least so many tokens in each step as `quotas` says."""
        self._block, self._visible, self.quotas = block, visible, quotas
        self.waiting = block
        self._columns = {position: column for column, position in enumerate(visible)}
        self._computed = self._plan_pass(first=True)

    def _move_on(self, step: Step) -> bool:
        masks = [position for position in self.job.editable if self.tokens[position] is None]
        self._stale = {*masks, *(each.position for each in step.draws)}
        if not masks or masks[0] > self.end(self.tokens):
            return False
        self.waiting = [position for position in self._block if self.tokens[position] is None]
        if self.waiting:
            self.quotas, self._computed = self.quotas[1:], self._plan_pass(first=False)
        else:
            self._enter(self._number + 1)
        return True

    def _plan_pass(self, *, first: bool) -> Sequence[int]:
        """Return the columns to compute. With a cache the others keep what an earlier pass gave them.

        A block's first pass refreshes the cache, and covers the masks together with the text, since a two-way model's
        keys depend on what follows. Its other passes compute the block, or under `refresh` only what has changed.
        """
        config, everything = self.job.config, range(len(self._visible))
        if not config.cache or self._stale is None or (first and not config.refresh):
            return everything
        changed = {self._columns[position] for position in self._stale if position in self._columns}
        block = {self._columns[position] for position in self._block}
        if first:
            wanted = changed.union(everything[max(0, min(block) - config.refresh) :])
            if config.refresh_ahead is not None:
                wanted = {column for column in wanted if column <= max(block) + config.refresh_ahead}
        else:
            wanted = block & changed if config.refresh else block
        return sorted(wanted | {max(0, column - self.backbone.shift) for column in wanted})

    def fork(self, branch: int) -> Self:
        forked = super().fork(branch)
        if self.slot:
            forked.slot = self._new_slot()
            forked.slot.copy_from(self.slot, len(self._visible))
        if self._reference_slot:
            forked._reference_slot = self._new_slot()
            forked._reference_slot.copy_from(self._reference_slot, len(self._visible))
        return forked

    def _new_slot(self) -> Slot:
        return self.backbone.cache.slot(self.size)

    @property
    def cost(self) -> int:
        return len(self._computed) * (2 if self.job.controls.reference else 1)

    @property
    def held(self) -> int:
        return self.size * (2 if self.job.controls.reference else 1)

    @property
    def stepper(self) -> Callable[[Sequence[Any]], Mapping[Any, Step]]:
        return unmask

    @property
    def written(self) -> int:
        return sum(token is not None for token in self.draft)

    @property
    def progress(self) -> float:
        return self.written / len(self.job.editable)

    @property
    def controls(self) -> Controls:
        return self.acting(self.written)

    def may_stop(self, position: int) -> bool:
        return self.ordinals[position] >= self.job.config.min_new_tokens

    @staticmethod
    def restrict(rows: Sequence["MaskedRow"], logits: Tensor) -> None:
        """Put -inf, which no bias can lift, into the `logits` [places, vocab] of rows that are steered alike."""
        backbone = rows[0].backbone
        stops = upload(torch.tensor(sorted(backbone.stop_ids), dtype=torch.long), backbone.device)
        too_soon = torch.tensor([not row.may_stop(position) for row in rows for position in row.waiting])
        logits += backbone.bans
        logits[:, stops] = logits[:, stops].masked_fill(upload(too_soon, backbone.device)[:, None], -torch.inf)

    def query(self) -> Query:
        if self.job.config.cache and not self.slot:
            self.slot = self._new_slot()
        mask = self.backbone.mask_id
        tokens = [mask if (token := self.tokens[position]) is None else token for position in self._visible]
        predicted = [self._columns[position] for position in self.waiting]
        pull = self._pull(tokens, reference) if (reference := self.job.controls.reference) else None
        return Query(tokens, predicted, self._computed, self.slot, self.job.controls.shifts, pull=pull)

    def _pull(self, tokens: Sequence[int], reference: Reference) -> Pull:
        """Put the reference, repeated if it is short, in the output's place, and mask as large a share of it (ILRR)."""
        if self.slot and not self._reference_slot:
            self._reference_slot = self._new_slot()
        canvas, mask = self.job.canvas, self.backbone.mask_id
        output = {  # by column. It takes in the masks that follow the last block
            column: position
            for column, position in enumerate(self._visible)
            if position in self.ordinals or (position > self.job.editable[-1] and canvas.tokens[position] is None)
        }
        noise, noisy = sum(tokens[column] == mask for column in output) / len(output), list(tokens)
        chances = uniform(derive(self.key, -4 - torch.arange(len(output)))).tolist()
        for column, token, chance in zip(output, cycle(reference.tokens), chances, strict=False):
            noisy[column] = mask if chance < noise else token
        return Pull(Query(noisy, [], self._computed, self._reference_slot), output, reference.weights, reference.reach)


def unmask(rows: Sequence[MaskedRow]) -> dict[MaskedRow, Step]:
    """One pass for all rows, draws for each group that is steered and sampled alike, and one read from the device."""
    groups = grouped(rows, lambda row: (row.controls, row.job.config))
    rows = list(chain(*groups))
    logits = rows[0].backbone.predict([row.query() for row in rows])
    parts = logits.split([sum(len(row.waiting) for row in group) for group in groups])
    proposals = [_Proposal(group, part) for group, part in zip(groups, parts, strict=True)]
    fetched = iter(download(*chain(*(proposal.wanted for proposal in proposals))))
    steps: dict[MaskedRow, Step] = {}
    for proposal in proposals:
        steps |= proposal.steps(list(islice(fetched, len(proposal.wanted))))
    return steps


class _Proposal:
    """A group's draws, on the device. Only each row's best places get one; the sure places are taken as they are."""

    def __init__(self, rows: Sequence[MaskedRow], logits: Tensor) -> None:
        backbone, controls, self._config = rows[0].backbone, rows[0].controls, rows[0].job.config
        config, device = self._config, backbone.device
        self._rows, self._places = rows, [(row, position) for row in rows for position in row.waiting]
        view = view_of(rows, [row.waiting for row in rows], [row.progress for row in rows])
        self._keys = upload(torch.cat([row.keys[row.waiting] for row in rows]), device)

        rows[0].restrict(rows, logits)
        self._steered = controls.apply_bias(view, logits)  # [places, vocab]
        self._logits = logits = controls.unsteered.apply_bias(view, logits)
        if len(self._places) == len(rows) and all(row.quotas[0] for row in rows):  # there is nothing to rank
            merit, best, steered, plain = None, torch.arange(len(rows), device=device), self._steered, logits
        else:
            best = self._best(merit := self._merit())
            steered, plain = self._steered[best], logits[best]
        self._chosen = controls.rescore(view.at(best), steered)
        tokens = draw(self._chosen, config, self._keys[best])
        self.wanted = [best, tokens, log_probs(self._chosen, tokens), log_probs(plain, tokens)]
        if config.threshold and merit is not None:
            self.wanted += self._sure(merit)

    def _merit(self) -> Tensor:
        merit = certainty(self._steered, self._config.order, self._keys)
        if not self._config.eos_last:
            return merit
        stops = upload(torch.tensor(sorted(self._rows[0].backbone.stop_ids), dtype=torch.long), merit.device)
        return merit.masked_fill((self._steered.argmax(dim=1, keepdim=True) == stops).any(dim=1), _LAST)

    def _best(self, merit: Tensor) -> Tensor:
        """Return each row's best places, as many as its quota. Ties go to the left, and NaN comes first."""
        counts = torch.tensor([len(row.waiting) for row in self._rows])
        quotas = torch.tensor([row.quotas[0] for row in self._rows])
        starts, ranks = counts.cumsum(dim=0) - counts, torch.arange(int(counts.max()))
        held, taken = ((ranks < each[:, None]).nonzero().T for each in (counts, counts.minimum(quotas)))
        held, taken, starts = (upload(each, merit.device) for each in (held, taken, starts))
        by_row = merit.new_full((len(counts), len(ranks)), -torch.inf).index_put_(tuple(held), merit)
        order = by_row.argsort(dim=1, descending=True, stable=True)
        return (starts[taken[0]] + order[tuple(taken)]).sort().values

    def _sure(self, merit: Tensor) -> list[Tensor]:
        """Say of every place whether its likeliest token is sure, and give that token's draw.

        It must pass the threshold without the bias too, since a shared bias makes neighbours sure of the same word.
        """
        tokens = self._steered.argmax(dim=1)
        with_bias, without = log_probs(self._steered, tokens), log_probs(self._logits, tokens)
        sure = (with_bias.minimum(without).exp() >= self._config.threshold) & (merit > _LAST)
        return [sure, tokens, with_bias, without]

    def steps(self, fetched: Sequence[list[Any]]) -> dict[MaskedRow, Step]:
        """Take the values of `wanted`. A sure token joins the drawn ones, but no row writes a token twice in a step."""
        draws: dict[MaskedRow, dict[int, Draw]] = {row: {} for row in self._rows}  # by place
        for place, *values in zip(*fetched[:4], strict=True):
            row, position = self._places[place]
            draws[row][place] = Draw(position, *values)
        for place, (sure, token, *values) in enumerate(zip(*fetched[4:], strict=True)):
            row, position = self._places[place]
            if sure and place not in draws[row] and all(each.token != token for each in draws[row].values()):
                draws[row][place] = Draw(position, token, *values)
        drawn = {place: number for number, place in enumerate(fetched[0])}

        def step(row: MaskedRow) -> Step:
            def place_of(number: int) -> Place:
                place = list(draws[row])[number]
                steered = self._chosen[drawn[place]] if place in drawn else self._steered[place]
                return Place(steered, self._logits[place], self._keys[place])

            found = vetted(row, list(draws[row].values()), place_of, self._config)
            if row.job.top is None:
                return found
            logits = (place_of(number).steered for number in range(len(found.draws)))
            odds = {
                each.position: odds_of(own, each.token, row.job.top)
                for each, own in zip(found.draws, logits, strict=True)
            }
            return replace(found, odds=odds)

        return {row: step(row) for row in self._rows}
