"""What steering cost: fluency, repetition, and closeness to the source."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dlmsteer import defaults
from dlmsteer.evaluation import diagnostics
from dlmsteer.evaluation.molecules import Chemistry
from dlmsteer.evaluation.samples import Sample
from dlmsteer.evaluation.statistics import Statistic, estimate, mean, ratio
from dlmsteer.io.corpus import read_texts
from dlmsteer.models.scorers import BertScore, MutualEntailment, Perplexity, Similarity
from dlmsteer.text.sentences import grade_level
from dlmsteer.text.words import WORD, words_kept

# Metrics that need only the words.

DEGENERATE_BELOW = 0.7
_GLUED_LOOP = re.compile(r"(\S{1,8}?)\1{5}")


def distinct(texts: Iterable[str], n: int) -> float | None:
    """Dist-n: distinct word n-grams over all of them, in any letter case. None if there are none."""
    rows = [text.lower().split() for text in texts]
    grams = [tuple(words[start : start + n]) for words in rows for start in range(len(words) - n + 1)]
    return len(set(grams)) / len(grams) if grams else None


def is_degenerate(text: str) -> bool:
    """Say whether a text repeats itself, with or without spaces, or has no word at all."""
    glued = any(not loop[1].isdigit() for loop in _GLUED_LOOP.finditer(text))
    return glued or not WORD.search(text) or (distinct([text], 2) or 1) < DEGENERATE_BELOW


Measures = dict[str, float | None]
Comparison = Callable[[Sequence[str], Sequence[str]], list[float]]


@dataclass(frozen=True, kw_only=True)
class Quality:
    """The models to measure with. Each loads on first use, and None skips its metric."""

    perplexity: str | None = defaults.PERPLEXITY_MODEL
    bertscore: str | None = None
    similarity: str | None = None
    entailment: str | None = None
    molecules: str | None = None  # a table of known SMILES; the outputs are then scored as molecules
    device: str | None = None

    @cached_property
    def _perplexity(self) -> Perplexity | None:
        return Perplexity(self.perplexity, self.device) if self.perplexity else None

    @cached_property
    def _comparisons(self) -> dict[str, Comparison]:
        kinds: dict[str, Callable[[str, str | None], Comparison]] = {
            "bertscore": BertScore,
            "similarity": Similarity,
            "entailment": MutualEntailment,
        }
        return {metric: kind(name, self.device) for metric, kind in kinds.items() if (name := getattr(self, metric))}

    @cached_property
    def _chemistry(self) -> Chemistry:
        return Chemistry(read_texts(Path(self.molecules or "")))

    def measure(self, samples: Sequence[Sample]) -> list[Measures]:
        """Measure each sample alone. Failed and empty ones have no measures, except that empty is degenerate."""
        if self.molecules:
            return self._chemistry([sample.context + (sample.output or "") for sample in samples])
        measures = [_lexical(sample) | diagnostics.stability(sample.frames) for sample in samples]
        usable = [(sample, row) for sample, row in zip(samples, measures, strict=True) if sample.usable]
        outputs = [sample.output or "" for sample, _ in usable]
        if usable and self._perplexity:
            losses = self._perplexity([sample.context for sample, _ in usable], outputs)
            for (_, row), (loss, tokens) in zip(usable, losses, strict=True):
                row.update(loss=loss, tokens=tokens)
        for metric, compare in self._comparisons.items() if usable else ():
            for (_, row), value in zip(usable, compare([s.original for s, _ in usable], outputs), strict=True):
                row[metric] = value
        return measures


def _lexical(sample: Sample) -> Measures:
    if sample.output is None:
        return {}
    measures: Measures = {f"dist_{n}": distinct([sample.output], n) for n in (1, 2)}
    measures.update(degenerate=is_degenerate(sample.output), grade=grade_level(sample.output))
    if sample.task == "rewrite":
        measures["kept"] = words_kept(sample.original, sample.output)
        measures["changed"] = sample.output != sample.input
    return measures


def perplexity(measures: Sequence[Measures]) -> Statistic:
    loss = ratio(*([row.get(name) or 0 for row in measures] for name in ("loss", "tokens")))
    return lambda weights: np.exp(loss(weights))


def score_quality(samples: Sequence[Sample], measures: Sequence[Measures]) -> dict[str, Any]:
    """Average the measures. Perplexity is pooled over all tokens, and Dist-3 over each target's outputs."""
    names = dict.fromkeys(["dist_1", "dist_2", "degenerate", "grade", *(name for row in measures for name in row)])
    columns = {name: [row.get(name) for row in measures] for name in names if name not in ("loss", "tokens")}
    statistics = {"perplexity": perplexity(measures)} | {name: mean(values) for name, values in columns.items()}
    if "fluctuation" in columns:
        surprise = [(row.get("loss") or 0) / count if (count := row.get("tokens")) else None for row in measures]
        statistics["fluctuation_r"] = diagnostics.correlation(columns["fluctuation"], surprise)
    outputs = defaultdict(list)
    for sample in samples:
        outputs[sample.target].append(sample.output or "")
    variety = [value for texts in outputs.values() if (value := distinct(texts, 3)) is not None]
    scores: dict[str, Any] = {
        "n": len(samples),
        "failed": sum(sample.output is None for sample in samples),
        "empty": sum(sample.output is not None and not sample.usable for sample in samples),
        "dist_3": sum(variety) / len(variety) if variety else None,
    } | estimate(statistics, [sample.input for sample in samples])
    scores["intervals"].pop("unique", None)  # resampling cannot say how it would vary
    return scores


def combine(quality: dict[str, Any], judged: dict[str, Any]) -> dict[str, Any]:
    return quality | judged | {"intervals": quality["intervals"] | judged["intervals"]}


# Comparing two runs of the same inputs and seeds. What they share cancels out, which narrows the intervals.

DIFFERENCES = ("accuracy", "perplexity", "valid", "qed", "key_change", "confidence_drop")


def differences(run: Sequence[Measures], baseline: Sequence[Measures], inputs: Sequence[Hashable]) -> dict[str, Any]:
    """Return the run's figures minus the baseline's. Each resample takes the same inputs from both."""

    def difference(metric: str) -> Statistic:
        ours, theirs = (
            perplexity(rows) if metric == "perplexity" else mean([row.get(metric) for row in rows])
            for rows in (run, baseline)
        )
        return lambda weights: np.subtract(ours(weights), theirs(weights))

    return {"n": len(run)} | estimate({metric: difference(metric) for metric in DIFFERENCES}, inputs, shares=())
