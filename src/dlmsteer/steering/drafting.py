"""The mild bias under which a chat model drafts a rewrite."""

from dataclasses import dataclass

import numpy as np
import torch

from dlmsteer.models.backbone import Backbone
from dlmsteer.options.settings import Config
from dlmsteer.steering.base import Control, FixedBias, Steering
from dlmsteer.styles.carrying import carried
from dlmsteer.styles.cues import evidence
from dlmsteer.styles.score_table import ScoreTable

USUAL_STRENGTH = 0.5
_FAINT = 0.7  # nats of evidence that a token must pass before it is pushed at all
_MOST_PUSH, _MOST_PENALTY = 1.0, 4.0  # in nats. A stronger push makes a small model lose its topic


@dataclass(frozen=True, kw_only=True)
class DraftBias(Steering):
    table: ScoreTable

    def bind(self, backbone: Backbone, config: Config) -> Control:
        table = carried(self.table, backbone.vocabulary)
        nats = evidence(table, self.label) * self.signed(USUAL_STRENGTH) / USUAL_STRENGTH
        most = _MOST_PUSH if self.away or self.table.is_marked(self.label) else 0
        pushes = (np.sign(nats) * (np.abs(nats) - _FAINT).clip(0)).clip(-_MOST_PENALTY, most)
        return FixedBias(torch.tensor(np.pad(pushes, (0, backbone.width - len(pushes)))).float().to(backbone.device))
