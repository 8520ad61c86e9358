"""What a rewrite aims at: how far a sentence is from the target, and which of its words may change."""

from collections.abc import Sequence

import numpy as np

from dlmsteer.engine.runner import Runner
from dlmsteer.steering.bans import WordBan
from dlmsteer.steering.base import Steering
from dlmsteer.steering.bias import TokenBias
from dlmsteer.steering.guidance import Guidance
from dlmsteer.tasks.rewriting.claims import NEGATION, carries_claim
from dlmsteer.tasks.rewriting.lexicon import Lexicon
from dlmsteer.tasks.rewriting.pieces import Piece, flatten
from dlmsteer.text.names import fold
from dlmsteer.text.words import tidy

# Evidence is in nats for the target.
AGAINST = -0.8  # a word at or under this may be edited
GLARING = -2.0  # a word at or under this puts a text off target, whatever else it says
_PLAIN = -3.0  # a word at or under this is a judgement, whatever its opposites
_SURE = -4.5  # a word at or under this must go, whatever its synonyms
_BANNED = -1000.0


class Goal:
    def __init__(self, steering: Sequence[Steering], runner: Runner, flip: bool | None) -> None:
        """`flip` says whether claims may be reversed. None allows it for an attribute of positive and negative."""
        biases = [each for each in steering if isinstance(each, TokenBias) and each.strength != 0]
        self.bans = [each.pattern for each in steering if isinstance(each, WordBan)]
        self._guides = [each for each in steering if isinstance(each, Guidance) and each.strength != 0]
        self.has_target = bool(biases or self._guides)
        classes = [*(bias.table.classes for bias in biases), *(guide.classifier.labels for guide in self._guides)]
        polar = any({"positive", "negative"} <= {*map(fold, names)} for names in classes)
        self.flip = polar if flip is None else flip
        self.lexicon = Lexicon(biases, runner, flip=self.flip)

    def weigh(self, pieces: Sequence[Piece]) -> list[float]:
        """Return each piece's evidence. Punctuation and protected words have none, since they will not change."""
        weights = self.lexicon.weigh(["" if piece.protected else flatten([piece]).strip() for piece in pieces])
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
            free = weight == _BANNED or not claim or (self.flip and (negated or bool(NEGATION.search(piece.text))))
            open_.append(weight <= AGAINST and free and not (piece.protected or piece.tried))
            negated = bool(NEGATION.search(piece.text))
        return open_

    def is_judgement(self, piece: Piece, weight: float) -> bool:
        return weight <= _PLAIN or self.lexicon.is_reversible(piece.text)

    def must_go(self, pieces: Sequence[Piece], span: slice) -> bool:
        """Say whether the span is so far against the target that a change of tone may drop it."""
        return any(
            weight <= _SURE or (weight <= GLARING and self.lexicon.is_tainted(piece.text))
            for piece, weight in zip(pieces[span], self.blame(pieces)[span], strict=True)
        )
