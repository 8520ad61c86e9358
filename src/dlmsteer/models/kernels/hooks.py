"""How a pass reaches inside a stock model. The hooks are installed once, and read the calling thread's own pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dlmsteer.models.kernels.cache import Query
from dlmsteer.models.kernels.packing import Packing

ATTENTION = "dlmsteer_sdpa"
LayerVisitor = Callable[[int, Tensor], None]  # takes a layer's number and its output, which it may change in place


@dataclass
class Pass:
    wanted: tuple[Tensor, Tensor]  # the rows and columns of the hidden states that go on to the output head
    packing: Packing | None
    visit: LayerVisitor | None
    selected: bool = False  # stays False for a model that bypasses its own trunk module, as OPT does


_CURRENT: ContextVar[Pass | None] = ContextVar("dlmsteer pass", default=None)


@contextmanager
def passing(current: Pass) -> Iterator[Pass]:
    token = _CURRENT.set(current)
    try:
        yield current
    finally:
        _CURRENT.reset(token)


def in_turn(first: LayerVisitor | None, second: LayerVisitor | None) -> LayerVisitor | None:
    if not (first and second):
        return first or second

    def both(layer: int, states: Tensor) -> None:
        first(layer, states)
        second(layer, states)

    return both


def install(trunk: torch.nn.Module, layers: torch.nn.ModuleList) -> None:
    """Outside `passing`, the module behaves as it did. A copy of it keeps its hooks."""
    _hook_once(trunk, _select)
    for number, layer in enumerate(layers):
        _hook_once(layer, partial(_visit, number))


def _hook_once(module: Any, hook: Callable[..., None]) -> None:
    if not getattr(module, "_dlmsteer_hook", False):
        module._dlmsteer_hook = True
        module.register_forward_hook(hook)


def _select(_module: Any, _arguments: Any, output: Any) -> None:
    if current := _CURRENT.get():
        hidden, current.selected = output.last_hidden_state, True
        output.last_hidden_state = hidden[tuple(each.to(hidden.device) for each in current.wanted)][None]


def _visit(number: int, _module: Any, _arguments: Any, output: Any) -> None:
    if (current := _CURRENT.get()) and current.visit:
        current.visit(number, output[0] if isinstance(output, tuple) else output)


def attend(heads: Sequence[Tensor], batch: int, mask: Tensor | None, scale: float) -> Tensor:
    """Compute a fused layer's attention. Its queries, keys and values are [batch × length, heads, head size]."""
    queries, keys, values = heads
    if (current := _CURRENT.get()) and current.packing:
        return current.packing.attend(queries, keys, values, scale)
    queries, keys, values = (each.unflatten(0, (batch, -1)).transpose(1, 2) for each in heads)
    return scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True).transpose(1, 2)


def _attend_for_stock(
    module: torch.nn.Module, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if (current := _CURRENT.get()) and current.packing:
        query, keys, values = (each[0].transpose(0, 1) for each in (query, keys, values))
        return current.packing.attend(query, keys, values, options.get("scaling"))[None], None
    return sdpa_attention_forward(module, query, keys, values, attention_mask, **options | {"is_causal": False})


def _mask(**options: Any) -> Tensor | None:
    """Always build a padded pass's mask. To find out that none is needed would make the host wait for the device."""
    if (current := _CURRENT.get()) and current.packing:
        return None
    return sdpa_mask(**options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


AttentionInterface.register(ATTENTION, _attend_for_stock)
AttentionMaskInterface.register(ATTENTION, _mask)


def with_references(queries: Sequence[Query]) -> list[Query]:
    """Return the rows of a pass: the queries, and then their references, which predict nothing."""
    return [*queries, *(query.pull.reference for query in queries if query.pull)]


def pulling(queries: Sequence[Query], *, is_packed: bool) -> LayerVisitor | None:
    """Return what adds α · (pool(h_ref) − pool(h)) after the chosen layers (ILRR, arXiv 2601.21647), or else None.

    `pool` averages over nearby columns of the output, so that meaning carries over and single words do not. With a
    cache, those are the columns that this pass computes.
    """
    if not any(query.pull for query in queries):
        return None
    rows = with_references(queries)
    starts = [0, *accumulate(len(row.computed) for row in rows)]
    pairs, references = [], iter(range(len(queries), len(rows)))
    for number, query in enumerate(queries):
        if pull := query.pull:
            places = [place for place, column in enumerate(query.computed) if column in pull.columns]
            columns = torch.tensor([query.computed[place] for place in places])
            near = ((columns[:, None] - columns).abs() <= pull.reach).float()
            own, other = (
                (0, torch.tensor(places) + starts[row]) if is_packed else (row, columns)
                for row in (number, next(references))
            )
            pairs.append((pull.weights, near / near.sum(dim=1, keepdim=True), own, other))

    def pull_states(layer: int, states: Tensor) -> None:
        for weights, pool, own, other in pairs:
            if layer in weights:
                gap = pool.to(states.device) @ (states[other] - states[own]).float()  # [columns, hidden]
                states[own] += (weights[layer] * gap).to(states.dtype)

    return pull_states
