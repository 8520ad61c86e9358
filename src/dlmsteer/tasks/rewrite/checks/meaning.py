"""Checks that read a rewrite beside its source: is the meaning kept, and is it well written?"""

from collections.abc import Sequence
from dataclasses import dataclass

from dlmsteer.errors import InputError
from dlmsteer.models.scorers.entailment import Entailment, Relation
from dlmsteer.tasks.rewrite.checks.base import Measures, Pair, Verdict, limited, log_odds, verdicts
from dlmsteer.tasks.rewrite.checks.reader import Reader
from dlmsteer.text.sentences import sentences
from dlmsteer.text.words import words_kept

_LOSES, _ADDS = "leaves out something that the source says", "says something that the source does not"
_CONTRADICTS = "contradicts the source"


@dataclass(frozen=True)
class Meaning:
    """Entailment both ways, with the reader's answer. An opinion that is reversed follows from nothing."""

    reader: Reader | None
    verifier: Entailment | None

    def __call__(self, pairs: Sequence[Pair]) -> list[Verdict]:
        """Refuse a contradiction. One is lost in a long text, so each reworded sentence is also verified alone."""
        found = verdicts(self.measure(pairs))
        refused = {number for number, each in enumerate(found) if each.reason == _CONTRADICTS}
        if self.verifier:
            asked = [(n, both) for n, pair in enumerate(pairs) if n not in refused for both in _reworded(pair)]
            relations = self.verifier([both for _, both in asked])
            refused |= {n for (n, _), each in zip(asked, relations, strict=True) if each.contradicts > 0.5}
        return [Verdict(0, _CONTRADICTS) if number in refused else each for number, each in enumerate(found)]

    def measure(self, pairs: Sequence[Pair]) -> list[Measures | InputError]:
        answers = self.reader.pairs(pairs) if self.reader else [()] * len(pairs)
        same = [(pair.source or "", pair.text) for pair in pairs if not pair.target.reverses]
        relations = iter(self.verifier([way for pair in same for way in (pair, pair[::-1])]) if self.verifier else [])
        found: list[Measures | InputError] = []
        for pair, answer in zip(pairs, answers, strict=True):
            values, reason = _kind(pair), "may change what the source says"
            used = ["subject" if pair.target.reverses else "meaning"]
            if self.verifier and not pair.target.reverses:
                forward, backward = next(relations), next(relations)
                values |= {"follows": log_odds(forward.entails), "covers": log_odds(backward.entails)}
                reason, used = _reason(forward, backward) or reason, [*used, "verifier"]
            if answer and not isinstance(answer, InputError):
                values["reader"], used = limited(answer[0]), [*used, "reader"]
            found.append(answer if isinstance(answer, InputError) else Measures(" ".join(used), values, reason))
        return found


@dataclass(frozen=True)
class Wording:
    """A garbled text also draws a doubt about its meaning, so both of the reader's answers count."""

    reader: Reader

    def __call__(self, pairs: Sequence[Pair]) -> list[Verdict]:
        return verdicts(self.measure(pairs))

    def measure(self, pairs: Sequence[Pair]) -> list[Measures | InputError]:
        reason = "does not read well, or answers the text instead of rewriting it"
        return [
            each
            if isinstance(each, InputError)
            else Measures("wording", {"reader": limited(each[1]), "same": limited(each[0]), **_kind(pair)}, reason)
            for pair, each in zip(pairs, self.reader.pairs(pairs), strict=True)
        ]


def _reworded(pair: Pair) -> list[tuple[str, str]]:
    """Pair each changed sentence with its rewrite, where each is the nearest to the other in its words."""
    old = sentences(pair.source or "")
    new = sentences(pair.text)
    if pair.target.reverses or len(old) == len(new) == 1:
        return []
    nearest = [(each, _nearest(each, new)) for each in old if each not in new]
    return [(was, now) for was, now in nearest if _nearest(now, old) == was and (words_kept(was, now) or 0) >= 1 / 3]


def _nearest(sentence: str, others: list[str]) -> str:
    return max(others, key=lambda other: words_kept(sentence, other) or 0)


def _kind(pair: Pair) -> dict[str, float]:
    """The same scores mean more where a jab was to be dropped, and less where hard words were to be replaced."""
    styles = pair.target.styles
    return {"drops": any(each.drops for each in styles), "level": any(each.grade for each in styles)}


def _reason(forward: Relation, backward: Relation) -> str | None:
    if max(forward.contradicts, backward.contradicts) > 0.5:
        return _CONTRADICTS
    return None if forward.is_entailment and backward.is_entailment else _LOSES if forward.is_entailment else _ADDS
