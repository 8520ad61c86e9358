"""Steering inside a forward pass: what changes each layer's output, by shifts and by second inputs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dlmsteer.models.kernels.cache import Query
from dlmsteer.models.kernels.hooks import LayerVisitor
from dlmsteer.models.kernels.packing import Packing


def shifting(shifts: Sequence[Mapping[int, Tensor]], packing: Packing | None = None) -> LayerVisitor | None:
    """Return what adds each sequence's `shifts` [hidden] to its residual stream, or None if none has any."""

    def add(layer: int, states: Tensor) -> None:
        given = [by_layer[layer] for by_layer in shifts if layer in by_layer]
        if given:
            vectors = torch.stack([by_layer.get(layer, torch.zeros_like(given[0])) for by_layer in shifts]).to(states)
            states += vectors[packing.sequences.to(states.device)] if packing else vectors[:, None]

    return add if any(shifts) else None


def visitor_of(queries: Sequence[Query], packing: Packing | None) -> LayerVisitor | None:
    """Return what steers each layer's output, by shifts and by second inputs. Those are the last of the `queries`."""
    shift = shifting([query.shifts for query in queries], packing)
    mixes = [(number, query.companion.mix) for number, query in enumerate(queries) if query.companion]

    def states_of(number: int, states: Tensor) -> Tensor:
        start = packing.starts[number] if packing else 0
        return states[0 if packing else number, start : start + len(queries[number].computed)]

    def visit(layer: int, states: Tensor) -> None:
        for companion, (number, mix) in enumerate(mixes, start=len(queries) - len(mixes)):
            mix(layer, states_of(number, states), states_of(companion, states))
        if shift:
            shift(layer, states)

    return visit if mixes else shift
