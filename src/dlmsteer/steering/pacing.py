"""A token bias that pushes only while the text is behind its target, and never rewards the same token twice."""

from dataclasses import dataclass

from torch import Tensor

from dlmsteer.steering.base import Control, View

# Strengths and evidence are in the units of `attributes.cues`: a strong cue such as "terrible" weighs about 7.
AUTOMATIC_STRENGTH = 3.0
_MOST_STRENGTH = 4.5  # beyond this, a larger λ only makes the push start sooner
_HEAD_START = 9.0  # the evidence wanted before anything is written
_FULL_PUSH = 15.0  # the shortfall at which the whole strength applies
_REPEAT = 0.15  # the penalty for each earlier use of a token, without which a cue can start a loop of its own
_MEMORY = 48  # how many of the last tokens count, so that a long text stays steered throughout


@dataclass
class PacedBias(Control):
    """The text is to gather `pace` of evidence a token. Boosts scale with its shortfall; penalties always hold."""

    weights: Tensor  # [vocab]
    strength: float
    pace: float

    def bias(self, view: View, owners: Tensor, logits: Tensor) -> Tensor:
        recent = (view.written & (view.written.flip(1).cumsum(dim=1).flip(1) <= _MEMORY)).float()
        shortfall = _HEAD_START + ((self.pace - self.weights[view.tokens]) * recent).sum(dim=1, keepdim=True)
        push = (self.strength * (shortfall / _FULL_PUSH).clamp(0, 1)).clamp(max=_MOST_STRENGTH)  # [rows, 1]
        uses = recent.new_zeros(len(recent), len(self.weights)).scatter_add_(1, view.tokens, recent)
        boosts = (push * self.weights.clamp(min=0)).masked_fill_(uses > 0, 0)
        penalties = self.weights.clamp(max=0) - _REPEAT * uses
        return (boosts + min(self.strength, AUTOMATIC_STRENGTH) * penalties)[owners]
