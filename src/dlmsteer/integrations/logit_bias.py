"""DLM-SWAI's constant bias for other samplers: as an API's `logit_bias`, or as transformers' logits processor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from transformers import LogitsProcessor

from dlmsteer.errors import InputError, check_number
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.steering import swai
from dlmsteer.steering.base import Steering
from dlmsteer.steering.bias import TokenBias
from dlmsteer.steering.scores import cues

_LARGEST_BIAS = 100  # that OpenAI's API takes


def sparse_bias(steering: Sequence[Steering], vocabulary: Vocabulary, clip: float, limit: int) -> dict[int, float]:
    """Return DLM-SWAI's bias at the `limit` tokens that best tell the classes apart, by z-score and log-odds together.

    The largest scores would not do: they are those of the commonest words, such as "and", which only start loops.
    """
    check_number("clip", clip, 0)
    check_number("limit", limit, 1, whole=True)
    bias = np.zeros(vocabulary.size)
    weights = np.zeros(vocabulary.size)
    for method in steering:
        if not isinstance(method, TokenBias):
            raise InputError(f"{type(method).__name__} ({method.target}) is no score table, so it has no logit bias.")
        bias += method.vector(vocabulary.size, clip, Backbone.paper_strength).numpy()
        cue_weights = cues(method.table, method.label, clip).weights
        weights[: len(cue_weights)] += method.signed(Backbone.paper_strength) * cue_weights
    bias = bias.clip(-_LARGEST_BIAS, _LARGEST_BIAS).round(3)
    bias[sorted(vocabulary.added)] = 0
    ranked = np.argsort(-np.abs(weights), kind="stable")
    return {int(token): float(bias[token]) for token in ranked[bias[ranked] != 0][:limit]}


@dataclass
class BiasProcessor(LogitsProcessor):
    """A score table on an autoregressive model: the comparison of DLM-SWAI's Appendix D.4."""

    steering: TokenBias
    clip: float
    default_strength: float  # λ, unless the steering has one
    _vector: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._vector is None:  # the head's width and device show only now
            self._vector = self.steering.vector(scores.shape[-1], self.clip, self.default_strength).to(scores.device)
        return swai.apply_bias(scores, self._vector)
