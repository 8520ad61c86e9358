"""Token timestep allocation (TTA-Diffusion): t_i = f(i, t). A token with a small t_i gets little noise, and stays."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dlmsteer.errors import InputError
from dlmsteer.settings import Settings
from dlmsteer.tensors import min_max


class Moment(NamedTuple):
    """What a policy decides from. Tensors are [rows, length], and count only where `editable`."""

    t: float  # the global timestep, from 0 to T
    alpha: float
    editable: Tensor
    place: Tensor  # i / (N − 1) among the editable positions; 1 for a lone token
    importance: Tensor  # ĝ from 0 to 1; all 0 where nothing tells the tokens apart
    chance: Tensor  # uniform in (0, 1), from the row's seed


def constant(now: Moment) -> Tensor:
    return torch.full_like(now.place, now.t)


def linear(now: Moment) -> Tensor:
    """⌊i / (N − 1) · t⌋, so that the left settles first."""
    return (now.place * now.t + 1e-4).floor()  # the margin keeps a whole number from rounding down


def linear_reverse(now: Moment) -> Tensor:
    return linear(now._replace(place=1 - now.place))


def random(now: Moment) -> Tensor:
    return now.chance * now.t


def adaptive(now: Moment) -> Tensor:
    """α·t + (1 − α)·(1 − ĝ_i)·t, so that important tokens settle first."""
    return now.t * (1 - (1 - now.alpha) * now.importance)


def shuffled(now: Moment) -> Tensor:
    """The control for `adaptive`: the same timesteps, dealt to the tokens at random."""
    in_order = (~now.editable).byte().argsort(dim=1, stable=True)
    at_random = now.chance.masked_fill(~now.editable, 2).argsort(dim=1)
    return adaptive(now._replace(importance=now.importance.scatter(1, at_random, now.importance.gather(1, in_order))))


POLICIES: Mapping[str, Callable[[Moment], Tensor]] = {
    policy.__name__.replace("_", "-"): policy
    for policy in (constant, linear, linear_reverse, random, adaptive, shuffled)
}


class Allocator:
    """Applies a policy with the warm-up, the monotone rule and the clamp to [1, T − 1]. Its times are t/T."""

    def __init__(self, settings: Settings, horizon: int, like: Tensor) -> None:
        self._settings, self._horizon = settings, max(horizon, 2)
        self._policy = settings.allocation if callable(settings.allocation) else POLICIES[settings.allocation]
        self.times = torch.full_like(like, settings.time_start, dtype=torch.float32)  # [batch, length]

    def allocate(
        self, step: int, time: float, rows: Tensor, editable: Tensor, importance: Tensor, chance: Tensor
    ) -> Tensor:
        """Set and return the `times` of `rows`, for the noise that follows the step numbered `step`."""
        last = editable.sum(dim=1, keepdim=True) - 1
        place = torch.where(last > 0, (editable.cumsum(dim=1) - 1) / last, 1.0)
        alpha, horizon = self._settings.allocation_alpha, self._horizon
        now = Moment(time * horizon, alpha, editable, place, min_max(importance, editable), chance)
        steps = (constant if step < self._settings.allocation_warmup else self._policy)(now)
        if not isinstance(steps, Tensor) or steps.shape != place.shape:
            raise InputError("An allocation policy must return a tensor of timesteps, shaped like `editable`.")
        times = steps.float().clamp(1, horizon - 1) / horizon
        self.times[rows] = torch.minimum(times, self.times[rows]) if self._settings.monotone else times
        return self.times[rows]
