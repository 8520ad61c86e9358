"""All the steering of one batch, acting as one."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import Tensor

from dlmsteer.backbones.base import Backbone
from dlmsteer.settings import Settings
from dlmsteer.steering.base import Spot, Steering, View

_EXTRA_WEIGHT = 0.25


class BatchSteering:
    """Binds each distinct steering once, however many rows share it."""

    def __init__(self, per_row: Sequence[Sequence[Steering]], backbone: Backbone, settings: Settings) -> None:
        self._floor = settings.floor
        self._controls = [
            (
                steering.bind(backbone, settings),
                torch.tensor([steering in row for row in per_row], device=backbone.device),
            )
            for steering in dict.fromkeys(chain.from_iterable(per_row))
        ]

    @contextmanager
    def predicting(self, view: View) -> Iterator[None]:
        with ExitStack() as stack:
            for control, used in self._controls:
                stack.enter_context(control.predicting(view, used[view.rows]))
            yield

    def reshape(self, view: View, owners: Tensor, logits: Tensor) -> Tensor:
        """Return the steered form of `logits` [positions, vocab], which are left as they are."""
        total = logits.new_zeros(()) if self._floor else logits  # with no limit, biases go straight onto the logits
        for control, used in self._controls:
            if (bias := control.bias(view, owners, logits)) is not None:
                total = total.addcmul(used[view.rows][owners, None], bias)
        if not self._floor:
            return total
        return _limited(logits, total, self._floor) if total.dim() else logits

    @property
    def vetoes(self) -> bool:
        return any(control.vetoes for control, _ in self._controls)

    def allows(self, row: int, token: int, spot: Spot) -> bool:
        return all(control.allows(token, spot) for control, used in self._controls if used[row])


def _limited(logits: Tensor, bias: Tensor, floor: float) -> Tensor:
    """Keep steered text plausible: boost no token under the floor, and give the model's own view more weight.

    The extra weight pays back the perplexity that cues cost. It shrinks to nothing with the bias.
    """
    below_best = logits - logits.amax(dim=1, keepdim=True)
    extra = _EXTRA_WEIGHT * bias.abs().amax(dim=1, keepdim=True).clamp(max=1)
    return below_best * (1 + extra) + torch.where(below_best < math.log(floor), bias.clamp(max=0), bias)
