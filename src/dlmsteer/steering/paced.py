"""Our additions to DLM-SWAI: the preface, pacing, the prose bias and the floor. None of this is in the paper.

The paper's bias is constant, and at a strength that steers well it can drive a text into a loop of style words. These
mechanisms keep the text fluent. `--preset paper` uses none of them.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from dlmsteer.attributes.style import Style, wording_of
from dlmsteer.config import MASKED, VARIED_TEMPERATURE, Config
from dlmsteer.models.backbone import Backbone
from dlmsteer.steering.base import Control, Prompt, Steering, TokenContext, View
from dlmsteer.steering.prose import is_prose, repeats
from dlmsteer.steering.scores import Cues
from dlmsteer.text.words import is_grammar


class Tuning(NamedTuple):
    """The settings of a paced bias, where the user and the model's family leave them open."""

    strength: float  # the most that multiplies a token's weight
    pace: float  # the evidence wanted for each token written
    temperature: float


class Constants(NamedTuple):
    """Every tuned number of this file. Evidence is how much a token speaks for a class: about 7 for "terrible"."""

    # By what the prompt says of the class: nothing, its name, or a preface of two texts.
    cues_alone: Tuning = Tuning(strength=2.1, pace=MASKED["pace"], temperature=0.45)
    named: Tuning = Tuning(strength=2.1, pace=0.3, temperature=0.45)
    shown: Tuning = Tuning(strength=0.85, pace=0.3, temperature=0.25)

    max_strength: float = 3.2  # beyond this, a larger λ only makes the push start sooner
    head_start: float = 9.0  # the evidence wanted before anything is written
    full_push: float = 15.0  # the shortfall of evidence at which the whole strength applies
    window: int = 48  # how many of the last tokens count, so that a long text stays steered throughout

    favoured_share: float = 0.3  # of the style words, toward which each of several samples is pushed
    word_penalty: float = 1.1  # nats against a word, for each time that the text has it
    function_word_penalty: float = 0.3  # the same for a word such as "the"


CONSTANTS = Constants()


# The preface


def with_preface(prompt: Prompt, steering: Steering, style: Style) -> Prompt:
    """Tell the model the class: by an instruction in a chat, or else by a hidden preface of texts in that style.

    A preface cannot be made weaker or stronger, so it is left out where the user has given a strength.
    """
    if not prompt.instruct or steering.away or steering.strength == 0:
        return prompt
    if not prompt.chat and steering.strength is not None:
        return prompt
    wording = wording_of(style)
    return prompt.worded(wording._replace(prefix=wording.preface or wording.prefix))


# Without a preface, a masked LM takes a text for part of a web page, and drifts into headings and dates.
PLAIN_PREFACE = """Everyday notes:

1. The market was busy today, so we came home early. The walk back took an hour.

2. Good to hear from you! I have moved our meeting to Tuesday. Let me know if that suits you.

3."""


def with_plain_preface(prompt: Prompt) -> Prompt:
    """Show the model texts in no particular style, for a prompt that no steering has given a preface."""
    return prompt._replace(text=f"{PLAIN_PREFACE} {prompt.text}")


def tuning_for(steering: Steering, style: Style, config: Config) -> Tuning:
    """Choose the default settings. The more that the prompt says of the class, the weaker the bias can be."""
    if not config.instruct or steering.strength is not None or steering.away:
        return CONSTANTS.cues_alone
    if style.preface and config.pace is None:  # a family leaves the pace open where it only continues text
        return CONSTANTS.shown
    return CONSTANTS.named


# Pacing


