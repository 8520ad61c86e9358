"""A pass over rows of any lengths with no padding: the tokens to compute lie end to end, as one sequence.

Every layer but attention treats tokens one by one, so only attention has to know which row each belongs to.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dlmsteer.models.kernels.cache import Page, Pattern, Query, size_class
from dlmsteer.models.kernels.tensors import padded, upload

# Attention in shapes that depend on each row alone, so that a row rounds alike in whatever company.
#
# Padded to another row's length, a row's sums round differently. int8 and bfloat16 then turn a difference in the last
# bit into a whole step, which grows from layer to layer until it changes the text.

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


# The kernel of torch's attention on a CPU. Unlike the public function, it gives the weight of its keys too.
_CPU_FLASH = getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


class Packing:
    """The layout of one pass, worked out on the host, and the attention that follows it."""

    def __init__(
        self, queries: Sequence[Query], patterns: Sequence[Pattern], device: torch.device, *, separate: bool = False
    ) -> None:
        """`patterns` has an entry for each layer. On a CPU, `separate` rows round alike in whatever company."""
        self._patterns, self._calls = patterns, 0
        starts = [0, *accumulate(len(query.computed) for query in queries)]
        self.rows = upload(torch.tensor([row for row, query in enumerate(queries) for _ in query.computed]), device)
        self.columns = upload(torch.tensor([column for query in queries for column in query.computed]), device)
        members = defaultdict(list)
        for query, start in zip(queries, starts, strict=False):
            members[query.slot.page if query.slot else size_class(len(query.tokens))].append((query, start))
        self._blocks = [
            SeparateRows(each)
            if separate and not (isinstance(place, Page) and place.shared_prefix)
            else _Block(each, set(patterns), device)
            for place, each in members.items()
        ]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """Compute the next layer's attention. All tensors are [tokens, heads, head size]."""
        layer, self._calls = self._calls, self._calls + 1
        arguments = layer, self._patterns[layer], queries, keys, values, scale
        if len(self._blocks) == 1 and self._blocks[0].is_in_order:
            return self._blocks[0].attend(*arguments)
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        for block in self._blocks:
            output[block.sources(queries.device)] = block.attend(*arguments)
        return output


class _Layout(NamedTuple):
    """Where a block's tokens lie. A lane is a row of its padded batch, which is [lanes, width]."""

    grid: Tensor  # for each cell of the batch: the place of its token in the packed sequence
    sources: Tensor  # for each real token: that place,
    cells: Tensor  # its cell,
    slots: Tensor  # and its slot and column in the page
    columns: Tensor
    masks: Mapping[Pattern, Tensor]  # [lanes, 1, width, keys], for the patterns that hide any of the keys read


