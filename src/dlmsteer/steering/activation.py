"""The activation baseline: add a class's direction to the residual stream on every pass."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dlmsteer.attributes.directions import Directions
from dlmsteer.backbones.base import Backbone
from dlmsteer.errors import InputError
from dlmsteer.settings import Settings, parse_layers
from dlmsteer.steering.base import Control, Steering, View

AUTOMATIC_STRENGTH = 0.5


@dataclass(frozen=True, eq=False, kw_only=True)
class ActivationSteering(Steering):
    """The strength is the length of the shift, as a share of a typical state's, split evenly over the layers."""

    directions: Directions

    def identity(self) -> object:
        return [super().identity(), hashlib.sha256(self.directions.vectors.tobytes()).hexdigest()[:16]]

    def bind(self, backbone: Backbone, settings: Settings) -> Control:
        vectors = torch.tensor(self.directions.vectors[self.directions.classes.index(self.label)])
        depth, name = len(backbone.layers), backbone.vocabulary.name
        same_tokens = backbone.vocabulary.fingerprint == self.directions.fingerprint
        if not same_tokens or vectors.shape != (depth, backbone.module.config.hidden_size):
            raise InputError(
                f"These directions were made for {self.directions.model}, and do not fit {name}. "
                f"Refit them: dlmsteer fit-activations CORPUS --model {name} -o FILE"
            )
        chosen = parse_layers(settings.layers) if settings.layers else range(depth // 2, depth * 3 // 4 + 1)
        if settings.layers and max(chosen) >= depth:
            raise InputError(f"{name} has the layers 0 to {depth - 1}, so it cannot steer at {settings.layers}.")
        shifts = vectors * self.signed(AUTOMATIC_STRENGTH) / len(chosen)
        return _Shifts({backbone.layers[layer]: shifts[layer] for layer in chosen})


@dataclass
class _Shifts(Control):
    shifts: dict[torch.nn.Module, Tensor]

    @contextmanager
    def predicting(self, view: View, used: Tensor) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, shift in self.shifts.items():
                hooks.enter_context(layer.register_forward_hook(partial(_add, shift, used)))
            yield


def _add(shift: Tensor, used: Tensor, _module: Any, _arguments: Any, output: Any) -> None:
    states = output[0] if isinstance(output, tuple) else output  # [rows, length, hidden]
    states += used.to(states)[:, None, None] * shift.to(states)
