"""What a row asks of a pass, and which columns its attention may read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from dlmsteer.models.kernels.cache import Slot


@dataclass(frozen=True)
class Query:
    """What one row asks of a pass. A column is a place in `tokens`."""

    tokens: Sequence[int]
    predicted: Sequence[int]  # the columns whose logits are wanted
    computed: Sequence[int]  # the columns that go through the model, rising; the others are read from the `slot`
    slot: Slot | None = None
    shifts: Mapping[int, Tensor] = field(default_factory=dict)  # by layer: what to add to the residual stream
    two_way: int | None = None  # from this column on, each attends as if it were the last
    pull: "Pull | None" = None

    @property
    def outlooks(self) -> Sequence[int]:
        """The column from which each computed one attends."""
        if self.two_way is None:
            return self.computed
        return [column if column < self.two_way else len(self.tokens) - 1 for column in self.computed]


class Pull(NamedTuple):
    """Another row, with the same columns, toward whose hidden states a query's are moved."""

    reference: Query
    columns: Collection[int]  # that move
    weights: Mapping[int, float]  # by layer
    reach: int


class Pattern(NamedTuple):
    """Which columns a layer lets a column attend to."""

    reach: int | None = None  # the furthest; None: any
    block: int | None = None  # it sees its own block of this size, and earlier ones; None: all

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        distance = (queries - keys).abs()
        near = torch.ones_like(distance, dtype=torch.bool) if self.reach is None else distance <= self.reach
        return near if self.block is None else near & (keys // self.block <= queries // self.block)
