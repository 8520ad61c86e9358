"""A token bias that pushes only while the text is behind its target, and cannot drive it into a loop."""

from dataclasses import dataclass

from torch import Tensor

from dlmsteer.models.backbone import Backbone
from dlmsteer.options.presets import CUES_ALONE, VARIED_TEMPERATURE
from dlmsteer.steering.base import Control, TokenContext, View
from dlmsteer.steering.loops import repeats

# These are in the units of `styles.cues`: a strong cue such as "terrible" weighs about 7.
_MOST_STRENGTH = 3.2  # beyond this, a larger λ only makes the push start sooner
_HEAD_START = 9.0  # the evidence wanted before anything is written
_FULL_PUSH = 15.0  # the shortfall at which the whole strength applies
_MEMORY = 48  # how many of the last tokens count, so that a long text stays steered throughout


@dataclass
class PacedBias(Control):
    """`pace` is the evidence wanted for each token written. Boosts grow with the shortfall; penalties always hold."""

    weights: Tensor  # [vocab]
    strength: float
    pace: float
    backbone: Backbone
    suited_temperature: float = VARIED_TEMPERATURE

    def bias(self, view: View, logits: Tensor) -> Tensor:
        return self.boosts(view).add_(self.penalties).index_select(0, view.owners)

    @property
    def penalties(self) -> Tensor:
        return min(self.strength, CUES_ALONE.strength) * self.weights.clamp(max=0)

    def boosts(self, view: View) -> Tensor:
        """Return [rows, vocab]."""
        recent = (view.written & (view.written.flip(1).cumsum(dim=1).flip(1) <= _MEMORY)).float()
        shortfall = _HEAD_START + ((self.pace - self.weights[view.tokens]) * recent).sum(dim=1, keepdim=True)
        push = (self.strength * (shortfall / _FULL_PUSH).clamp(0, 1)).clamp(max=_MOST_STRENGTH)  # [rows, 1]
        return (push * self.weights.clamp(min=0)).scatter_reduce_(1, view.tokens, 1 - recent, "prod")  # none twice

    def importance(self, view: View) -> Tensor:
        return self.weights[view.tokens]

    def allows(self, token: int, context: TokenContext) -> bool:
        return context.is_sure or not repeats(self.backbone, token, context)