@dataclass
class PacedBias(Control):
    """A bias that boosts style words only while the text has too few. Its penalties always hold."""

    weights: Tensor  # [vocab], each token's evidence for the class
    strength: float
    pace: float  # the evidence wanted for each token written
    backbone: Backbone
    suited_temperature: float = VARIED_TEMPERATURE

    def bias(self, view: View, logits: Tensor) -> Tensor:
        bias = self.boosts(view)  # [sequences, vocab]
        bias += self.penalties
        return bias.index_select(0, view.owners)

    @property
    def penalties(self) -> Tensor:
        """The bias against the tokens of other classes [vocab]."""
        return min(self.strength, CONSTANTS.cues_alone.strength) * self.weights.clamp(max=0)

    def boosts(self, view: View) -> Tensor:
        """Return the bias toward the class's tokens [sequences, vocab], which grows as the text falls behind `pace`."""
        age = view.written.flip(1).cumsum(dim=1).flip(1)  # [sequences, length], 1 at the last token written
        recent = (view.written & (age <= CONSTANTS.window)).float()
        missing = (self.pace - self.weights[view.tokens]) * recent
        shortfall = CONSTANTS.head_start + missing.sum(dim=1, keepdim=True)  # [sequences, 1]
        push = self.strength * (shortfall / CONSTANTS.full_push).clamp(0, 1)
        boosts = push.clamp(max=CONSTANTS.max_strength) * self.weights.clamp(min=0)
        return boosts.scatter_reduce_(1, view.tokens, 1 - recent, "prod")  # a recent token is not boosted again

    def importance(self, view: View) -> Tensor:
        return self.weights[view.tokens]

    def allows(self, token: int, context: TokenContext) -> bool:
        """Refuse a token that would start a loop, unless the unsteered model is sure of it."""
        return context.is_sure or not repeats(self.backbone, token, context)


# The prose bias


@dataclass
class ProseBias(PacedBias):
    """A paced bias for a model that only continues text, which keeps it from saying the same few things."""

    offsets: Tensor | None = None  # [vocab], random. Added to a sample's random number, they pick its style words

    def varied(self) -> Self:
        offsets = torch.rand(len(self.weights), generator=torch.Generator().manual_seed(0))
        temperature = CONSTANTS.cues_alone.temperature
        return replace(self, suited_temperature=temperature, offsets=offsets.to(self.weights.device))

    def bias(self, view: View, logits: Tensor) -> Tensor:
        bias = self.boosts(view)  # [sequences, vocab]
        if self.offsets is not None:
            is_favoured = (self.offsets + view.variants[:, None]) % 1 < CONSTANTS.favoured_share
            bias *= is_favoured
        bias += self.penalties
        repetition = self._repetition_penalties[view.tokens] * view.readable  # [sequences, length]
        bias.scatter_add_(1, view.tokens, -repetition)
        return bias[view.owners]

    def allows(self, token: int, context: TokenContext) -> bool:
        """Refuse loops and what is not prose. The prompt counts as written, so that no text echoes its preface."""
        with_prompt = context._replace(written=len(context.before))
        return is_prose(self.backbone, token, context) and super().allows(token, with_prompt)

    @cached_property
    def _repetition_penalties(self) -> Tensor:
        """What each token loses for each time that the text has it [vocab]."""
        penalties = [_repetition_penalty(text.strip().lower()) for text in self.backbone.token_texts]
        return torch.tensor(penalties, dtype=torch.float32, device=self.weights.device)


def _repetition_penalty(word: str) -> float:
    if not word.isalpha():
        return 0.0
    return CONSTANTS.function_word_penalty if is_grammar(word) else CONSTANTS.word_penalty


def paced_control(steering: Steering, cues: Cues, tuning: Tuning, backbone: Backbone, config: Config) -> Control:
    """Build a table's paced bias. It is the prose bias if neither a strength nor a pace was given."""
    # At full push, a given λ makes the bias as large over running text as the paper's is.
    strength = tuning.strength if steering.strength is None else steering.strength * cues.scale
    if not (strength and cues.scale):
        return Control()
    weights = torch.tensor(-cues.weights if steering.away else cues.weights, dtype=torch.float32)
    weights = pad(weights, (0, backbone.width - len(weights))).to(backbone.device)
    pace = config.pace or tuning.pace
    if config.pace is None and steering.strength is None:
        return ProseBias(weights, strength, pace, backbone, tuning.temperature)
    return PacedBias(weights, strength, pace, backbone)


# The floor


def floored(bias: Tensor, logits: Tensor, floor: float) -> Tensor:
    """Return the bias [positions, vocab] with no boost for a token under `floor` times as likely as the likeliest."""
    is_plausible = logits >= logits.amax(dim=1, keepdim=True) + math.log(floor)
    return torch.where(is_plausible, bias, bias.clamp(max=0))
