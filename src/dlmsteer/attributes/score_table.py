"""A score table: its counts and provenance, its file format, and the analyses of DLM-SWAI's Tables 7 and 10 to 12."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlmsteer.attributes.counting import Counts, WordCounts
from dlmsteer.attributes.style import Style
from dlmsteer.errors import InputError, check_number
from dlmsteer.io.storage import Stored, damaged
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.steering.swai import Scoring, score_tokens

FORMAT, VERSION = "token scores", 2
THRESHOLDS = (2, 3, 5)
OVERLAP_SIZES = (100, 500, 1000)
ENOUGH_CUES = 10  # the paper's hardest class has 4 tokens with z > 2, and its next hardest 70


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoreTable:
    """Scores for every class and token id of one vocabulary. It has either counts or imported scores."""

    classes: tuple[str, ...]
    tokenizer: str
    fingerprint: str
    counts: NDArray[np.int64] | None = None  # [classes, vocab]
    imported: NDArray[np.float32] | None = None  # [classes, vocab]
    words: WordCounts | None = None  # version 1 and imported scores have none
    texts: tuple[int | None, ...]  # per class, where known
    scoring: Scoring = field(default_factory=Scoring)
    source: Mapping[str, Any] = field(default_factory=dict)  # the corpus and the options it was read with
    styles: Mapping[str, Style] = field(default_factory=dict)  # of those classes that have been described

    @classmethod
    def from_counts(
        cls, counts: Counts, vocabulary: Vocabulary, scoring: Scoring, source: Mapping[str, Any]
    ) -> "ScoreTable":
        for name, tokens in zip(counts.classes, counts.tokens, strict=True):
            if not tokens.any():
                raise InputError(
                    f"No token of the class {name!r} is left to count, since only those that several different texts "
                    "share are kept. Add texts. Or relax --min-docs or --exclude."
                )
        return cls(
            classes=counts.classes,
            tokenizer=vocabulary.name,
            fingerprint=vocabulary.fingerprint,
            counts=counts.tokens,
            words=counts.words,
            texts=counts.texts,
            scoring=scoring,
            source=source,
        )

    @cached_property
    def scores(self) -> NDArray[np.float32]:
        scores = self.imported if self.counts is None else score_tokens(self.counts, self.scoring)
        assert scores is not None
        scores.flags.writeable = False
        return scores

    @cached_property
    def z_scores(self) -> NDArray[np.float32]:
        """The scores, but as z-scores even if the table is set to give raw log-odds."""
        return self.scores if self.counts is None else score_tokens(self.counts, replace(self.scoring, score="z"))

    def is_marked(self, label: str) -> bool:
        """Say whether a class has words of its own. One like "non-toxic" only lacks others, and tops out on topics."""
        return label not in self.source.get("unmarked", ())

    def check_vocabulary(self, vocabulary: Vocabulary) -> None:
        if vocabulary.fingerprint != self.fingerprint:
            corpus = self.source.get("corpus") or "CORPUS"
            raise InputError(
                f"This table was made for the tokenizer of {self.tokenizer}, and {vocabulary.name} has another. "
                f"Refit it with its other options: dlmsteer fit {shlex.quote(corpus)} "
                f"--model {shlex.quote(vocabulary.name)} -o FILE"
            )

    def save(self, path: Path) -> None:
        header = {
            "classes": self.classes,
            "tokenizer": self.tokenizer,
            "vocabulary_sha256": self.fingerprint,
            "texts": self.texts,
            "scoring": asdict(self.scoring),
            "source": self.source,
            "styles": {name: each.model_dump(exclude_defaults=True) for name, each in self.styles.items()},
        }
        arrays = {"scores": self.scores} if self.counts is None else {"counts": self.counts}
        Stored(FORMAT, VERSION, header, {**arrays, **(self.words.arrays if self.words else {})}).save(path)

    @classmethod
    def from_stored(cls, stored: Stored, path: Path) -> "ScoreTable":
        stored.require(path, FORMAT, VERSION)
        header, words = stored.header, None
        try:
            if "words" in stored.arrays:
                words = WordCounts(json.loads(stored.arrays["words"].tobytes()), stored.arrays["word_counts"])
                if words.counts.shape != (len(header["classes"]), len(words.words)):
                    raise ValueError("its word counts are not one row per class")
            table = cls(
                classes=tuple(header["classes"]),
                tokenizer=header["tokenizer"],
                fingerprint=header["vocabulary_sha256"],
                counts=stored.arrays.get("counts"),
                imported=None if "counts" in stored.arrays else stored.arrays["scores"],
                words=words,
                texts=tuple(header["texts"]),
                scoring=Scoring(**header["scoring"]),
                source=header["source"],
                styles={name: Style(**keys) for name, keys in header.get("styles", {}).items()},
            )
            with np.errstate(all="ignore"):
                if len(table.scores) != len(table.classes) or not np.isfinite(table.scores).all():
                    raise ValueError("its scores are not one finite row per class")
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(path, error) from None
        return table


def describe(table: ScoreTable, vocabulary: Vocabulary, top: int = 15) -> dict[str, Any]:
    """Return each class's top tokens and counts over thresholds, and each pair's Jaccard overlap."""
    check_number("top", top, 1, whole=True)
    table.check_vocabulary(vocabulary)
    ranked, classes = {}, {}
    for number, (name, scores) in enumerate(zip(table.classes, table.scores, strict=True)):
        ranked[name] = np.argsort(-scores, kind="stable")[: (scores > 0).sum()].tolist()
        classes[name] = {
            "texts": table.texts[number],
            "tokens": None if table.counts is None else int(table.counts[number].sum()),
            "top": [
                {"token": vocabulary.texts[token], "id": token, "score": round(float(scores[token]), 4)}
                for token in ranked[name][:top]
            ],
            "over": {str(threshold): int((scores > threshold).sum()) for threshold in THRESHOLDS},
        }
    overlap = [
        {
            "classes": [a, b],
            "jaccard": {str(k): _jaccard(ranked[a][:k], ranked[b][:k]) for k in OVERLAP_SIZES},
        }
        for a, b in combinations(table.classes, 2)
    ]
    return {
        "tokenizer": table.tokenizer,
        "model_written_by": table.source.get("model_written_by"),
        "classes": classes,
        "overlap": overlap,
        "warnings": weak_classes(table),
    }


def typical_words(table: ScoreTable, label: str, top: int) -> list[str]:
    """Return the whole words that most set a class apart, strongest first. Tokens are often parts of words."""
    if table.words is None or not table.is_marked(label):
        return []
    scores = score_tokens(table.words.counts, table.scoring)[table.classes.index(label)]
    ranked = np.argsort(-scores, kind="stable")[: (scores > 0).sum()]
    words = (table.words.words[number].strip().lower() for number in ranked)
    return list(dict.fromkeys(word for word in words if word[:1].isalpha()))[:top]


def weak_classes(table: ScoreTable) -> list[str]:
    """Return a warning for each class that has too few cues to steer toward."""
    return [
        f"The class {name!r} has too few cues to steer well: {cues} of its tokens have z > 2, and {ENOUGH_CUES} "
        "is a working minimum. Add examples, or merge it with a similar class."
        for name, cues in zip(table.classes, (table.z_scores > 2).sum(axis=1), strict=True)
        if cues < ENOUGH_CUES
    ]


def _jaccard(first: list[int], second: list[int]) -> float:
    return round(len({*first} & {*second}) / max(len({*first, *second}), 1), 4)


# Sharper readings of a score table than the paper's, for paced steering and for editing.
#
# A z-score says how sure a difference is, so in a large corpus it tops out on "and" and "food". The log-odds say
# how large the difference is, so they top out on tokens seen once. A cue needs both.

_DECISIVE = 5.0  # log-odds, about 150 to 1, at which a token counts in full
_SURE = 2.0  # the z-score from which log-odds are taken at face value


class Cues(NamedTuple):
    weights: NDArray[np.float64]  # [vocab], with a root mean square of 1 over the corpus's running text
    scale: float  # the same root mean square of the paper's clipped scores


def cues(table: ScoreTable, label: str, clip: float) -> Cues:
    """Weigh each clipped score by its squared log-odds. The weights' size does not depend on the corpus's."""
    scores = table.scores[table.classes.index(label)].astype(float).clip(-clip, clip)
    if table.counts is None:  # a z-score's square grows with its token's frequency, so it stands in for it
        weights, frequency = scores, scores**2
    else:
        weights = scores * np.minimum(1, (log_odds(table, label) / _DECISIVE) ** 2)
        frequency = table.counts.sum(axis=0)
    if not weights.any():
        return Cues(weights, 0.0)
    size, scale = (float(np.average(each**2, weights=frequency)) ** 0.5 for each in (weights, scores))
    return Cues(weights.clip(max=None if table.is_marked(label) else 0) / size, scale)


def evidence(table: ScoreTable, label: str) -> NDArray[np.float64]:
    """Return how many nats each token speaks for the class: its log-odds, shrunk where they are unsure."""
    z = table.z_scores[table.classes.index(label)].astype(float)
    if table.counts is None:
        return (z / 2).clip(-_DECISIVE, _DECISIVE)
    return log_odds(table, label) * np.minimum(1, np.abs(z) / _SURE)


def log_odds(table: ScoreTable, label: str) -> NDArray[np.float64]:
    """Compare a token's rates in the class and the rest, with one count added at equal class sizes."""
    assert table.counts is not None
    own = table.counts[table.classes.index(label)]
    rest = table.counts.sum(axis=0) - own
    size = table.counts.sum() / 2
    return np.log1p(own / own.sum() * size) - np.log1p(rest / rest.sum() * size)
