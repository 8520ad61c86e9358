"""Scorers that only count words: a table's cues, repetition, and words that must be there."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import regex
from numpy.typing import NDArray

from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.text.claims import NEGATION, is_grammar
from dlmsteer.text.words import WORD

# In the units of `styles.cues`, where a strong cue such as "terrible" weighs about 7.
_FAINT = 1.0  # under this a word is no cue
_ENOUGH, _ENOUGH_A_WORD = 8.0, 0.1  # what a text should gather: so much, and so much more for each of its words
_WORTH, _GUSHING, _AGAINST = 1.0, 0.25, 1.5  # nats for each unit up to that, past it, and for the other side
_NEGATED_WORDS = 3
_REPEATED_WORD, _REPEATED_TRIPLE, _MISSING_WORD = 1.5, 3.0, 10.0  # nats


@dataclass(frozen=True)
class CueEvidence:
    """Rewards a text's cues up to a cap. A cue counts once, and a negated one counts for the other side."""

    weights: NDArray[np.float64]  # [vocab]
    vocabulary: Vocabulary

    def __call__(self, texts: Sequence[str]) -> list[float]:
        return [self._score(text) for text in texts]

    def _score(self, text: str) -> float:
        cues = {(word, weight) for word, weight in self._weighed(text) if abs(weight) >= _FAINT}
        gained, lost = (sum(max(0, sign * weight) for _, weight in cues) for sign in (1, -1))
        enough = _ENOUGH + _ENOUGH_A_WORD * len(WORD.findall(text))
        return _WORTH * min(gained, enough) - _GUSHING * max(0, gained - enough) - _AGAINST * lost

    def _weighed(self, text: str) -> Iterator[tuple[str, float]]:
        for clause in re.split(r"[.,;:!?]|\bbut\b", text):
            words, negated = WORD.findall(clause), 0
            for word, tokens in zip(words, self.vocabulary.encode_all([f" {word}" for word in words]), strict=True):
                if NEGATION.fullmatch(word):
                    negated = _NEGATED_WORDS
                    continue
                weight = 0.0 if is_grammar(word) else float(self.weights[tokens].sum()) / len(tokens)
                yield word.lower(), -weight if negated else weight
                negated = max(0, negated - 1)


def variety(texts: Sequence[str]) -> list[float]:
    """Charge for saying a word or a phrase again, which is what a language model finds likeliest of all."""

    def cost(text: str) -> float:
        words = WORD.findall(text.lower())
        content = Counter(word for word in words if not is_grammar(word))
        triples = Counter(zip(words, words[1:], words[2:], strict=False))
        return _REPEATED_WORD * (content.total() - len(content)) + _REPEATED_TRIPLE * (triples.total() - len(triples))

    return [-cost(text) for text in texts]


@dataclass(frozen=True)
class WantedWords:
    patterns: Sequence[regex.Pattern[str]]
    start: int  # the characters before this are the prompt's

    def __call__(self, texts: Sequence[str]) -> list[float]:
        return [-_MISSING_WORD * sum(not each.search(text, self.start) for each in self.patterns) for text in texts]
