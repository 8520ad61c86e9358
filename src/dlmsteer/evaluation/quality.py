"""What steering cost: fluency, repetition, closeness to the source, stability over the steps, and valid molecules."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dlmsteer import defaults
from dlmsteer.errors import require_extra
from dlmsteer.evaluation.samples import Frame, Sample
from dlmsteer.evaluation.statistics import Statistic, correlation, estimate, mean, ratio
from dlmsteer.io.corpus import read_texts
from dlmsteer.models.scorers import BertScore, MutualEntailment, Perplexity, Similarity
from dlmsteer.text.sentences import grade_level
from dlmsteer.text.words import WORD, words_kept

Measures = dict[str, float | None]  # one sample's value of each metric

DIFFERENCES: tuple[str, ...] = ("accuracy", "forced_accuracy", "entailment", "perplexity", "valid", "qed")
DIFFERENCES += ("key_change", "confidence_drop")
DEGENERATE_BELOW = 0.7  # Dist-2
KEY_SHARE = 0.2  # of the tokens. Those with the largest importance are the key tokens
_LOOP_WITHOUT_SPACES = re.compile(r"(\S{1,8}?)\1{5}")
_COMPARISONS: dict[str, Any] = {"bertscore": BertScore, "similarity": Similarity, "entailment": MutualEntailment}


class _Texts(NamedTuple):
    """All that a model reads of a sample."""

    context: str
    source: str
    output: str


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
    def _comparisons(self) -> dict[str, Callable[..., list[float]]]:
        """The chosen models that compare outputs with their sources, by metric."""
        chosen = [metric for metric in _COMPARISONS if getattr(self, metric)]
        return {metric: _COMPARISONS[metric](getattr(self, metric), self.device) for metric in chosen}

    @cached_property
    def _known_molecules(self) -> set[str | None]:
        return {canonical_smiles(text) for text in read_texts(Path(self.molecules or ""))}

    @cached_property
    def _measured(self) -> dict[_Texts, Measures]:
        """What the models have found so far. Methods often write the same paraphrase, which is measured once."""
        return {}

    def measure(self, samples: Sequence[Sample]) -> list[Measures]:
        """Measure each sample alone. Failed and empty ones have no measures, except that empty is degenerate."""
        if self.molecules:
            return list(_molecule_measures(samples, self._known_molecules))
        texts = [_Texts(sample.context, sample.original, sample.output or "") for sample in samples]
        unseen = [key for key in dict.fromkeys(texts) if key.output.strip() and key not in self._measured]
        if unseen:
            self._measured.update(zip(unseen, self._by_models(unseen), strict=True))
        return [
            _lexical_measures(sample) | stability(sample.frames) | self._measured.get(key, {})
            for sample, key in zip(samples, texts, strict=True)
        ]

    def _by_models(self, texts: Sequence[_Texts]) -> list[Measures]:
        contexts, sources, outputs = zip(*texts, strict=True)
        measures: list[Measures] = [{} for _ in texts]
        if self._perplexity:
            measures = [{"loss": loss, "tokens": tokens} for loss, tokens in self._perplexity(contexts, outputs)]
        for metric, compare in self._comparisons.items():
            for row, value in zip(measures, compare(sources, outputs), strict=True):
                row[metric] = value
        return measures


def score_quality(samples: Sequence[Sample], measures: Sequence[Measures]) -> dict[str, Any]:
    """Average the measures. Perplexity is pooled over all tokens, and Dist-3 over each target's outputs."""
    names = dict.fromkeys(["dist_1", "dist_2", "degenerate", "grade", *(name for row in measures for name in row)])
    metrics = ["perplexity", *(name for name in names if name not in ("loss", "tokens"))]
    statistics = {metric: _statistic(metric, measures) for metric in metrics}
    if "fluctuation" in names:
        log_perplexities = [_loss_per_token(row) for row in measures]
        statistics["fluctuation_r"] = correlation([row.get("fluctuation") for row in measures], log_perplexities)
    outputs_by_target = defaultdict(list)
    for sample in samples:
        outputs_by_target[sample.target].append(sample.output or "")
    scores: dict[str, Any] = {
        "n": len(samples),
        "failed": sum(sample.output is None for sample in samples),
        "empty": sum(sample.output is not None and not sample.usable for sample in samples),
        "dist_3": mean_of_known(distinct(outputs, 3) for outputs in outputs_by_target.values()),
    } | estimate(statistics, [sample.input for sample in samples])
    scores["intervals"].pop("unique", None)  # resampling cannot say how it would vary
    return scores


def differences(run: Sequence[Measures], baseline: Sequence[Measures], inputs: Sequence[Hashable]) -> dict[str, Any]:
    """Return a run's figures minus those of a baseline with the same inputs and seeds.

    Each resample takes the same inputs from both, so what they share cancels out, which narrows the intervals.
    """

    def difference(metric: str) -> Statistic:
        of_run = _statistic(metric, run)
        of_baseline = _statistic(metric, baseline)
        return lambda weights: np.subtract(of_run(weights), of_baseline(weights))

    return {"n": len(run)} | estimate({metric: difference(metric) for metric in DIFFERENCES}, inputs, shares=())


