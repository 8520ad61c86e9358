"""All the steering of one batch, acting as one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import Tensor

from dlmsteer.backbones.base import Backbone
from dlmsteer.settings import Settings
from dlmsteer.steering.base import Steering, View


class BatchSteering:
    """Binds each distinct steering once, however many rows share it."""

    def __init__(self, per_row: Sequence[Sequence[Steering]], backbone: Backbone, settings: Settings) -> None:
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
        steered = logits
        for control, used in self._controls:
            if (bias := control.bias(view, owners, logits)) is not None:
                steered = steered.addcmul(used[view.rows][owners, None], bias)
        return steered
