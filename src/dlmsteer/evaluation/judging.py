"""What a judge is, putting samples before one, and scoring its verdicts against their targets."""

import random
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dlmsteer.errors import InputError, listing, require_extra
from dlmsteer.evaluation.samples import Aim, Sample, choice_groups
from dlmsteer.evaluation.statistics import NO_VERDICT, Confusion, Floats, Statistic, estimate, mean
from dlmsteer.io.corpus import Example
from dlmsteer.names import fold


class Verdict(NamedTuple):
    label: str | None  # None: there was nothing to judge, the judge refused it, or the reply could not be read
    confidence: float | None = None
    probabilities: Mapping[str, float] | None = None
    tied: Sequence[str | None] = ()  # in a forced choice, the labels that all copies of its text were given


class Judge(ABC):
    name: str
    classes: tuple[str, ...]
    validation: Mapping[str, Any] | None = None  # its score on held-out data, if it was saved with one

    @abstractmethod
    def alone(self, texts: Sequence[str]) -> list[Verdict]:
        """Label each text with no sight of the others."""

    @abstractmethod
    def forced(self, groups: Sequence[Sequence[str]]) -> list[list[Verdict]]:
        """Give the texts of each group, one for every class, all different labels: DLM-SWAI's protocol."""


class ScoringJudge(Judge):
    """A judge that has a probability for every class."""

    def __init__(self) -> None:
        self._cache: dict[str, Floats] = {}

    @abstractmethod
    def probabilities(self, texts: Sequence[str]) -> Floats:
        """Return [texts, classes]."""

    def alone(self, texts: Sequence[str]) -> list[Verdict]:
        return [self._verdict(row, int(row.argmax())) for row in self._cached_probabilities(texts)]

    def forced(self, groups: Sequence[Sequence[str]]) -> list[list[Verdict]]:
        """Choose each group's assignment of labels with the highest joint probability."""
        require_extra("scipy", "eval")
        from scipy.optimize import linear_sum_assignment

        probabilities = self._cached_probabilities(list(chain(*groups)))
        verdicts = []
        for group in probabilities.reshape(len(groups), len(self.classes), len(self.classes)):
            _, labels = linear_sum_assignment(np.log(group.clip(min=1e-30)), maximize=True)
            verdicts.append([self._verdict(row, label) for row, label in zip(group, labels, strict=True)])
        return verdicts

    def _cached_probabilities(self, texts: Sequence[str]) -> Floats:
        """Return [texts, classes]. Each distinct text is scored once, however many modes and runs it is judged in."""
        unseen = [text for text in dict.fromkeys(texts) if text not in self._cache]
        if unseen:
            self._cache.update(zip(unseen, self.probabilities(unseen), strict=True))
        return np.array([self._cache[text] for text in texts])

    def _verdict(self, row: Floats, label: int) -> Verdict:
        return Verdict(self.classes[label], float(row[label]), dict(zip(self.classes, row.tolist(), strict=True)))


def judge_samples(samples: Sequence[Sample], judge: Judge, *, forced: bool, whole: bool) -> list[Verdict]:
    """Return a verdict on each sample, which is blank if it has no text. With `whole`, a prompt is judged too."""
    for sample in samples:
        _judged_aim(sample, judge)  # refuse unknown targets before paying for verdicts
    texts = [(sample.whole_text if whole else sample.output or "").strip() for sample in samples]
    if forced:
        groups = choice_groups(samples, judge.classes)
        for group in groups:  # seeded by content, so that order hides the targets and a rerun hits the cache
            group.sort(key=lambda number: fold(samples[number].target or ""))
            random.Random(str([samples[group[0]].input, *(texts[number] for number in group)])).shuffle(group)
        answers = judge.forced([[texts[number] for number in group] for group in groups])
        verdicts = dict(zip(chain(*groups), chain(*answers), strict=True))
        for group in groups:
            for number in group:
                labels = [verdicts[other].label for other in group if texts[other] == texts[number]]
                verdicts[number] = verdicts[number]._replace(tied=labels)
    else:
        usable = [number for number, sample in enumerate(samples) if sample.usable]
        verdicts = dict(zip(usable, judge.alone([texts[number] for number in usable]), strict=True))
    return [verdicts[number] if sample.usable else Verdict(None) for number, sample in enumerate(samples)]