class _Block:
    """The rows that share a page, or that have no cache and a similar length. They attend as one padded batch."""

    def __init__(self, members: Sequence[tuple[Query, int]], patterns: set[Pattern], device: torch.device) -> None:
        first = members[0][0].slot
        self._page: Page | None = first.page if first else None
        start = self._page.start if self._page else 0
        lanes = [query.slot.index if query.slot else number for number, (query, _) in enumerate(members)]
        self._slots = slice(min(lanes), max(lanes) + 1)  # those in between that sit this pass out are computed idly

        size = max(lanes) + 1 - min(lanes)
        sources: list[Sequence[int]] = [[] for _ in range(size)]  # per lane: its tokens' places in the packed sequence
        columns: list[Sequence[int]] = [[] for _ in range(size)]
        outlooks, lengths = columns.copy(), [1] * size
        for (query, place), lane in zip(members, (lane - self._slots.start for lane in lanes), strict=True):
            sources[lane], columns[lane] = range(place, place + len(query.computed)), query.computed
            outlooks[lane], lengths[lane] = query.outlooks, len(query.tokens)
        grid, real = padded(sources, 0), padded(sources, -1) >= 0
        column_grid, outlook_grid = (padded(own, min(each[0] for each in own if each)) for own in (columns, outlooks))
        self._shape = grid.shape
        # If so, the block's tokens open the packed sequence just as the batch needs them, and none is copied.
        self.is_in_order = bool(real.all()) and torch.equal(grid.flatten(), torch.arange(grid.numel()))

        self._spans: dict[Pattern, slice] = {}  # the keys that are read, as the page counts them
        masks, keys = {}, torch.arange(max(lengths))
        for pattern in patterns:  # a local layer reads only the keys that some query can reach
            allowed = pattern.allows(outlook_grid[:, :, None], keys) & (keys < torch.tensor(lengths)[:, None, None])
            used = allowed.any(dim=(0, 1)).nonzero()[:, 0]
            low, high = 0 if start else int(used[0]), int(used[-1]) + 1
            self._spans[pattern] = slice(low, high - start)
            if not allowed[:, :, low:high].all():
                masks[pattern] = allowed[:, None, :, low:high]
        cells, slots = real.flatten().nonzero()[:, 0], real.nonzero()[:, 0] + self._slots.start
        self._layout = _Layout(grid.flatten(), grid[real], cells, slots, column_grid[real] - start, masks)
        self._copies: dict[torch.device, _Layout] = {}
        self.on(device)

    def on(self, device: torch.device) -> _Layout:
        """A model's layers may lie on several devices."""
        if device not in self._copies:
            grid, sources, cells, slots, columns = (upload(each, device) for each in self._layout[:5])
            masks = {pattern: upload(mask, device) for pattern, mask in self._layout.masks.items()}
            self._copies[device] = _Layout(grid, sources, cells, slots, columns, masks)
        return self._copies[device]

    def sources(self, device: torch.device) -> Tensor:
        return self.on(device).sources

    def attend(
        self, layer: int, pattern: Pattern, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None
    ) -> Tensor:
        """Return the attention of the block's real tokens, in the order of their `sources`."""
        (size, width), span, layout = self._shape, self._spans[pattern], self.on(queries.device)
        as_they_lie = self.is_in_order and len(queries) == size * width
        if self._page:
            all_keys, all_values = self._page.layer(layer, keys, values)
            for stored, new in ((all_keys, keys), (all_values, values)):
                stored[layout.slots, :, layout.columns] = new if as_they_lie else new[layout.sources]
            all_keys, all_values = all_keys[self._slots, :, span], all_values[self._slots, :, span]
        else:
            padded_pair = (keys, values) if as_they_lie else (keys[layout.grid], values[layout.grid])
            all_keys, all_values = (each.unflatten(0, self._shape)[:, span].transpose(1, 2) for each in padded_pair)
        # Heads that share their keys are stacked as more queries of one head, so that no key is copied.
        heads, sharing = queries.shape[1], queries.shape[1] // keys.shape[1]
        stacked = (queries if as_they_lie else queries[layout.grid]).view(size, width, heads, -1).transpose(1, 2)
        stacked = stacked.reshape(size, keys.shape[1], sharing * width, -1)
        if (mask := layout.masks.get(pattern)) is not None and 1 not in (sharing, width):
            mask = mask.repeat(1, 1, sharing, 1)
        if self._page and self._page.shared_prefix:
            prefix = self._page.shared_prefix.layer(layer)
            result = _attend_after(prefix, stacked, all_keys, all_values, mask, scale, pattern.reach is not None)
        else:
            result = scaled_dot_product_attention(stacked, all_keys, all_values, mask, scale=scale)
        result = result.reshape(size, heads, width, -1).transpose(1, 2).flatten(0, 1)
        return result if as_they_lie else result[layout.cells]


def _attend_after(
    prefix: tuple[Tensor, Tensor],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float | None,
    is_windowed: bool = True,
) -> Tensor:
    """Attend to a shared prefix [heads, columns, head size], read once for all lanes, and then to each lane's own."""
    first_keys, first_values, keys, values = (each.float() for each in (*prefix, keys, values))
    dtype = queries.dtype  # in half precision, scores would lose their differences or overflow
    queries = queries.float() * (scale or queries.shape[-1] ** -0.5)  # [lanes, heads, queries, head size]
    (lanes, heads, width, size), length = queries.shape, first_keys.shape[1]
    own, own_weight = _attend_part(queries, keys, values, None if mask is None else mask[..., length:])
    first_mask = None
    if is_windowed and mask is not None:
        first_mask = mask[:, 0, :, :length].expand(lanes, width, length).flatten(0, 1)
    together = queries.transpose(0, 1).reshape(1, heads, lanes * width, size)
    first, first_weight = (
        each.reshape(heads, lanes, width, -1).transpose(0, 1)
        for each in _attend_part(together, first_keys[None], first_values[None], first_mask)
    )
    return own.lerp_(first, (first_weight - own_weight[..., None]).sigmoid_()).to(dtype)


def _attend_part(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the attention to some of the keys, and the logarithm of their weight, by which such parts are joined."""
    penalties = None if mask is None else torch.where(mask, 0.0, torch.finfo(queries.dtype).min)
    if _CPU_FLASH and queries.is_cpu and keys.shape == values.shape:
        return _CPU_FLASH(queries, keys, values, attn_mask=penalties, scale=1.0)
    scores = queries @ keys.mT
    scores = scores if penalties is None else scores.add_(penalties)
    return scores.softmax(dim=-1) @ values, scores.logsumexp(dim=-1)
