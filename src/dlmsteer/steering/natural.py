"""A paced bias that places cues as the class's own writers do: as seldom, not always the same, and not negated."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dlmsteer.attributes import habits
from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.backbones.base import Backbone
from dlmsteer.config import Config
from dlmsteer.steering.base import TokenContext, View
from dlmsteer.steering.endings import Endings
from dlmsteer.steering.pacing import AUTOMATIC_STRENGTH, PacedBias
from dlmsteer.text.claims import NEGATION

_FAVOURED = 0.3  # the share of the cues that one text may be pushed toward
_RESTING = 0.4  # nats against the others, for each unit of weight, since the model has favourites too
_CUE = 2.0  # the weight from which a token is a cue
_ENOUGH, _HOLD = 4.0, 4.0  # the weight that a text should have before it ends, and the nats against ending without
_NEGATED_TOKENS = 3


class NaturalBias(PacedBias):
    def __init__(
        self,
        table: ScoreTable,
        label: str,
        away: bool,
        weights: NDArray[np.float64],
        backbone: Backbone,
        config: Config,
    ) -> None:
        """`weights` [vocab] are those of the cues, positive toward the target."""

        def on_device(values: NDArray[np.float64]) -> Tensor:
            widened = np.pad(values, (0, backbone.width - len(values)))
            return torch.tensor(widened, dtype=torch.float32, device=backbone.device)

        super().__init__(on_device(weights), AUTOMATIC_STRENGTH, habits.own_pace(table, label, away, weights), backbone)
        self._limits = on_device(habits.boost_limits(table, label, away))
        self._turns = on_device(np.random.default_rng(0).random(len(weights)))
        self._cues = set(np.flatnonzero(weights >= _CUE).tolist())
        self._is_decisive = habits.has_decisive_cues(table, label, away)
        self._endings = Endings(backbone, config)
        if not self._is_decisive:
            self._shape = on_device(habits.shape_bias(table, label, away, backbone.vocabulary.texts))

    def bias(self, view: View, logits: Tensor) -> Tensor:
        is_favoured = (self._turns + view.variants[:, None]) % 1 < _FAVOURED  # [rows, vocab]
        resting = -_RESTING * self.weights * (self.weights >= _CUE)
        bias = torch.where(is_favoured, self.boosts(view).minimum(self._limits), resting) + self.penalties
        if not self._is_decisive:
            return (bias + self._shape)[view.owners]
        lacking = (self.weights[view.tokens] * view.written).sum(dim=1) < _ENOUGH
        return bias[view.owners] + _HOLD * self._endings.hold(view, lacking[view.owners])

    def allows(self, token: int, context: TokenContext) -> bool:
        """Refuse to bring a negation and a cue together, as in "not terrible"."""
        before, after = context.before[-_NEGATED_TOKENS:], context.after[:_NEGATED_TOKENS]
        if token in self._cues and any(map(self._negates, before)):
            return False
        return not (self._negates(token) and self._cues.intersection(after)) and super().allows(token, context)

    def _negates(self, token: int | None) -> bool:
        text = "" if token is None else self.backbone.token_texts[token].strip()
        return text in ("'t", "’t") or bool(NEGATION.fullmatch(text))
