"""A pass over rows of any lengths with no padding: the tokens to compute lie end to end, as one sequence.

Every layer but attention treats tokens one by one, so only attention has to know which row each belongs to.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dlmsteer.backbones.cache import Page, Slot, size_class
from dlmsteer.backbones.tensors import padded, upload


@dataclass(frozen=True)
class Query:
    """What one row asks of a pass. A column is a place in `tokens`."""

    tokens: Sequence[int]
    predicted: Sequence[int]  # the columns whose logits are wanted
    computed: Sequence[int]  # the columns that go through the model, rising; the others are read from the `slot`
    slot: Slot | None = None
    shifts: Mapping[int, Tensor] = field(default_factory=dict)  # by layer: what to add to the residual stream


class Pattern(NamedTuple):
    """Which columns a layer lets a column attend to."""

    reach: int | None = None  # the furthest; None: any
    block: int | None = None  # it sees its own block of this size, and earlier ones; None: all

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        distance = (queries - keys).abs()
        near = torch.ones_like(distance, dtype=torch.bool) if self.reach is None else distance <= self.reach
        return near if self.block is None else near & (keys // self.block <= queries // self.block)


class Packing:
    """The layout of one pass, worked out on the host, and the attention that follows it."""

    def __init__(self, queries: Sequence[Query], patterns: Sequence[Pattern], device: torch.device) -> None:
        """`patterns` has an entry for each layer."""
        self._patterns, self._calls = patterns, 0
        starts = [0, *accumulate(len(query.computed) for query in queries)]
        self.rows = upload(torch.tensor([row for row, query in enumerate(queries) for _ in query.computed]), device)
        self.columns = upload(torch.tensor([column for query in queries for column in query.computed]), device)
        members = defaultdict(list)
        for query, start in zip(queries, starts, strict=False):
            members[query.slot.page if query.slot else size_class(len(query.tokens))].append((query, start))
        self._blocks = [_Block(each, set(patterns), device) for each in members.values()]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """Compute the next layer's attention. All tensors are [tokens, heads, head size]."""
        layer, self._calls = self._calls, self._calls + 1
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        for block in self._blocks:
            block.attend(layer, self._patterns[layer], queries, keys, values, scale, output)
        return output


class _Block:
    """The rows that share a page, or that have no cache and a similar length. They attend as one padded batch."""

    def __init__(self, members: Sequence[tuple[Query, int]], patterns: set[Pattern], device: torch.device) -> None:
        first = members[0][0].slot
        self._page: Page | None = first.page if first else None
        lanes = [query.slot.index if query.slot else number for number, (query, _) in enumerate(members)]
        self._slots = slice(min(lanes), max(lanes) + 1)  # those in between that sit this pass out are computed idly

        size = max(lanes) + 1 - min(lanes)
        sources: list[Sequence[int]] = [[] for _ in range(size)]  # per lane: its tokens' places in the packed sequence
        columns: list[Sequence[int]] = [[] for _ in range(size)]
        lengths = [1] * size
        for (query, start), lane in zip(members, (lane - self._slots.start for lane in lanes), strict=True):
            sources[lane], columns[lane] = range(start, start + len(query.computed)), query.computed
            lengths[lane] = len(query.tokens)
        grid, real = padded(sources, 0), padded(sources, -1) >= 0  # [lanes, width]
        column_grid = padded(columns, min(each[0] for each in columns if each))
        real_lanes, ranks = real.nonzero(as_tuple=True)
        self._shape = grid.shape
        self._grid: Tensor | slice = upload(grid.flatten(), device)
        self._real = [upload(each, device) for each in (grid[real], real_lanes, ranks, column_grid[real])]
        start = int(grid[0, 0])
        if real.all() and torch.equal(grid.flatten(), torch.arange(start, start + grid.numel())):
            self._grid = slice(start, start + grid.numel())  # the tokens lie as the batch needs them, so none is copied

        self._masks: dict[Pattern, tuple[slice, Tensor | None]] = {}
        keys = torch.arange(max(lengths))
        for pattern in patterns:  # a local layer reads only the keys that some query can reach
            allowed = pattern.allows(column_grid[:, :, None], keys) & (keys < torch.tensor(lengths)[:, None, None])
            used = allowed.any(dim=(0, 1)).nonzero()[:, 0]
            span = slice(int(used[0]), int(used[-1]) + 1)
            self._masks[pattern] = (
                span,
                None if allowed[:, :, span].all() else upload(allowed[:, None, :, span], device),
            )

    def attend(
        self,
        layer: int,
        pattern: Pattern,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        output: Tensor,
    ) -> None:
        (size, width), (span, mask) = self._shape, self._masks[pattern]
        sources, lanes, ranks, columns = (each.to(queries.device) for each in self._real)
        if self._page:
            all_keys, all_values = (each[self._slots] for each in self._page.layer(layer, keys, values))
            own = self._grid if isinstance(self._grid, slice) else sources
            all_keys[lanes, :, columns], all_values[lanes, :, columns] = keys[own], values[own]
        else:
            all_keys, all_values = self._batched(keys), self._batched(values)
        # Heads that share their keys are stacked as more queries of one head, so that no key is copied.
        sharing = queries.shape[1] // keys.shape[1]
        stacked = self._batched(queries).reshape(size, keys.shape[1], sharing * width, -1)
        if mask is not None:
            mask = (mask if 1 in (sharing, width) else mask.repeat(1, 1, sharing, 1)).to(queries.device)
        result = scaled_dot_product_attention(stacked, all_keys[:, :, span], all_values[:, :, span], mask, scale=scale)
        result = result.reshape(size, queries.shape[1], width, -1).transpose(1, 2)  # [lanes, width, heads, head size]
        if isinstance(self._grid, slice):
            output[self._grid].view_as(result).copy_(result)
        else:
            output[sources] = result[lanes, ranks]

    def _batched(self, packed: Tensor) -> Tensor:
        """From [tokens, heads, head size] to [lanes, heads, width, head size]."""
        grid = self._grid if isinstance(self._grid, slice) else self._grid.to(packed.device)
        return packed[grid].unflatten(0, self._shape).transpose(1, 2)
