"""What a rewrite aims at: which words speak against the target, and what may take their place."""

import re
from collections.abc import Sequence

import numpy as np

from dlmsteer.backbones.base import Backbone
from dlmsteer.names import fold
from dlmsteer.steering.bans import WordBan
from dlmsteer.steering.base import Steering
from dlmsteer.steering.bias import TokenBias
from dlmsteer.steering.guidance import Guidance
from dlmsteer.tasks.rewriting.claims import NEGATION, NUMBER, carries_claim
from dlmsteer.tasks.rewriting.pieces import Piece, flatten
from dlmsteer.tasks.rewriting.spreading import spread_evidence
from dlmsteer.words import tidy

# Evidence is in nats for the target.
AGAINST = -0.8  # a word at or under this may be edited
GLARING = -2.0  # a word at or under this puts a text off target, whatever else it says
_FAINT = 0.4  # weaker evidence is mostly topic and grammar, and would add up to outvote the real cues
_USUAL_STRENGTH = 0.5  # a larger λ scales the evidence up, so that more words are edited
_BANNED = -1000.0


class Goal:
    def __init__(self, steering: Sequence[Steering], backbone: Backbone, flip: bool | None) -> None:
        """`flip` says whether claims may be reversed. None allows it for an attribute of positive and negative."""
        biases = [each for each in steering if isinstance(each, TokenBias) and each.strength != 0]
        self.bans = [each.pattern for each in steering if isinstance(each, WordBan)]
        self._guides = [each for each in steering if isinstance(each, Guidance) and each.strength != 0]
        self.has_target = bool(biases or self._guides)
        classes = [*(bias.table.classes for bias in biases), *(guide.classifier.labels for guide in self._guides)]
        polar = any({"positive", "negative"} <= {*map(fold, names)} for names in classes)
        self.flip = polar if flip is None else flip
        self._vocabulary = backbone.vocabulary
        scaled = (
            bias.signed(_USUAL_STRENGTH) / _USUAL_STRENGTH * spread_evidence(bias.table, bias.label, backbone)
            for bias in biases
        )
        self._tokens = sum(scaled, np.zeros(backbone.vocabulary.size))
        self._words: dict[str, float] = {}

    def weigh(self, pieces: Sequence[Piece]) -> list[float]:
        """Return each piece's evidence. Punctuation and protected words have none, since they will not change."""
        weights = [0 if piece.protected else self._word(flatten([piece]).strip()) for piece in pieces]
        texts = [tidy(piece.space + piece.text) for piece in pieces]
        starts = np.cumsum([0, *map(len, texts)])
        for match in (match for ban in self.bans for match in ban.finditer("".join(texts))):
            first, last = np.searchsorted(starts, [match.start(), match.end() - 1], side="right") - 1
            weights[first : last + 1] = [_BANNED] * (last + 1 - first)
        return weights

    def margin(self, pieces: Sequence[Piece]) -> float:
        """Return the guides' log-odds for the target, which are evidence that no single word holds."""
        return self._margins([pieces])[0]

    def blame(self, pieces: Sequence[Piece]) -> list[float]:
        """Add to each piece's evidence its effect on the margin, when read from the left and from the right."""
        weights, cuts = self.weigh(pieces), range(len(pieces) + 1)
        if not self._guides:
            return weights
        left, right = self._margins([pieces[:cut] for cut in cuts]), self._margins([pieces[cut:] for cut in cuts])
        effects = (np.diff(left) - np.diff(right)) / 2
        return [
            own + effect * piece.text[0].isalpha() for own, effect, piece in zip(weights, effects, pieces, strict=True)
        ]

    def _margins(self, texts: Sequence[Sequence[Piece]]) -> list[float]:
        total = np.zeros(len(texts))
        for guide in self._guides:
            own, rest = guide.log_chances(guide.classifier.logits([flatten(pieces).strip() for pieces in texts]))
            total += (own - rest).numpy()
        return total.tolist()

    def is_met(self, pieces: Sequence[Piece]) -> bool:
        weights = self.weigh(pieces)
        return sum(weights) + self.margin(pieces) >= 0 and min(weights, default=0) > GLARING

    def editable(self, pieces: Sequence[Piece], weights: Sequence[float]) -> list[bool]:
        """Say which pieces may be edited. What a negation denies is part of the claim, unless it is glaring."""
        open_, negated = [], False
        for piece, weight in zip(pieces, weights, strict=True):
            claim = carries_claim(piece.text) or (negated and weight > GLARING)
            free = self.flip or weight == _BANNED or not claim
            open_.append(weight <= AGAINST and free and not (piece.protected or piece.tried))
            negated = bool(NEGATION.search(piece.text))
        return open_

    def may_write(self, token: int, replaced: str) -> bool:
        """A fill is of whole words. It adds no number or claim, is not against the target, and is no respelling."""
        spelling = self._vocabulary.texts[token]
        text = spelling.strip()
        if (
            not re.fullmatch(r"[ '’][^\W\d_]{2,}| [aAI]|['’]s|,", spelling)
            or NUMBER.search(text)
            or self._tokens[token] <= -_FAINT
        ):
            return False
        if len(text) > 2 and text[:4].lower() in [word[:4] for word in replaced.lower().split()]:
            return False
        return self.flip or not ((spelling != text and carries_claim(text)) or text in ("'t", "’t"))

    def _word(self, word: str) -> float:
        """Add up the word's tokens, as typed or in lower case, whichever the table knows better."""
        if word not in self._words:
            spellings = self._vocabulary.encode_all([f" {word}", f" {word.lower()}"]) if word[0].isalpha() else []
            weight = max((float(self._tokens[ids].sum()) for ids in spellings if ids), key=abs, default=0)
            self._words[word] = weight if abs(weight) >= _FAINT else 0
        return self._words[word]
