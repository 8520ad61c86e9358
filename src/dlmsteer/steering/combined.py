"""All the steering of one batch, acting as one."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from dlmsteer.backbones.base import Backbone
from dlmsteer.settings import Settings
from dlmsteer.steering.base import Control, Spot, Steering, View
from dlmsteer.tensors import largest_size, min_max

_EXTRA_WEIGHT = 0.4


class _Bound(NamedTuple):
    control: Control
    users: list[bool]  # per row
    chances: Tensor  # [batch, 2]: the control acts on a row while the step's chance lies between these

    def used(self, view: View) -> Tensor:
        low, high = self.chances[view.rows].T
        return (low <= view.chance) & (view.chance < high)


class BatchSteering:
    """Binds each distinct steering once, however many rows share it."""

    def __init__(self, per_row: Sequence[Sequence[Steering]], backbone: Backbone, settings: Settings) -> None:
        self._floor = settings.floor
        self._bound = [
            _Bound(
                steering.bind(backbone, settings),
                [steering in row for row in per_row],
                torch.tensor([_chances(steering, row, settings) for row in per_row], device=backbone.device),
            )
            for steering in dict.fromkeys(chain.from_iterable(per_row))
        ]

    @contextmanager
    def predicting(self, view: View) -> Iterator[None]:
        with ExitStack() as stack:
            for bound in self._bound:
                stack.enter_context(bound.control.predicting(view, bound.used(view)))
            yield

    def reshape(self, view: View, logits: Tensor) -> Tensor:
        """Return the steered form of `logits` [places, vocab], which are left as they are."""
        limited = [bound for bound in self._bound if self._floor and bound.control.limited]
        total = _add_biases(limited, view, logits, logits.new_zeros(()))
        steered = _limited(logits, total, self._floor) if total.dim() else logits
        return _add_biases(
            [bound for bound in self._bound if not (self._floor and bound.control.limited)], view, logits, steered
        )

    def rescore(self, view: View, steered: Tensor) -> Tensor:
        """Let each control amend the `steered` logits of the places that are about to be drawn."""
        for bound in self._bound:
            steered = bound.control.rescore(view, bound.used(view), steered)
        return steered

    @property
    def vetoes(self) -> bool:
        return any(bound.control.vetoes for bound in self._bound)

    def allows(self, row: int, token: int, spot: Spot) -> bool:
        return all(bound.control.allows(token, spot) for bound in self._bound if bound.users[row])

    def importance(self, view: View) -> Tensor:
        """Return g [rows, length]. Each control's counts equally, whatever its scale."""
        editable = view.written & view.readable
        total = torch.zeros_like(editable, dtype=torch.float32)
        for bound in self._bound:
            used = bound.used(view)
            if (values := bound.control.importance(view, used)) is not None:
                total += min_max(values, editable & used[:, None])
        return total

    def confidence(self, view: View) -> Tensor:
        """Return the mean of each row's guides' probabilities of their targets, or NaN if it has none."""
        found = [torch.full(view.rows.shape, torch.nan, device=view.rows.device)]
        for bound in self._bound:
            if (values := bound.control.confidence(view, bound.chances[view.rows, 1] > 0)) is not None:
                found.append(values)
        return torch.stack(found).nanmean(dim=0)


def _add_biases(controls: Sequence[_Bound], view: View, logits: Tensor, total: Tensor) -> Tensor:
    for bound in controls:
        used = bound.used(view)
        if (bias := bound.control.bias(view, used, logits)) is not None:
            total = total.addcmul(used[view.owners, None], bias)
    return total


def _chances(steering: Steering, row: Sequence[Steering], settings: Settings) -> tuple[float, float]:
    """With `one_guide`, a row's guides share the steps at random. Any other steering acts on all of them."""
    if steering not in row:
        return 0.0, 0.0
    rivals = [each for each in row if each.is_guide] if settings.one_guide and steering.is_guide else [steering]
    return rivals.index(steering) / len(rivals), (rivals.index(steering) + 1) / len(rivals)


def _limited(logits: Tensor, bias: Tensor, floor: float) -> Tensor:
    """Keep steered text plausible: boost no token under the floor, and give the model's own view more weight.

    The extra weight pays back the perplexity that cues cost. It shrinks to nothing with the bias, which is overwritten.
    """
    below_best = logits - logits.amax(dim=1, keepdim=True)
    extra = _EXTRA_WEIGHT * largest_size(bias).clamp(max=1)
    implausible = (below_best < math.log(floor)).logical_and_(bias > 0)
    return below_best.mul_(1 + extra).add_(bias.masked_fill_(implausible, 0))
