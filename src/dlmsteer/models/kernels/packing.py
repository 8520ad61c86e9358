"""Sequence packing: the tokens of all sequences go through the model end to end, as one, with no padding.

Every layer but attention treats tokens one by one, so only attention has to know which sequence each belongs to.
It sorts the sequences into batches, each of which is one call of the attention kernel. A sequence's KV cache is a slot,
which is one row of a page: the tensors that sequences of similar length share.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dlmsteer.models.kernels.cache import Page, Query, size_class
from dlmsteer.models.kernels.tensors import padded, upload

# A kernel sums what is left over from its tiles in another order, so batch-invariant shapes are multiples of these.
KEY_STEP = 16
_QUERY_STEP = 4
# The kernel of torch's attention on a CPU. Unlike the public function, it also gives the scores' logsumexp.
_CPU_FLASH = getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


class Pattern(NamedTuple):
    """Which positions a layer lets a token attend to."""

    window: int | None = None  # the furthest distance, to either side; None: any
    block: int | None = None  # it sees its own block of this size, and earlier ones; None: all

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the attention mask between two tensors of positions, which broadcast."""
        distance = (queries - keys).abs()
        near = torch.ones_like(distance, dtype=torch.bool) if self.window is None else distance <= self.window
        return near if self.block is None else near & (keys // self.block <= queries // self.block)

    def span(self, first: int, last: int, length: int) -> range:
        """Return the positions, in a sequence of `length`, that the tokens from `first` to `last` attend to."""
        window = length if self.window is None else self.window
        block_end = length if self.block is None else (last // self.block + 1) * self.block
        return range(max(0, first - window), min(length, last + window + 1, block_end))


class _Member(NamedTuple):
    """A sequence in an attention batch."""

    row: int  # its slot in the page, or with no KV cache its number in the group
    tokens: range  # where its computed tokens lie among the packed ones
    positions: Sequence[int]  # from which each of them attends
    length: int  # how many keys it has


class _Batch(NamedTuple):
    """One call of the attention kernel. Heads that share their keys are stacked as more queries, to copy no key."""

    page: Page | None
    shape: tuple[int, ...]  # of the queries: [rows, key heads, stacked queries, head size]
    key_index: tuple[slice, slice, slice] | Tensor  # into the page, or else [rows, keys] into the packed tokens
    mask: Tensor | None  # added to the scores, [rows, 1, stacked queries, keys]
    prefix_mask: Tensor | None  # the same, for the keys of the page's shared prefix


class _Plan(NamedTuple):
    """How the layers of one pattern attend. Both indexes count vectors of one head's size."""

    batches: list[_Batch]
    sizes: list[int]  # how many query vectors each batch has, with padding
    to_batches: Tensor  # gathers those from the packed [tokens × heads]
    to_packed: Tensor  # gathers the packed outputs from the batches'


class Packing:
    """The layout of one forward pass, worked out on the host, and the attention that follows it.

    Padded to another's length, a sequence's sums round differently, and int8 or bfloat16 amplifies that until the text
    changes. So with `batch_invariant`, only sequences of the same shape share a batch.
    """

    def __init__(
        self, queries: Sequence[Query], patterns: Sequence[Pattern], device: torch.device, *, batch_invariant: bool
    ) -> None:
        self._queries = queries
        self._patterns = patterns  # by layer
        self._batch_invariant = batch_invariant
        self._next_layer = 0
        self._plans: dict[tuple[Pattern, torch.device], _Plan] = {}  # a model's layers may lie on several devices
        self._writes: dict[tuple[Page, torch.device], tuple[Tensor, ...]] = {}
        self.starts = [0, *accumulate(len(query.computed) for query in queries)]
        pairs = [(number, position) for number, query in enumerate(queries) for position in query.computed]
        self.sequences, self.positions = upload(torch.tensor(pairs), device).T  # of each packed token

        self._groups: dict[Page | int, list[_Member]] = defaultdict(list)  # by page, or else by size class
        for query, start in zip(queries, self.starts, strict=False):
            group = self._groups[query.slot.page if query.slot else size_class(len(query.tokens))]
            row = query.slot.index if query.slot else len(group)
            length = len(query.tokens if query.slot else query.computed)
            group.append(_Member(row, range(start, start + len(query.computed)), _attending_from(query), length))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """Compute the next layer's attention, and cache its keys and values. All are [tokens, heads, head size]."""
        layer = self._next_layer
        self._next_layer += 1
        for page in self._groups:
            if isinstance(page, Page):
                self._store(page, layer, keys, values)
        plan = self._plan_for(self._patterns[layer], queries, key_heads=keys.shape[1])
        stacked = queries.flatten(0, 1).index_select(0, plan.to_batches).split_with_sizes(plan.sizes)
        outputs = [
            _attend_batch(batch, layer, part.view(batch.shape), keys, values, scale).flatten(0, 2)
            for batch, part in zip(plan.batches, stacked, strict=True)
        ]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output.index_select(0, plan.to_packed).view(*queries.shape[:2], -1)

    def _store(self, page: Page, layer: int, keys: Tensor, values: Tensor) -> None:
        """Write the new keys and values of a page's sequences into their slots."""
        tokens, slots, positions = self._cells(page, keys.device)
        for stored, new in zip(page.layer(layer, keys, values), (keys, values), strict=True):
            stored[slots, :, positions] = new if len(self._groups) == 1 else new[tokens]

    def _cells(self, page: Page, device: torch.device) -> tuple[Tensor, ...]:
        """Return the packed tokens that a page stores, with the slot and the position of each."""
        if (page, device) not in self._writes:
            cells = [
                (start + offset, query.slot.index, position - page.start)
                for query, start in zip(self._queries, self.starts, strict=False)
                if query.slot and query.slot.page is page
                for offset, position in enumerate(query.computed)
            ]
            self._writes[page, device] = tuple(upload(torch.tensor(cells), device).T)
        return self._writes[page, device]

    def plan_ahead(self, queries: Tensor, key_heads: int) -> tuple[list[Tensor], Hashable]:
        """Upload all that attention will need for `queries` of this shape, so that a CUDA graph can record the pass.

        Return those tensors, and the layout: all else that the kernels depend on, with the KV cache's addresses.
        """
        pages = [page for page in self._groups if isinstance(page, Page)]
        tensors = [index for page in pages for index in self._cells(page, queries.device)]
        layout: list[Hashable] = [len(self._groups), *(page.addresses for page in pages)]
        for pattern in dict.fromkeys(self._patterns):
            plan = self._plan_for(pattern, queries, key_heads)
            tensors += [plan.to_batches, plan.to_packed]
            for batch in plan.batches:
                parts = batch.key_index, batch.mask, batch.prefix_mask
                tensors += [part for part in parts if isinstance(part, Tensor)]
                layout.append(batch.page and pages.index(batch.page))
                layout += [batch.shape, *(isinstance(part, Tensor) or repr(part) for part in parts)]
        return tensors, tuple(layout)

    def _plan_for(self, pattern: Pattern, queries: Tensor, key_heads: int) -> _Plan:
        if (pattern, queries.device) not in self._plans:
            self._plans[pattern, queries.device] = self._plan(pattern, queries, key_heads)
        return self._plans[pattern, queries.device]

    def _plan(self, pattern: Pattern, queries: Tensor, key_heads: int) -> _Plan:
        """Sort the sequences into batches, with the indexes that move queries into them and outputs back."""
        batches = []
        indexes = []
        for owner, group in self._groups.items():
            page = owner if isinstance(owner, Page) else None
            invariant = self._batch_invariant and not (page and page.shared_prefix)
            parts = [group]
            if invariant:
                parts = _runs_of_one_shape(group, pattern) if page else [[member] for member in group]
            for members in parts:
                batch, index = _plan_batch(members, page, pattern, queries, key_heads, invariant)
                batches.append(batch)
                indexes.append(index)
        index = torch.cat(indexes)
        real = (index >= 0).nonzero()[:, 0]
        to_packed = real[index[real].argsort()]  # the inverse of `index`
        to_batches = index.clamp(min=0)  # padding repeats the first query, and its output is dropped
        sizes = [len(part) for part in indexes]
        return _Plan(batches, sizes, upload(to_batches, queries.device), upload(to_packed, queries.device))


def _attending_from(query: Query) -> Sequence[int]:
    """Return the position that sets each computed token's mask. A bidirectional one takes the last's, to see all."""
    if query.bidirectional_from is None:
        return query.computed
    last = len(query.tokens) - 1
    return [position if position < query.bidirectional_from else last for position in query.computed]


def _key_span(members: Sequence[_Member], pattern: Pattern, step: int) -> range:
    """Return the positions of the keys that any of the sequences reads, widened to multiples of `step`."""
    spans = [pattern.span(member.positions[0], member.positions[-1], member.length) for member in members]
    start = min(span.start for span in spans)
    stop = max(span.stop for span in spans)
    return range(start - start % step, stop + -stop % step)


def _runs_of_one_shape(group: Sequence[_Member], pattern: Pattern) -> list[list[_Member]]:
    """Split a page's sequences into runs of adjacent slots with as many queries, and the same span of key positions.

    A run is then one slice of the page, and needs no padding.
    """
    runs: list[list[_Member]] = []
    expected = None  # the row and shape with which the next sequence would join the last run
    for member in sorted(group, key=lambda member: member.row):
        shape = len(member.tokens), _key_span([member], pattern, KEY_STEP)
        if (member.row, shape) != expected:
            runs.append([])
        runs[-1].append(member)
        expected = member.row + 1, shape
    return runs


def _plan_batch(
    members: Sequence[_Member], page: Page | None, pattern: Pattern, queries: Tensor, key_heads: int, invariant: bool
) -> tuple[_Batch, Tensor]:
    """Return a batch, and the index of each of its query vectors among the packed ones, or -1 for padding."""
    by_row = {member.row: member for member in members}
    slots = slice(min(by_row), max(by_row) + 1)
    idle = members[0]._replace(tokens=range(0))  # a slot in between that sits this pass out is all padding
    rows = [by_row.get(slot, idle) for slot in range(slots.start, slots.stop)]
    query_index, offsets = _stack_queries(rows, queries.shape[1], key_heads, _QUERY_STEP if invariant else 1)

    prefix_length = page.start if page else 0
    span = _key_span(members, pattern, KEY_STEP if invariant and page else 1)
    first_key = 0 if prefix_length else span.start
    keys = torch.arange(first_key, span.stop)
    lengths = torch.tensor([[row.length] for row in rows])  # [rows, 1]
    key_index: tuple[slice, slice, slice] | Tensor
    if page:
        key_index = slots, slice(None), slice(first_key, span.stop - prefix_length)
    else:
        starts = torch.tensor([[row.tokens.start] for row in rows])
        key_index = upload(starts + keys.minimum(lengths - 1), queries.device)  # padding repeats the last key

    positions = padded([row.positions for row in rows], filler=members[0].positions[0])  # [rows, tokens]
    allowed = pattern.allows(positions[:, :, None], keys) & (keys < lengths)[:, None]  # [rows, tokens, keys]

    def additive_mask(allowed: Tensor) -> Tensor | None:
        if not invariant and allowed.all():  # with no mask, torch may choose flash attention
            return None
        mask = torch.where(upload(allowed, queries.device), 0.0, -torch.inf).to(queries.dtype)
        return mask[:, None, upload(offsets.clamp(max=positions.shape[1] - 1), queries.device)]

    mask = additive_mask(allowed[:, :, prefix_length:])
    prefix_mask = additive_mask(allowed[:, :, :prefix_length]) if prefix_length else None
    return _Batch(page, (*query_index.shape, queries.shape[2]), key_index, mask, prefix_mask), query_index.flatten()


def _stack_queries(rows: Sequence[_Member], heads: int, key_heads: int, step: int) -> tuple[Tensor, Tensor]:
    """Lay out each row's queries token by token, with all the heads that read one key head, to a multiple of `step`.

    Return their index [rows, key heads, stacked] among the packed [tokens × heads], which is -1 at padding, and
    which of a row's tokens each belongs to [stacked].
    """
    sharing = heads // key_heads
    starts = torch.tensor([row.tokens.start for row in rows])[:, None, None]
    counts = torch.tensor([len(row.tokens) for row in rows])[:, None, None]
    width = sharing * max(len(row.tokens) for row in rows)
    stacked = torch.arange(width + -width % step)
    offsets = stacked // sharing
    head_numbers = torch.arange(key_heads)[:, None] * sharing + stacked % sharing  # [key heads, stacked]
    index = (starts + offsets) * heads + head_numbers
    return index.masked_fill(offsets >= counts, -1), offsets


def _attend_batch(
    batch: _Batch, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None
) -> Tensor:
    """Attend to the page, or with none to the packed `keys` and `values`. The result has the `queries`' shape."""
    if batch.page:
        keys, values = (stored[batch.key_index] for stored in batch.page.layers[layer])
    else:
        index = cast(Tensor, batch.key_index)
        keys = keys.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)  # keys[index], faster
        values = values.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
    if batch.page and batch.page.shared_prefix:
        prefix = batch.page.shared_prefix.slot.read(layer, 0, batch.page.start)
        return _attend_after(prefix, batch.prefix_mask, queries, keys, values, batch.mask, scale)
    return scaled_dot_product_attention(queries, keys, values, batch.mask, scale=scale)


def _attend_after(
    prefix: tuple[Tensor, Tensor],
    prefix_mask: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    """Attend to a shared prefix [heads, positions, head size] and to each row's own keys, and join the two results.

    The prefix is read once, by all rows' queries as one. It computes in float32, since half-precision scores overflow.
    """
    rows, heads, width, head_size = queries.shape
    scaled = queries.float() * (scale or head_size**-0.5)
    output, log_weight = _attend_part(scaled, keys, values, mask)
    as_one_row = scaled.transpose(0, 1).reshape(1, heads, rows * width, head_size)
    prefix_mask = None if prefix_mask is None else prefix_mask.flatten(0, 2)
    prefix_output, prefix_log_weight = (
        part.reshape(heads, rows, width, -1).transpose(0, 1)
        for part in _attend_part(as_one_row, prefix[0][None], prefix[1][None], prefix_mask)
    )
    prefix_share = (prefix_log_weight - log_weight[..., None]).sigmoid_()
    return output.lerp_(prefix_output, prefix_share).to(queries.dtype)


def _attend_part(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the attention to some of the keys, and the logsumexp of their scores, which weighs it against the rest."""
    if mask is not None:
        mask = mask.float().clamp(min=torch.finfo(torch.float32).min)  # a part may be masked whole, without a NaN
    if _CPU_FLASH and queries.is_cpu and keys.shape == values.shape:
        return _CPU_FLASH(queries, keys.float(), values.float(), attn_mask=mask, scale=1.0)
    scores = queries @ keys.float().mT
    if mask is not None:
        scores += mask
    return scores.softmax(dim=-1) @ values.float(), scores.logsumexp(dim=-1)
