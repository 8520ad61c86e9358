"""Pulling a row's hidden states toward those of a reference that goes through the model in the same pass."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dlmsteer.kernels.hooks import LayerVisitor
from dlmsteer.kernels.queries import Query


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
