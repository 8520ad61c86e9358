"""The models that `dlmsteer train` makes: a stock masked LM, whose config says how it was trained."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from dlmsteer.config import MASKED, SIMPLEX, TELLING_TIMES, Config, FamilyPresets
from dlmsteer.errors import InputError
from dlmsteer.models.families.masked_lm import MaskedLM
from dlmsteer.models.kernels.hooks import LayerVisitor
from dlmsteer.models.vocabulary import Vocabulary

KEY = "dlmsteer"
VERSION = 1
_PRESETS = {  # by the process that it was trained for
    "masked": FamilyPresets(
        default={**MASKED, "order": "random", "top_k": 40, "temperature": 0.85},
        fast={"threshold": 0.9},
        simplex={"steps": None, "time_start": TELLING_TIMES[1], "time_end": TELLING_TIMES[0]},
        finishes_sentence=False,
    ),
    # Self-conditioning on the guided prediction repeats words. On the other, edits fade, which allocation limits.
    "simplex": FamilyPresets(
        default={**SIMPLEX, "self_condition": "unguided", "allocation": "adaptive"}, fast={"steps": 16}
    ),
    "uniform": FamilyPresets(
        default={"steps": 64, "time_power": 2.0, "guide_method": "first-order", "guide_strength": 2.0},
        fast={"steps": 16},
    ),
}


@dataclass(frozen=True, kw_only=True)
class Card:
    """The entry `dlmsteer` of config.json."""

    process: str
    timesteps: int  # T
    token_times: bool  # whether the network is told each token's own timestep
    lengths: list[int]  # how many training texts had each number of tokens
    version: int = VERSION


class Denoiser(MaskedLM):
    """It was trained on whole texts and has no EOS, so the length of its output is chosen first."""

    paper_strength = 0.2

    def __init__(self, module: Any, vocabulary: Vocabulary) -> None:
        super().__init__(module, vocabulary)
        entry = getattr(module.config, KEY)
        if entry["version"] > VERSION:
            raise InputError(f"{vocabulary.name} was trained by a newer dlmsteer. Upgrade to use it.")
        self.card = Card(**entry)
        self.process = self.card.process
        presets = _PRESETS[self.process]
        self.presets = replace(presets, default={**presets.default, "max_new_tokens": len(self.card.lengths) - 1})

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        return KEY in config and super().matches(kind, config, name)

    def output_length(self, prompt: int, config: Config, seed: tuple[int, ...]) -> int:
        """Sample from the training texts' lengths, among those that the prompt and the settings allow."""
        shortest = max(1, config.min_new_tokens)
        counts = self.card.lengths[prompt + shortest : prompt + config.max_new_tokens + 1]
        if not any(counts):
            return config.max_new_tokens
        return shortest + random.Random(str(seed)).choices(range(len(counts)), counts)[0]

    def can_write(self, text: str) -> bool:
        return "\ufffd" not in text

    @property
    def embeddings(self) -> Tensor:
        """The input embeddings [vocab, hidden]."""
        return self.module.get_input_embeddings().weight

    def timed_logits(
        self,
        tokens: Tensor,
        attention: Tensor,
        sequences: Tensor,
        positions: Tensor,
        noisy: Tensor,
        times: Tensor,
        visit: LayerVisitor | None = None,
    ) -> Tensor:
        """Return logits [positions, vocab] where the input is `noisy` [positions, hidden], at t/T = `times`.

        The other positions hold their clean `tokens` [batch, length]. Time is embedded as a multiple of the mask token,
        so a checkpoint needs no new weight, and a pretrained model starts out reading noise as partly masked.
        """
        timed = noisy + times[:, None] * self.embeddings[self.mask_id]
        clean = self.module.get_input_embeddings()(tokens)
        inputs = clean.index_put((sequences, positions), timed.to(clean.dtype))
        return self.logits(inputs, attention, sequences, positions, visit=visit)
