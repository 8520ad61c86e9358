"""OpenAI's `logit_bias` and penalties, as steering. A client means these amounts exactly, so no floor limits them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dlmsteer import Control, InputError, Steering

_INSISTENT = 10  # a logit bias from which a token is no longer refused as a repeat


@dataclass(frozen=True, eq=False, kw_only=True)
class LogitBias(Steering):
    biases: Mapping[int, float]

    def bind(self, backbone: Any, config: Any) -> Control:
        vector = torch.zeros(len(backbone.token_texts))
        if not all(0 <= token < len(vector) for token in self.biases):
            raise InputError(f"logit_bias takes this model's token ids, from 0 to {len(vector) - 1}.")
        vector[list(self.biases)] = torch.tensor(list(self.biases.values()))
        insisted = {token for token, bias in self.biases.items() if bias >= _INSISTENT}
        return _ExactBias(vector.to(backbone.device), insisted)


@dataclass
class _ExactBias(Control):
    vector: torch.Tensor
    insists_on: Collection[int]
    limited = False

    def bias(self, view: Any, logits: torch.Tensor) -> torch.Tensor:
        return self.vector


@dataclass(frozen=True, eq=False, kw_only=True)
class Penalties(Steering):
    """A token loses `frequency` for each time that the output has it so far, and `presence` if it has it at all."""

    frequency: float
    presence: float

    def bind(self, backbone: Any, config: Any) -> Control:
        return _Penalising(self.frequency, self.presence)


@dataclass
class _Penalising(Control):
    frequency: float
    presence: float
    limited = False

    def bias(self, view: Any, logits: torch.Tensor) -> torch.Tensor:
        counts = logits.new_zeros(len(view.tokens), logits.shape[1])  # [rows, vocab]
        counts.scatter_add_(1, view.tokens * view.written, view.written.to(counts.dtype))
        return -(self.frequency * counts + self.presence * counts.sign())[view.owners]