def combine(quality: dict[str, Any], judged: dict[str, Any]) -> dict[str, Any]:
    """Merge the scores of quality with a judge's, and keep the intervals of both."""
    return quality | judged | {"intervals": quality["intervals"] | judged["intervals"]}


def perplexity(measures: Sequence[Measures]) -> Statistic:
    """Return the statistic for exp(all loss / all tokens)."""
    mean_loss = ratio([row.get("loss") or 0 for row in measures], [row.get("tokens") or 0 for row in measures])
    return lambda weights: np.exp(mean_loss(weights))


def _statistic(metric: str, measures: Sequence[Measures]) -> Statistic:
    return perplexity(measures) if metric == "perplexity" else mean([row.get(metric) for row in measures])


def _loss_per_token(row: Measures) -> float | None:
    tokens = row.get("tokens")
    return (row.get("loss") or 0) / tokens if tokens else None


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


# Metrics that need only the words


def _lexical_measures(sample: Sample) -> Measures:
    if sample.output is None:
        return {}
    measures: Measures = {f"dist_{n}": distinct([sample.output], n) for n in (1, 2)}
    measures.update(degenerate=is_degenerate(sample.output), grade=grade_level(sample.output))
    if sample.task == "rewrite" or (sample.task == "chat" and sample.input == sample.source):  # a paraphrase
        measures.update(kept=words_kept(sample.original, sample.output), changed=sample.output != sample.input)
    return measures


def distinct(texts: Iterable[str], n: int) -> float | None:
    """Return Dist-n: the distinct word n-grams over all of them, in any letter case. None if there are none."""
    word_lists = [text.lower().split() for text in texts]
    grams = [tuple(words[start : start + n]) for words in word_lists for start in range(len(words) - n + 1)]
    return len(set(grams)) / len(grams) if grams else None


def is_degenerate(text: str) -> bool:
    """Say whether a text repeats itself, with or without spaces, or has no word at all. Digits may repeat."""
    loops = any(not loop[1].isdigit() for loop in _LOOP_WITHOUT_SPACES.finditer(text))
    return loops or not WORD.search(text) or (distinct([text], 2) or 1) < DEGENERATE_BELOW


# TTA-Diffusion's diagnostics, from the frames of a traced run


class Change(NamedTuple):
    """What the prediction at one step did to the guided text of the step before."""

    time: float
    fluctuation: float  # the share of tokens that differ between the step's noisy input and its output
    forgetting: float  # the share that differ between the guided text and the prediction
    key_change: float | None  # the same among the key tokens
    confidence_drop: float | None  # how much of the guide's probability of the target was lost


def changes(frames: Sequence[Frame]) -> Iterator[Change]:
    """Compare each step's frame with the one before, at the positions that had a token."""
    for before, after in pairwise(frames):
        positions = [i for i, token in enumerate(before["tokens"]) if token is not None]
        if not positions:
            continue
        ranked = sorted(positions, key=lambda i: -before["importance"][i])
        keys = ranked[: math.ceil(KEY_SHARE * len(positions))] if any(before["importance"]) else []
        has_guide = before["confidence"] is not None
        yield Change(
            after["time"],
            fluctuation=fmean(after["noisy"][i] != after["tokens"][i] for i in positions),
            forgetting=fmean(before["tokens"][i] != after["predicted"][i] for i in positions),
            key_change=mean_of_known(before["tokens"][i] != after["predicted"][i] for i in keys),
            confidence_drop=before["confidence"] - after["predicted_confidence"] if has_guide else None,
        )


def stability(frames: Sequence[Frame]) -> Measures:
    """Return one sample's mean of each diagnostic over its steps, for those that it has."""
    steps = list(changes(frames))
    means = {name: mean_of_known(getattr(step, name) for step in steps) for name in Change._fields if name != "time"}
    return {name: value for name, value in means.items() if value is not None}


# Molecules, which are SMILES strings that RDKit reads


def _molecule_measures(samples: Sequence[Sample], known: set[str | None]) -> Iterator[Measures]:
    """Yield whether each output is a valid molecule. Only a valid one has the other measures."""
    seen = set()
    for sample in samples:
        smiles = canonical_smiles(sample.whole_text)
        if smiles is None:
            yield {"valid": False}
            continue
        is_novel = smiles not in known
        qed = drug_likeness(sample.whole_text)
        novel_qed = qed if is_novel else None
        yield {"valid": True, "unique": smiles not in seen, "novel": is_novel, "qed": qed, "novel_qed": novel_qed}
        seen.add(smiles)


def canonical_smiles(text: str) -> str | None:
    """Return the spelling that all equal molecules share, or None if RDKit cannot read the text."""
    require_extra("rdkit", "molecules")
    from rdkit import Chem, rdBase

    if len(text.split()) != 1:  # RDKit would take what follows a space as the molecule's name
        return None
    with rdBase.BlockLogs():
        molecule = Chem.MolFromSmiles(text.strip())
    return None if molecule is None else Chem.MolToSmiles(molecule)


@lru_cache(maxsize=4096)
def drug_likeness(text: str) -> float | None:
    """Return a molecule's QED, from 0 to 1, or None if RDKit cannot read the text."""
    if canonical_smiles(text) is None:
        return None
    from rdkit import Chem, rdBase
    from rdkit.Chem import QED

    with rdBase.BlockLogs():
        return QED.qed(Chem.MolFromSmiles(text.strip()))
