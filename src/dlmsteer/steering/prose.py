"""A paced bias for a model that only continues text, which keeps it from saying the same few things."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dlmsteer.documents.claims import is_grammar
from dlmsteer.options.presets import CUES_ALONE
from dlmsteer.steering.base import TokenContext, View
from dlmsteer.steering.endings import is_prose
from dlmsteer.steering.pacing import PacedBias

_FAVOURED = 0.3  # the share of the style words that each of several samples is pushed toward
_AGAIN, _GRAMMAR_AGAIN = 1.1, 0.3  # nats against a word for each time that the text has it, and against one like "the"


@dataclass
class ProseBias(PacedBias):
    turns: Tensor | None = None  # [vocab], from 0 to 1. An output is pushed toward the words whose turn is near its own

    def varied(self) -> Self:
        turns = torch.rand(len(self.weights), generator=torch.Generator().manual_seed(0))
        return replace(self, suited_temperature=CUES_ALONE.temperature, turns=turns.to(self.weights.device))

    def bias(self, view: View, logits: Tensor) -> Tensor:
        bias = self.boosts(view)  # [rows, vocab]
        if self.turns is not None:
            bias *= (self.turns + view.variants[:, None]) % 1 < _FAVOURED
        bias += self.penalties
        return bias.scatter_add_(1, view.tokens, -self._costs[view.tokens] * view.readable)[view.owners]

    def allows(self, token: int, context: TokenContext) -> bool:
        """The prompt counts as written, so that no text echoes its hidden preface."""
        whole = context._replace(written=len(context.before))
        return is_prose(self.backbone, token, context) and super().allows(token, whole)

    @cached_property
    def _costs(self) -> Tensor:
        """What each token loses for each time that the text has it [vocab]."""
        words = (text.strip().lower() for text in self.backbone.token_texts)
        costs = [word.isalpha() and (_GRAMMAR_AGAIN if is_grammar(word) else _AGAIN) for word in words]
        return torch.tensor(costs, dtype=torch.float32, device=self.weights.device)
