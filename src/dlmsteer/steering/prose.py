"""A paced bias for a model that only continues text, which keeps it to prose and from saying the same few things."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dlmsteer.documents.claims import is_grammar
from dlmsteer.files.caching import cached
from dlmsteer.options.presets import VARIED_TEMPERATURE
from dlmsteer.steering.base import TokenContext, View, completes_match
from dlmsteer.steering.pacing import PacedBias

_FAVOURED = 0.3  # the share of the style words that each of several samples is pushed toward
_AGAIN, _GRAMMAR_AGAIN = 1.5, 0.45  # nats against a word for each time that the text has it, and against one like "the"
# An encoder has learnt these from web pages. Once it has written one, it runs on: "(PDF) (English)", or "S.A.R.I.M."
_NOT_PROSE = re.compile(
    r"""
    [][(){}<>/\\|*_#=~@&•…]
    | [\s.,!?;:][.,!?;:]            # a mark that closes no word
    | [a-z][.,!?;:][^\s"”'’]        # or has no space after it
    | (?:\.(?:\w+|[ ]\w{1,3})){2}\. # a string of initials or numbers
    """,
    re.VERBOSE,
)
_PROSE_TOKENS = 5  # on each side, in which those are looked for


@dataclass
class ProseBias(PacedBias):
    suited_temperature: float = VARIED_TEMPERATURE
    turns: Tensor | None = None  # [vocab], from 0 to 1. An output is pushed toward the words whose turn is near its own

    def varied(self) -> Self:
        turns = torch.rand(len(self.weights), generator=torch.Generator().manual_seed(0))
        return replace(self, suited_temperature=VARIED_TEMPERATURE, turns=turns.to(self.weights.device))

    def bias(self, view: View, logits: Tensor) -> Tensor:
        bias = self.boosts(view)  # [rows, vocab]
        if self.turns is not None:
            bias *= (self.turns + view.variants[:, None]) % 1 < _FAVOURED
        bias += self.penalties
        return bias.scatter_add_(1, view.tokens, -self._costs[view.tokens] * view.readable)[view.owners]

    def allows(self, token: int, context: TokenContext) -> bool:
        """The prompt counts as written, so that no text echoes its hidden preface."""

        def faults(tokens: list[int]) -> int:
            return len(_NOT_PROSE.findall("".join(self.backbone.token_texts[each] for each in tokens)))

        is_prose = not completes_match(token, context, _PROSE_TOKENS, faults)
        return is_prose and super().allows(token, context._replace(written=len(context.before)))

    @cached_property
    def _costs(self) -> Tensor:
        """What each token loses for each time that the text has it [vocab]."""

        def count() -> NDArray[np.float32]:
            words = (text.strip().lower() for text in self.backbone.token_texts)
            costs = [word.isalpha() * (_GRAMMAR_AGAIN if is_grammar(word) else _AGAIN) for word in words]
            return np.array(costs, np.float32)

        key = ["repeat costs", self.backbone.vocabulary.identity, len(self.weights)]
        return torch.from_numpy(cached(key, count)).to(self.weights.device)