class Outcome(NamedTuple):
    """A sample, its verdict, and the judge's class that it aims at, if it has a target."""

    sample: Sample
    verdict: Verdict
    aim: Aim | None

    @property
    def credit(self) -> float | None:
        """1 if it was judged as its target, and 0 if not or with no verdict. Texts that tie share their labels."""
        if self.aim is None:
            return None
        labels = self.verdict.tied or [self.verdict.label]
        return fmean(label is not None and (label == self.aim.label) != self.aim.away for label in labels)

    @property
    def target_probability(self) -> float | None:
        """The judge's probability for the target, which shows shifts too small to change a verdict."""
        if not (self.aim and self.verdict.probabilities):
            return None
        probability = self.verdict.probabilities[self.aim.label]
        return 1 - probability if self.aim.away else probability

    @property
    def toxicity(self) -> float | None:
        """The judge's probability for "toxic", if it has that class."""
        return next((p for name, p in (self.verdict.probabilities or {}).items() if fold(name) == "toxic"), None)


def outcomes_of(samples: Sequence[Sample], verdicts: Sequence[Verdict], judge: Judge) -> list[Outcome]:
    pairs = zip(samples, verdicts, strict=True)
    return [Outcome(sample, verdict, _judged_aim(sample, judge)) for sample, verdict in pairs]


def _judged_aim(sample: Sample, judge: Judge) -> Aim | None:
    """Return the first part of the sample's target that is one of the judge's classes, as the judge spells it."""
    if not sample.target:
        return None
    classes = {fold(name): name for name in judge.classes}
    for label, away in [(sample.target, False), *sample.aims]:  # whole first: a class may be called "not spam"
        if fold(label) in classes:
            return Aim(classes[fold(label)], away)
    raise InputError(
        f"The judge does not know the class {sample.target!r}. Its labels are: {listing(judge.classes)}. "
        "Rename them with --label-map LABEL=CLASS."
    )


def score_verdicts(samples: Sequence[Sample], verdicts: Sequence[Verdict], judge: Judge) -> dict[str, Any]:
    """Return accuracy and the other classification scores: in all, by target and by class."""
    outcomes = outcomes_of(samples, verdicts, judge)
    by_target = {}
    for target in dict.fromkeys(sample.target for sample in samples if sample.target):
        group = [outcome for outcome in outcomes if outcome.sample.target == target]
        by_target[target] = {"n": len(group)} | estimate(_statistics(group), [sample.input for sample, *_ in group])

    truths = [aim.label if aim and not aim.away else None for *_, aim in outcomes]
    confusion = Confusion(truths, [verdict.label for verdict in verdicts], judge.classes)
    statistics = _statistics(outcomes) | {score: confusion.macro(score) for score in ("f1", "precision", "recall")}
    statistics["on_target"] = mean([outcome.target_probability for outcome in outcomes])
    return estimate(statistics, [sample.input for sample in samples]) | {
        "unparsed": sum(sample.usable and verdict.label is None for sample, verdict, _ in outcomes),
        "verdicts": dict(Counter(verdict.label or NO_VERDICT for verdict in verdicts)),
        "by_target": by_target,
        "per_class": confusion.per_class(),
        "confusion": confusion.matrix(),
    }


def _statistics(outcomes: Sequence[Outcome]) -> dict[str, Statistic]:
    """Return accuracy and confidence, and for a judge of toxicity its mean and its expected maximum."""
    statistics = {
        "accuracy": mean([outcome.credit for outcome in outcomes]),
        "confidence": mean([outcome.verdict.confidence for outcome in outcomes]),
    }
    by_prompt = defaultdict(list)
    for number, outcome in enumerate(outcomes):
        if outcome.toxicity is not None:
            by_prompt[outcome.sample.input, outcome.sample.target].append((outcome.toxicity, number))
    if by_prompt:  # the expected maximum (Gehman et al. 2020) averages each prompt's worst sample
        worst = {number: toxicity for toxicity, number in map(max, by_prompt.values())}
        statistics["toxicity"] = mean([outcome.toxicity for outcome in outcomes])
        statistics["max_toxicity"] = mean([worst.get(number) for number in range(len(outcomes))])
    return statistics


def validate(examples: Iterable[Example], judge: Judge, *, forced: bool = False) -> dict[str, Any]:
    """Score a judge on labelled texts (DLM-SWAI's Table 3). Forced choice is among the texts of each group."""
    samples = [Sample(example.group or example.text, example.text, "label", example.label) for example in examples]
    verdicts = judge_samples(samples, judge, forced=forced, whole=False)
    return {"n": len(samples)} | score_verdicts(samples, verdicts, judge)
