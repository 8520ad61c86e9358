"""DLM-SWAI: add a class's token scores to the logits at every step."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dlmsteer.digests import bytes_digest
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.options.presets import CUES_ALONE, NAMED, SHOWN, Tuning
from dlmsteer.options.settings import Config
from dlmsteer.scoring.base import Scorer
from dlmsteer.scoring.word_choice import CueEvidence
from dlmsteer.steering.base import Control, FixedBias, Prompt, Steering
from dlmsteer.steering.drafting import USUAL_STRENGTH, DraftBias
from dlmsteer.steering.pacing import PacedBias
from dlmsteer.steering.prose import ProseBias
from dlmsteer.styles.carrying import carried
from dlmsteer.styles.cues import cues, evidence
from dlmsteer.styles.score_table import ScoreTable
from dlmsteer.styles.style import Style
from dlmsteer.styles.wordings import wording_of


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenBias(Steering):
    table: ScoreTable = field(repr=False)

    @property
    def scores(self) -> Tensor:
        return torch.tensor(self.table.scores[self.table.classes.index(self.label)])

    def vector(self, width: int, clip: float, automatic: float) -> Tensor:
        """Return b = λ · clip(s, −τ, τ) (DLM-SWAI §3.3), with 0 at ids that have no token."""
        return _widened(self.signed(automatic) * self.scores.clamp(-clip, clip), width)

    def identity(self) -> object:
        """A built-in table is part of the release."""
        name = self.table.source.get("builtin")
        parts = [self.table.scores.tobytes(), *(each.model_dump_json().encode() for each in self.table.styles.values())]
        return [super().identity(), {"built-in": name} if name else bytes_digest(parts)]

    def check(self, vocabulary: Vocabulary) -> None:
        self.table.check_vocabulary(vocabulary)

    def carried_to(self, vocabulary: Vocabulary) -> Self:
        table = carried(self.table, vocabulary)
        return self if table is self.table else replace(self, table=table)

    def reword(self, prompt: Prompt) -> Prompt:
        """A preface has no dial, so a model that only continues text gets none where a strength is given."""
        if not prompt.instruct or self.away or self.strength == 0 or not (prompt.chat or self.strength is None):
            return prompt
        wording = wording_of(self.style)
        return prompt.worded(wording._replace(prefix=wording.preface or wording.prefix))

    @property
    def instruction(self) -> str:
        return "" if self.away else wording_of(self.style).instruction

    @property
    def style(self) -> Style:
        return self._style_among(self.table.classes, self.table.styles)

    def log_odds(self, text: str, vocabulary: Vocabulary) -> float:
        return float(self._evidence[vocabulary.encode(f" {text}")].sum())

    @cached_property
    def _evidence(self) -> NDArray[np.float64]:
        return evidence(self.table, self.label) * self.signed(USUAL_STRENGTH) / USUAL_STRENGTH

    def for_drafts(self, is_other_model: bool) -> Steering:
        return DraftBias(self.label, self.strength, self.away, table=self.table)

    def scorer(self, backbone: Backbone, config: Config, start: int) -> Scorer:
        weights = cues(self.table, self.label, config.clip).weights * (-1 if self.away else 1)
        evidence = CueEvidence(weights, backbone.vocabulary)
        return lambda texts: evidence([text[start:] for text in texts])

    def bind(self, backbone: Backbone, config: Config) -> Control:
        if config.pace == 0:
            return FixedBias(self.vector(backbone.width, config.clip, backbone.paper_strength).to(backbone.device))
        weights, scale = cues(self.table, self.label, config.clip)
        tuning = self._tuning(config)
        # At full push, a given λ makes the bias as large over running text as the paper's is.
        strength = tuning.strength if self.strength is None else self.strength * scale
        if not (strength and scale):
            return Control()
        signed = _widened(torch.tensor(-weights if self.away else weights, dtype=torch.float32), backbone.width)
        arguments = signed.to(backbone.device), strength, config.pace or tuning.pace, backbone
        is_automatic = config.pace is None and self.strength is None
        return ProseBias(*arguments, tuning.temperature) if is_automatic else PacedBias(*arguments)

    def _tuning(self, config: Config) -> Tuning:
        """The more that the prompt says of the class, the less the bias has to."""
        if not config.instruct or self.strength is not None or self.away:
            return CUES_ALONE
        return SHOWN if self.style.preface and config.pace is None else NAMED


def _widened(vector: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(vector, (0, width - len(vector)))
