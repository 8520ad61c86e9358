"""The same score table on an autoregressive model: the comparison of DLM-SWAI's Appendix D.4."""

from dataclasses import dataclass

from torch import Tensor
from transformers import LogitsProcessor

from dlmsteer.steering import swai
from dlmsteer.steering.bias import TokenBias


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
