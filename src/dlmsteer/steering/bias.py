"""Steering by a score table: with DLM-SWAI's constant bias, or our paced one, which eases off as style words appear."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from dlmsteer.attributes.fitting import retokenised
from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.attributes.style import Style, wording_of
from dlmsteer.config import Config
from dlmsteer.digests import bytes_digest
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.scorers import CueEvidence, Scorer
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.steering import paced, swai
from dlmsteer.steering.base import Control, FixedBias, Prompt, Steering
from dlmsteer.steering.function import LogitsFunction
from dlmsteer.steering.scores import cues, evidence, table_scores


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenBias(Steering):
    table: ScoreTable = field(repr=False)
    _journal_name = "TokenBias"

    @property
    def scores(self) -> Tensor:
        return torch.tensor(table_scores(self.table)[self.table.classes.index(self.label)])

    def vector(self, width: int, clip: float, automatic: float) -> Tensor:
        """Return DLM-SWAI's bias [width], with 0 at ids that have no token. `automatic` is the default λ."""
        bias = swai.steering_bias(self.scores, self.signed(automatic), clip)
        return pad(bias, (0, width - len(bias)))

    def using(self, function: Callable[..., Tensor]) -> Steering:
        return LogitsFunction(self.label, self.strength, self.away, function=function, table=self.table)

    def identity(self) -> object:
        """Identify a table by its scores, or by its name if it is built in."""
        name = self.table.source.get("builtin")
        if name:
            return [super().identity(), {"built-in": name}]
        styles = [style.model_dump_json().encode() for style in self.table.styles.values()]
        return [super().identity(), bytes_digest([table_scores(self.table).tobytes(), *styles])]

    def check(self, vocabulary: Vocabulary) -> None:
        self.table.check_vocabulary(vocabulary)

    def carried_to(self, vocabulary: Vocabulary) -> Self:
        table = retokenised(self.table, vocabulary)
        return self if table is self.table else replace(self, table=table)

    def reword(self, prompt: Prompt) -> Prompt:
        return paced.with_preface(prompt, self, self.style)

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
        """The nats that each token speaks for the target [vocab], scaled by the strength against the usual one."""
        return evidence(self.table, self.label) * self.signed(USUAL_STRENGTH) / USUAL_STRENGTH

    def for_drafts(self, is_other_model: bool) -> Steering:
        return DraftBias(self.label, self.strength, self.away, table=self.table)

    def scorer(self, backbone: Backbone, config: Config, start: int) -> Scorer:
        weights = cues(self.table, self.label, config.clip).weights * (-1 if self.away else 1)
        evidence = CueEvidence(weights, backbone.vocabulary)
        return lambda texts: evidence([text[start:] for text in texts])

    def bind(self, backbone: Backbone, config: Config) -> Control:
        if config.pace == 0:
            bias = self.vector(backbone.width, config.clip, backbone.paper_strength)
            return FixedBias(bias.to(backbone.device))
        tuning = paced.tuning_for(self, self.style, config)
        return paced.paced_control(self, cues(self.table, self.label, config.clip), tuning, backbone, config)


USUAL_STRENGTH = 0.5
_LEAST_EVIDENCE = 0.7  # nats of log-odds. Only the part beyond this becomes a bias
_MOST_PUSH = 1.0  # nats. A stronger push makes a small model lose its topic
_MOST_PENALTY = 4.0


@dataclass(frozen=True, kw_only=True)
class DraftBias(Steering):
    """The mild bias under which a chat model drafts a rewrite. It is our addition."""

    table: ScoreTable

    def bind(self, backbone: Backbone, config: Config) -> Control:
        table = retokenised(self.table, backbone.vocabulary)
        nats = evidence(table, self.label) * self.signed(USUAL_STRENGTH) / USUAL_STRENGTH
        has_own_words = self.away or self.table.is_marked(self.label)  # "non-toxic" has none to push toward
        excess = np.sign(nats) * (np.abs(nats) - _LEAST_EVIDENCE).clip(0)
        pushes = excess.clip(-_MOST_PENALTY, _MOST_PUSH if has_own_words else 0)
        return FixedBias(torch.tensor(np.pad(pushes, (0, backbone.width - len(pushes)))).float().to(backbone.device))
