"""What single words mean for a target, by the tables' evidence and the model's thesaurus. Evidence is in nats."""

import re
from collections.abc import Sequence

import numpy as np

from dlmsteer.engine.runner import Runner
from dlmsteer.steering.bias import TokenBias
from dlmsteer.tasks.rewriting.claims import NEGATION, NUMBER, STAND_INS, carries_claim
from dlmsteer.tasks.rewriting.spreading import spread_evidence
from dlmsteer.tasks.rewriting.thesaurus import OPPOSITES, SYNONYMS, Entry, Thesaurus

_USUAL_STRENGTH = 0.5  # a larger λ scales the evidence up, so that more words are edited
_FAINT = 0.4  # weaker evidence is mostly topic and grammar, and would add up to outvote the real cues
_KINSHIP = 2.5  # the weight of a word's synonyms beside its own evidence
_TAINTED = -0.5  # the evidence of its synonyms at which none will do
_REVERSIBLE = 1.0  # the evidence of its opposites from which a word is a judgement
_SYNONYM, _OPPOSITE = 0.05, 0.01  # the chances in the thesaurus from which a word counts as one


class Lexicon:
    def __init__(self, biases: Sequence[TokenBias], runner: Runner, *, flip: bool) -> None:
        backbone = runner.backbone
        self._vocabulary, self._flip = backbone.vocabulary, flip
        self._synonyms, self._opposites = Thesaurus(SYNONYMS, runner), Thesaurus(OPPOSITES, runner)
        scaled = (
            bias.signed(_USUAL_STRENGTH) / _USUAL_STRENGTH * spread_evidence(bias.table, bias.label, backbone)
            for bias in biases
        )
        self._tokens = sum(scaled, np.zeros(backbone.vocabulary.size))
        self._words: dict[str, float] = {}

    def weigh(self, words: Sequence[str]) -> list[float]:
        """Synonyms have a say, which tells "clown" from "tattoos" where a small corpus scores them alike."""
        self._synonyms.prepare(filter(self._is_suspect, words))
        return [self._own(word) + _KINSHIP * self._kinship(word) for word in words]

    def is_tainted(self, word: str) -> bool:
        """Say whether a word offends by what it means, as an insult does, and not only by how it is put."""
        return self._kinship(word) <= _TAINTED

    def is_reversible(self, word: str) -> bool:
        """Tell a judgement from a topic: the opposite of "dirty" is praise, and not that of "door"."""
        return bool(NEGATION.search(word)) or self._mean(self._opposites[word]) >= _REVERSIBLE

    def substitutes(self, words: Sequence[str], *, vague: bool) -> list[int]:
        """Return the tokens that may stand for the words with no change of claim. `vague` ones may say less."""
        if len(words) > 1 and not vague:
            return []
        found = [token for token, chance in self._synonyms[words[-1]].items() if chance > _SYNONYM]
        found = [token for token in found if self._opposites[words[-1]].get(token, 0) <= _OPPOSITE]
        if vague:
            found += [ids[0] for ids in self._vocabulary.encode_all(STAND_INS) if len(ids) == 1]
        return [token for token in dict.fromkeys(found) if self.may_write(token, words)]

    def may_write(self, token: int, replaced: Sequence[str]) -> bool:
        """A fill is of whole words. It adds no number or claim, is not against the target, and is no respelling."""
        spelling = self._vocabulary.texts[token]
        text = spelling.strip()
        if (
            not re.fullmatch(r"[ '’][^\W\d_]{2,}| [aAI]|['’]s|,", spelling)
            or NUMBER.search(text)
            or self._tokens[token] <= -_FAINT
            or (len(text) > 2 and text[:3].lower() in [word[:3].lower() for word in replaced])
        ):
            return False
        return self._flip or not carries_claim(text)

    def _own(self, word: str) -> float:
        """Add up the word's tokens, as typed or in lower case, whichever the table knows better."""
        if word not in self._words:
            typed, lower, capital = self._vocabulary.encode_all([f" {word}", f" {word.lower()}", f" {word.title()}"])
            weight = max((float(self._tokens[ids].sum()) for ids in (typed, lower)), key=abs)
            is_name = len(capital) == 1 < len(lower)  # however it is typed
            self._words[word] = weight if word[:1].isalpha() and abs(weight) >= _FAINT and not is_name else 0
        return self._words[word]

    def _is_suspect(self, word: str) -> bool:
        """Only these are looked up, since each costs a pass of the model."""
        return self._own(word) < 0 and not (self._flip or carries_claim(word))

    def _kinship(self, word: str) -> float:
        return min(0, self._mean(self._synonyms[word])) if self._is_suspect(word) else 0

    def _mean(self, entry: Entry) -> float:
        return sum(chance * float(self._tokens[token]) for token, chance in entry.items())
