"""What a check is, and how its measurements become a probability."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from dlmsteer.attributes.style import Style, read_styles
from dlmsteer.errors import InputError
from dlmsteer.models.scorers import Entailment, Relation
from dlmsteer.tasks.rewrite import prompts
from dlmsteer.tasks.rewrite.chats import Answers, Chat
from dlmsteer.tasks.rewrite.prompts import Form
from dlmsteer.tasks.rewrite.target import Aim, Target
from dlmsteer.text.sentences import grade_level, sentences, word_grade
from dlmsteer.text.words import is_foreign, words_kept

# benchmarks/fit_checks.py fits these, apart from the thresholds, `unread` and `level`, which are set by definition.
WEIGHTS = json.loads((files(__package__) / "weights.json").read_text(encoding="utf-8"))
_MOST_LOG_ODDS = 8.0  # a model that is surer than this is no more often right


class Pair(NamedTuple):
    """A text to check, as models are shown it."""

    source: str | None  # what it is a rewrite of
    text: str
    target: Target
    protected: Sequence[str] = ()  # the source's labels and kept phrases
    before: str = ""  # the text that leads up to it
    judged: str = ""  # what its style is judged by, if that is more than `text`
    may_be_formula: bool = False  # whether it passes in any style if it is a plain greeting, name or address


class Verdict(NamedTuple):
    probability: float  # that the text passes
    reason: str = ""  # what is most likely wrong with it, as in "leaves out something that the source says"
    error: InputError | None = None  # why there is no verdict


class Measures(NamedTuple):
    model: str  # the name of the weights that join them
    values: Mapping[str, float]
    reason: str

    def verdict(self) -> Verdict:
        weights = WEIGHTS[self.model]
        total = weights["bias"] + sum(weights[name] * value for name, value in self.values.items())
        return Verdict((1 + math.tanh(total / 2)) / 2, self.reason)


Check = Callable[[Sequence[Pair]], Sequence[Verdict]]


def verdicts(measured: Iterable[Measures | InputError]) -> list[Verdict]:
    return [each.verdict() if isinstance(each, Measures) else Verdict(0, error=each) for each in measured]


def limited(score: float) -> float:
    return max(-_MOST_LOG_ODDS, min(_MOST_LOG_ODDS, score))


def log_odds(probability: float) -> float:
    return limited(math.log(max(probability, 1e-9) / max(1 - probability, 1e-9)))


def joined(parts: Sequence[Verdict]) -> Verdict:
    """All parts must hold. The weakest gives the reason."""
    weakest = min(parts, key=lambda each: (not each.error, each.probability), default=Verdict(1))
    return weakest._replace(probability=math.prod(each.probability for each in parts))


# The reader's answers. Several checks go by the same ones, so each question is asked once.

QUESTIONS = read_styles(Path(__file__).with_name("questions.toml"))


class Reader:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._known: dict[object, Answers] = {}

    def styles(self, asked: Sequence[tuple[Style, str]]) -> list[Answers]:
        """Is each text in its style?"""
        return self._answers(prompts.style_form, asked)

    def pairs(self, pairs: Sequence[Pair]) -> list[Answers]:
        """Does each rewrite keep the meaning, and is it well written?"""
        return self._answers(prompts.pair_form, [(each.target.reverses, (each.source, each.text)) for each in pairs])

    def _answers(self, form_of: Callable[..., tuple[Form, list[str]]], asked: Sequence[tuple]) -> list[Answers]:
        """Each of `asked` is a kind, which decides the form, and what the form is filled in for."""
        new = [each for each in dict.fromkeys(asked) if each not in self._known]
        for kind in dict.fromkeys(kind for kind, _ in new):
            own = [each for each in new if each[0] == kind]
            self._known.update(zip(own, self.chat.read(*form_of(kind, [item for _, item in own])), strict=True))
        return [self._known[each] for each in asked]


# Checks that read a rewrite beside its source: is the meaning kept, and is it well written?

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


# Whether a text has each of its target's styles. A reading level is measured, and any other style is read.

FOREIGN = "is not in English, so its style cannot be judged"


@dataclass(frozen=True)
class OnTarget:
    reader: Reader | None

    def __call__(self, pairs: Sequence[Pair]) -> list[Verdict]:
        found = iter(verdicts(self.measure([(aim, pair) for pair in pairs for aim in pair.target.aims])))
        styles = [(pair, joined([_language(pair), *(next(found) for _ in pair.target.aims)])) for pair in pairs]
        return [joined([self._unless_formula(pair, style), _bans(pair)]) for pair, style in styles]

    def _unless_formula(self, pair: Pair, style: Verdict) -> Verdict:
        """Pass a short line that is off target, if the reader finds that it is only a greeting or the like."""
        if not (self.reader and pair.may_be_formula and style.probability < WEIGHTS["thresholds"]["already"]):
            return style
        [answer] = self.reader.styles([(QUESTIONS["formula"], pair.judged or pair.text)])
        return Verdict(1) if not isinstance(answer, InputError) and answer[0] > 0 else style

    def measure(self, asked: Sequence[tuple[Aim, Pair]]) -> list[Measures | InputError]:
        """A near-copy of a text that is off target tends to fool the reader, so the share of kept words counts too."""
        is_read = [(aim.style, pair.judged or pair.text) for aim, pair in asked if self._reads(aim)]
        answers = iter(self.reader.styles(is_read) if self.reader else [])
        found: list[Measures | InputError] = []
        for aim, pair in asked:
            reason = f"is not clearly {aim.style.description}"
            if aim.style.grade:
                low, high = aim.style.grade
                # No rewrite can make a name easier. But a text that is full of long names is not easy as it is.
                grade = (grade_level(pair.text) or 0.0) if pair.source is None else word_grade(pair.text)
                model, score = "level", min(grade - low, high - grade)
                side = "hard" if grade - low > high - grade else "easy"
                reason = f"is too {side}, at about grade {max(grade, 1):.0f}"
            elif not self._reads(aim):
                found.append(Measures("unread", {"score": limited(aim.log_odds(pair.judged or pair.text))}, reason))
                continue
            elif isinstance(answer := next(answers), InputError):
                found.append(answer)
                continue
            else:
                model, score = "style", answer[0]
            values = {"score": limited(score)}
            if pair.source is not None:
                model, values["kept"] = f"{model} of a rewrite", words_kept(pair.source, pair.text) or 0
            found.append(Measures(model, values, reason))
        return found

    def _reads(self, aim: Aim) -> bool:
        """A guide is a model that reads, and the user has chosen it."""
        return bool(self.reader) and not aim.style.grade and not aim.steering.is_guide


def _language(pair: Pair) -> Verdict:
    """The prompts, the tables and the grade are for English. A guide may know other languages."""
    needs_english = any(not aim.steering.is_guide for aim in pair.target.aims)
    return Verdict(0, FOREIGN) if needs_english and is_foreign(pair.text) else Verdict(1)


def _bans(pair: Pair) -> Verdict:
    found = pair.target.forbidden(pair.judged or pair.text)
    return Verdict(0, f"has the banned {found[0]!r}") if found else Verdict(1)
