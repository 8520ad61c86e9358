"""DLM-SWAI: add a class's token scores to the logits at every step."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from dlmsteer.attributes.table import ScoreTable
from dlmsteer.backbones.base import Backbone
from dlmsteer.backbones.vocabulary import Vocabulary
from dlmsteer.settings import Settings
from dlmsteer.steering.base import Control, Steering, View


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenBias(Steering):
    table: ScoreTable

    @property
    def scores(self) -> Tensor:
        return torch.tensor(self.table.scores[self.table.classes.index(self.label)])

    def vector(self, width: int, clip: float, automatic: float) -> Tensor:
        """Return b = λ · clip(s, −τ, τ) (DLM-SWAI §3.3), with 0 at ids that have no token."""
        bias = self.signed(automatic) * self.scores.clamp(-clip, clip)
        return torch.nn.functional.pad(bias, (0, width - len(bias)))

    def identity(self) -> object:
        return [super().identity(), hashlib.sha256(self.table.scores.tobytes()).hexdigest()[:16]]

    def check(self, vocabulary: Vocabulary) -> None:
        self.table.check_vocabulary(vocabulary)

    def bind(self, backbone: Backbone, settings: Settings) -> Control:
        return _FixedBias(self.vector(backbone.width, settings.clip, backbone.paper_strength).to(backbone.device))


@dataclass
class _FixedBias(Control):
    vector: Tensor

    def bias(self, view: View, owners: Tensor, logits: Tensor) -> Tensor:
        return self.vector
