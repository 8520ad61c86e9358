"""A sequence's controls, which are its steering methods as bound to a model, acting as one.

Biases add, the floor acts on their sum, and constraints come last. The floor and another control's wishes may override
a control that is `limited`. The constraints of one that is not are hard.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce

import torch
from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.steering import paced, swai, tta
from dlmsteer.steering.base import Control, Reference, Scheduled, Steering, TokenContext, View
from dlmsteer.steering.grammar import Grammar

_KEPT_STRENGTHS = 256  # of a schedule, whose controls are kept for the next sequences


@dataclass(frozen=True, eq=False)
class Controls:
    """All the controls of a sequence. Sequences that share one of these are steered as a batch."""

    members: Sequence[Control]
    floor: float = 0.0  # no token is boosted that is less likely than this share of the likeliest
    turns: Sequence["Controls"] = ()  # if each step uses one guide at random: for each guide, the members that act
    following: Callable[[float], "Controls"] | None = None  # under a schedule: the controls at a share of the run

    @cached_property
    def shifts(self) -> dict[int, Tensor]:
        """The sum of the controls' shifts of the residual stream, by layer."""
        total: dict[int, Tensor] = {}
        for control in self.members:
            for layer, shift in control.shifts.items():
                total[layer] = total[layer] + shift if layer in total else shift
        return total

    @property
    def grammar(self) -> Grammar | None:
        return next((control.grammar for control in self.members if control.grammar), None)

    @property
    def reference(self) -> Reference | None:
        return next((control.reference for control in self.members if control.reference), None)

    @cached_property
    def varied(self) -> "Controls":
        """The controls for one of several samples, which should differ."""
        members = [control.varied() for control in self.members]
        steady = self.following
        following = (lambda progress: steady(progress).varied) if steady else None
        return Controls(members, self.floor, [turn.varied for turn in self.turns], following)

    @cached_property
    def unsteered(self) -> "Controls":
        """The task's own controls, which act with or without steering."""
        return Controls([control for control in self.members if not control.is_steering], self.floor)

    @property
    def suited_temperature(self) -> float | None:
        """The cap on `generate`'s default temperature: the highest that any control sets."""
        return max(filter(None, (control.suited_temperature for control in self.members)), default=None)

    def apply_bias(self, view: View, logits: Tensor) -> Tensor:
        """Return the `logits` [positions, vocab] plus every control's bias. The input is not changed."""
        limited: list[Tensor] = []
        biases: list[Tensor] = []
        for control in self.members:
            bias = control.bias(view, logits)
            if bias is None:
                continue
            if self.floor and control.limited:
                limited.append(bias)
            else:
                biases.append(bias)
        if limited:
            biases.insert(0, paced.floored(reduce(torch.add, limited), logits, self.floor))
        for bias in biases:
            logits = swai.apply_bias(logits, bias)
        return logits

    def rescore(self, view: View, steered: Tensor) -> Tensor:
        """Let each control amend the `steered` logits of the positions that are about to be sampled."""
        for control in self.members:
            steered = control.rescore(view, steered)
        return steered

    def allows(self, token: int, context: TokenContext) -> bool:
        """Check a token against every control. Only a hard constraint can refuse one that a control insists on."""
        is_wanted = any(token in control.insists_on for control in self.members)
        return all((is_wanted and control.limited) or control.allows(token, context) for control in self.members)

    def hard_constraints_allow(self, token: int, context: TokenContext) -> bool:
        """Check a token against the hard constraints alone, such as bans."""
        return all(control.limited or control.allows(token, context) for control in self.members)

    def importance(self, view: View) -> Tensor:
        """Return each token's importance g [sequences, length]: the sum of the controls', each scaled from 0 to 1."""
        editable = view.written & view.readable
        total = torch.zeros_like(editable, dtype=torch.float32)
        for control in self.members:
            values = control.importance(view)
            if values is not None:
                total += tta.normalise(values, editable)
        return total

    def confidence(self, view: View) -> list[float | None]:
        """Return the mean of the guides' probabilities of their targets for each sequence, or None with no guide."""
        answers = [control.confidence(view) for control in self.members]
        given = [answer for answer in answers if answer is not None]
        return torch.stack(given).mean(dim=0).tolist() if given else [None] * len(view.tokens)


def bind_all(steering: Sequence[Steering], backbone: Backbone, config: Config) -> Controls:
    """Bind each steering to the model. One with a schedule is bound again at each strength that a step asks for."""
    scheduled = [method for method in steering if isinstance(method, Scheduled)]
    fixed = {method: method.bind(backbone, config) for method in steering if method not in scheduled}
    if not scheduled:
        return _combined(fixed, config)
    if backbone.has_own_loop:
        raise InputError(f"{backbone.vocabulary.name} has its own sampler, and no schedule. Give a number as strength.")

    def with_scheduled(current: Sequence[Steering]) -> Controls:
        return _combined(fixed | {method: method.bind(backbone, config) for method in current}, config)

    @lru_cache(_KEPT_STRENGTHS)
    def at(*strengths: float) -> Controls:
        return with_scheduled([method.at(strength) for method, strength in zip(scheduled, strengths, strict=True)])

    def following(progress: float) -> Controls:
        return at(*(float(method.schedule(progress)) for method in scheduled))

    return replace(with_scheduled([method.peak for method in scheduled]), following=following)


def _combined(controls: Mapping[Steering, Control], config: Config) -> Controls:
    """Join the controls. With `one_guide`, each step uses one guide at random, and all other steering."""
    if sum(control.reference is not None for control in controls.values()) > 1:
        raise InputError("An output can follow one like:FILE only. Join the texts in one file.")
    guides = [method for method in controls if method.is_guide and config.one_guide]
    turns = []
    for guide in guides:
        acting = [control for method, control in controls.items() if method is guide or not method.is_guide]
        turns.append(Controls(acting, config.floor))
    return Controls(list(controls.values()), config.floor, turns)
