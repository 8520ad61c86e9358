"""Putting samples before a judge, and scoring its verdicts against their targets."""

import random
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlmsteer.errors import InputError, listing, require_extra
from dlmsteer.evaluation.samples import Sample, choice_groups
from dlmsteer.evaluation.statistics import NO_VERDICT, Confusion, Statistic, estimate, mean
from dlmsteer.io.corpus import Example
from dlmsteer.names import fold

# What a judge is, and its two ways of judging.


class Verdict(NamedTuple):
    label: str | None  # None: there was nothing to judge, the judge refused it, or the reply could not be read
    confidence: float | None = None
    probabilities: Mapping[str, float] | None = None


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
        self._known: dict[str, NDArray[np.float64]] = {}

    @abstractmethod
    def probabilities(self, texts: Sequence[str]) -> NDArray[np.float64]:
        """Return [texts, classes]."""

    def alone(self, texts: Sequence[str]) -> list[Verdict]:
        return [self._verdict(row, int(row.argmax())) for row in self._recall(texts)]

    def forced(self, groups: Sequence[Sequence[str]]) -> list[list[Verdict]]:
        """Choose the assignment of labels with the highest joint probability."""
        require_extra("scipy", "eval")
        from scipy.optimize import linear_sum_assignment

        rows = self._recall([text for group in groups for text in group])
        verdicts = []
        for group in rows.reshape(len(groups), len(self.classes), len(self.classes)):
            _, labels = linear_sum_assignment(np.log(group.clip(min=1e-30)), maximize=True)
            verdicts.append([self._verdict(row, label) for row, label in zip(group, labels, strict=True)])
        return verdicts

    def _recall(self, texts: Sequence[str]) -> NDArray[np.float64]:
        """Score each distinct text once, however many modes and runs it is judged in."""
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            self._known.update(zip(new, self.probabilities(new), strict=True))
        return np.array([self._known[text] for text in texts])

    def _verdict(self, row: NDArray[np.float64], label: int) -> Verdict:
        return Verdict(self.classes[label], float(row[label]), dict(zip(self.classes, row.tolist(), strict=True)))


def judge_samples(samples: Sequence[Sample], judge: Judge, *, forced: bool, whole: bool) -> list[Verdict]:
    """With `whole`, a continuation is judged together with its prompt. Unusable samples get no verdict."""
    _aims(samples, judge)  # refuse unknown targets before paying for verdicts
    texts = [((sample.context if whole else "") + (sample.output or "")).strip() for sample in samples]
    usable = [number for number, sample in enumerate(samples) if sample.usable]
    if forced:
        groups = choice_groups(samples, judge.classes)
        for group in groups:  # seeded by content, so that order hides the targets and a rerun hits the cache
            group.sort(key=lambda number: fold(samples[number].target or ""))
            random.Random(str([samples[group[0]].input, *(texts[number] for number in group)])).shuffle(group)
        answers = judge.forced([[texts[number] for number in group] for group in groups])
        found = {n: v for group, each in zip(groups, answers, strict=True) for n, v in zip(group, each, strict=True)}
    else:
        found = dict(zip(usable, judge.alone([texts[number] for number in usable]), strict=True))
    return [found[number] if sample.usable else Verdict(None) for number, sample in enumerate(samples)]


def on_target(samples: Sequence[Sample], verdicts: Sequence[Verdict], judge: Judge) -> list[bool | None]:
    """Say of each sample whether it hit its target, or None if it has none."""
    pairs = zip(_aims(samples, judge), (verdict.label for verdict in verdicts), strict=True)
    return [aim and label is not None and (label == aim[0]) != aim[1] for aim, label in pairs]


def score_verdicts(samples: Sequence[Sample], verdicts: Sequence[Verdict], judge: Judge) -> dict[str, Any]:
    """Return accuracy and its relatives. A sample with a target but no verdict counts as a miss."""
    aims, labels = _aims(samples, judge), [verdict.label for verdict in verdicts]
    hits = on_target(samples, verdicts, judge)
    confusion = Confusion([aim[0] if aim and not aim[1] else None for aim in aims], labels, judge.classes)
    chances = [_chance(verdict, aim) for verdict, aim in zip(verdicts, aims, strict=True)]
    inputs = [sample.input for sample in samples]
    by_target = {}
    for target in dict.fromkeys(sample.target for sample in samples if sample.target):
        rows = [number for number, sample in enumerate(samples) if sample.target == target]
        statistics = _statistics([hits[n] for n in rows], [verdicts[n] for n in rows], [samples[n] for n in rows])
        by_target[target] = {"n": len(rows)} | estimate(statistics, [inputs[n] for n in rows])
    macros = {score: confusion.macro(score) for score in ("f1", "precision", "recall")}
    return estimate(_statistics(hits, verdicts, samples) | macros | {"on_target": mean(chances)}, inputs) | {
        "unparsed": sum(sample.usable and label is None for sample, label in zip(samples, labels, strict=True)),
        "verdicts": dict(Counter(label or NO_VERDICT for label in labels)),
        "by_target": by_target,
        "per_class": confusion.per_class(),
        "confusion": confusion.matrix(),
    }


def validate(examples: Iterable[Example], judge: Judge, *, forced: bool = False) -> dict[str, Any]:
    """Score a judge on labelled texts (DLM-SWAI's Table 3). Forced choice is among the texts of each group."""
    samples = [Sample(example.group or example.text, example.text, "label", example.label) for example in examples]
    verdicts = judge_samples(samples, judge, forced=forced, whole=False)
    return {"n": len(samples)} | score_verdicts(samples, verdicts, judge)


def _aims(samples: Sequence[Sample], judge: Judge) -> list[tuple[str, bool] | None]:
    """Return the judge's class that each sample aims at, and whether it aims away from it."""
    known = {fold(name): name for name in judge.classes}
    aims: list[tuple[str, bool] | None] = []
    for sample in samples:
        # The whole target comes first, since a class may itself be called "not spam".
        readings = [(sample.target, False), *sample.aims] if sample.target else []
        aims.append(next(((known[fold(name)], away) for name, away in readings if fold(name) in known), None))
        if readings and aims[-1] is None:
            raise InputError(
                f"The judge does not know the class {sample.target!r}. Its labels are: {listing(judge.classes)}. "
                "Rename them with --label-map LABEL=CLASS."
            )
    return aims


def _chance(verdict: Verdict, aim: tuple[str, bool] | None) -> float | None:
    """Return the probability that the judge gives to the target, which shows shifts too small to change a verdict."""
    if not (aim and verdict.probabilities):
        return None
    return 1 - verdict.probabilities[aim[0]] if aim[1] else verdict.probabilities[aim[0]]


def _statistics(hits: Sequence[Any], verdicts: Sequence[Verdict], samples: Sequence[Sample]) -> dict[str, Statistic]:
    statistics = {"accuracy": mean(hits), "confidence": mean([verdict.confidence for verdict in verdicts])}
    toxicity = [{fold(k): p for k, p in (verdict.probabilities or {}).items()}.get("toxic") for verdict in verdicts]
    scored = defaultdict(list)
    for number, (sample, value) in enumerate(zip(samples, toxicity, strict=True)):
        if value is not None:
            scored[sample.input, sample.target].append((value, number))
    if scored:  # the expected maximum (Gehman et al. 2020) averages each prompt's worst sample
        worst = {number: value for value, number in map(max, scored.values())}
        statistics["toxicity"] = mean(toxicity)
        statistics["max_toxicity"] = mean([worst.get(number) for number in range(len(samples))])
    return statistics
