"""Score tables as the `logit_bias` of an API, which is constant, and holds only a few hundred tokens."""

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

_LARGEST = 100  # that OpenAI's API takes


def sparse_bias(steering: Sequence[Steering], vocabulary: Vocabulary, clip: float, limit: int) -> dict[int, float]:
    """Return DLM-SWAI's bias at the `limit` tokens that are the most decisive cues, those first.

    The largest scores would not do: they are those of the commonest words, such as "and", which only start loops.
    """
    check_number("clip", clip, 0)
    check_number("limit", limit, 1, whole=True)
    bias, weights = np.zeros((2, vocabulary.size))
    for each in steering:
        if not isinstance(each, TokenBias):
            raise InputError(f"{type(each).__name__} ({each.target}) is no score table, so it has no logit bias.")
        bias += each.vector(vocabulary.size, clip, Backbone.paper_strength).numpy()
        own = cues(each.table, each.label, clip).weights
        weights[: len(own)] += each.signed(Backbone.paper_strength) * own
    bias = bias.clip(-_LARGEST, _LARGEST).round(3)
    bias[sorted(vocabulary.added)] = 0
    ranked = np.argsort(-np.abs(weights), kind="stable")
    return {int(token): float(bias[token]) for token in ranked[bias[ranked] != 0][:limit]}


# The same score table on an autoregressive model: the comparison of DLM-SWAI's Appendix D.4.


@dataclass
class BiasProcessor(LogitsProcessor):
    steering: TokenBias
    clip: float
    automatic: float

    def __post_init__(self) -> None:
        self._vector: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._vector is None:  # the head's width and device show only now
            self._vector = self.steering.vector(scores.shape[-1], self.clip, self.automatic).to(scores.device)
        return swai.apply_bias(scores, self._vector)
