"""Attention in shapes that depend on each row alone, so that a row rounds alike in whatever company.

Padded to another row's length, a row's sums round differently. int8 and bfloat16 then turn a difference in the last
bit into a whole step, which grows from layer to layer until it changes the text.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dlmsteer.models.kernels.queries import Pattern, Query

# A kernel adds up what is left over from its vectors and tiles in another order, so rows leave none over.
KEY_STEP = 16
_QUERY_STEP = 4


class _Run(NamedTuple):
    """Rows of one shape that lie side by side, and so share a call."""

    shape: tuple[int, ...]  # of their queries: [rows, key heads, stacked queries, head size]
    keys: tuple[slice, ...]  # where their keys lie
    mask: Tensor  # what is added to their scores


class _Plan(NamedTuple):
    """How the rows attend under one pattern. Heads that share their keys are stacked as more queries of one head."""

    runs: Sequence[_Run]
    sizes: list[int]  # how many stacked queries each run has, padding included
    stacked: Tensor  # the place of each among the [tokens × heads] real ones,
    real: Tensor  # and the way back


class SeparateRows:
    """The rows that share a page, or that have no cache. Each comes with its place in the packed sequence."""

    def __init__(self, members: Sequence[tuple[Query, int]]) -> None:
        self._rows = rows = [query for query, _ in members]
        self._page = rows[0].slot.page if rows[0].slot else None
        places = [place + step for query, place in members for step in range(len(query.computed))]
        self._sources, self.is_in_order = torch.tensor(places), places[-1] == len(places) - 1
        slots = torch.tensor([row.slot.index for row in rows if row.slot for _ in row.computed])
        self._cells = slots, slice(None), torch.tensor([column for row in rows for column in row.computed])
        self._plans: dict[Pattern, _Plan] = {}

    def sources(self, device: torch.device) -> Tensor:
        return self._sources

    def attend(
        self, layer: int, pattern: Pattern, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None
    ) -> Tensor:
        """Return the attention of these rows' tokens, in the order of their `sources`."""
        if queries.shape[0] != self._sources.shape[0]:
            queries, keys, values = (each.index_select(0, self._sources) for each in (queries, keys, values))
        if pattern not in self._plans:
            self._plans[pattern] = self._plan(pattern, queries, key_heads=keys.shape[1])
        plan, size = self._plans[pattern], queries.shape[2]
        if self._page:
            all_keys, all_values = self._page.layer(layer, keys, values)
            all_keys[self._cells], all_values[self._cells] = keys, values
        else:
            all_keys, all_values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
        parts = queries.reshape(-1, size).index_select(0, plan.stacked).split_with_sizes(plan.sizes)
        results = [
            scaled_dot_product_attention(
                part.view(run.shape), all_keys[run.keys], all_values[run.keys], run.mask, scale=scale
            ).reshape(-1, size)
            for part, run in zip(parts, plan.runs, strict=True)
        ]
        return (torch.cat(results) if results[1:] else results[0]).index_select(0, plan.real).view_as(queries)

    def _plan(self, pattern: Pattern, queries: Tensor, key_heads: int) -> _Plan:
        tokens, heads, size = queries.shape
        sharing, places = heads // key_heads, torch.arange(tokens * heads)
        runs, stacked, is_real, first = [], [], [], 0
        for _, members in groupby(enumerate(self._rows), lambda each: _likeness(each[0], each[1], pattern)):
            rows = [row for _, row in members]
            count, (low, high) = len(rows[0].computed), _span(rows[0], pattern)
            padded = torch.arange(count * sharing + -(count * sharing) % _QUERY_STEP)
            own = padded % (count * sharing)  # the padding repeats a row's first queries
            by_head = places[first * heads : (first + len(rows) * count) * heads].view(len(rows), count, key_heads, -1)
            stacked.append(by_head.transpose(1, 2).flatten(2)[:, :, own].flatten())
            is_real.append((own == padded).repeat(len(rows) * key_heads))

            columns, keys = torch.tensor([row.outlooks for row in rows])[:, own // sharing], torch.arange(low, high)
            lengths = torch.tensor([len(row.tokens) for row in rows])[:, None, None]
            mask = torch.where(pattern.allows(columns[:, :, None], keys) & (keys < lengths), 0.0, -torch.inf)
            if slot := rows[0].slot:
                where = slice(slot.index, slot.index + len(rows)), slice(None), slice(low, high)
            else:
                where = slice(None), slice(None), slice(first, first + count)
            runs.append(_Run((len(rows), key_heads, len(own), size), where, mask[:, None].to(queries.dtype)))
            first += len(rows) * count
        order, real = torch.cat(stacked), torch.cat(is_real).nonzero()[:, 0]
        return _Plan(runs, list(map(len, stacked)), order, torch.empty_like(real).index_put_((order[real],), real))


def _likeness(number: int, row: Query, pattern: Pattern) -> object:
    """Return what the rows of a run have in common. Their slots must follow one another."""
    return (len(row.computed), _span(row, pattern), row.slot.index - number) if row.slot else number


def _span(row: Query, pattern: Pattern) -> tuple[int, int]:
    """Return the first column whose key a row reads, and the one after the last."""
    if not row.slot:
        return 0, len(row.computed)
    reach = len(row.tokens) if pattern.reach is None else pattern.reach
    low, high = max(0, row.computed[0] - reach), min(len(row.tokens), row.computed[-1] + reach + 1)
    return low - low % KEY_STEP, high + -high % KEY_STEP
