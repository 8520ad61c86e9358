"""Scoring a table's counts with swai.py, and reading the result: the paper's analyses, and our sharper cues."""

from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.errors import check_number
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.steering.swai import score_tokens

THRESHOLDS = (2, 3, 5)
OVERLAP_SIZES = (100, 500, 1000)
ENOUGH_CUES = 10  # the paper's hardest class has 4 tokens with z > 2, and its next hardest 70
_DECISIVE_LOG_ODDS = 5.0  # about 150 to 1, at which a token counts in full
_SURE_Z = 2.0  # the z-score from which log-odds are taken at face value
_SCORES: WeakKeyDictionary[ScoreTable, NDArray[np.float32]] = WeakKeyDictionary()


def table_scores(table: ScoreTable) -> NDArray[np.float32]:
    """Return the table's scores [classes, vocab]. They are computed once, and shared, so they are read-only."""
    if table not in _SCORES:
        scores = table.values if table.counts is None else score_tokens(table.counts, table.scoring)
        scores.flags.writeable = False
        _SCORES[table] = scores
    return _SCORES[table]


def _z_scores(table: ScoreTable) -> NDArray[np.float32]:
    """Return z-scores [classes, vocab], even if the table is set to give raw log-odds."""
    if table.counts is None or table.scoring.score == "z":
        return table_scores(table)
    return score_tokens(table.counts, replace(table.scoring, score="z"))


# The analyses of DLM-SWAI's Tables 7 and 10 to 12


def describe(table: ScoreTable, vocabulary: Vocabulary, top: int = 15) -> dict[str, Any]:
    """Return each class's top tokens and counts over thresholds, and each pair's Jaccard overlap."""
    check_number("top", top, 1, whole=True)
    table.check_vocabulary(vocabulary)
    ranked = {}
    classes = {}
    for number, (name, scores) in enumerate(zip(table.classes, table_scores(table), strict=True)):
        ranked[name] = _ranked(scores)
        classes[name] = {
            "texts": table.texts[number],
            "tokens": None if table.counts is None else int(table.counts[number].sum()),
            "top": [
                {"token": vocabulary.texts[token], "id": token, "score": round(float(scores[token]), 4)}
                for token in ranked[name][:top]
            ],
            "over": {str(threshold): int((scores > threshold).sum()) for threshold in THRESHOLDS},
        }
    overlap = []
    for first, second in combinations(table.classes, 2):
        jaccard = {str(k): _jaccard(set(ranked[first][:k]), set(ranked[second][:k])) for k in OVERLAP_SIZES}
        overlap.append({"classes": [first, second], "jaccard": jaccard})
    warnings = [
        f"The class {name!r} has too few cues to steer well: {count} of its tokens have z > 2, and {ENOUGH_CUES} "
        "is a working minimum. Add examples, or merge it with a similar class."
        for name, count in zip(table.classes, (_z_scores(table) > 2).sum(axis=1), strict=True)
        if count < ENOUGH_CUES
    ]
    return {
        "tokenizer": table.tokenizer,
        "model_written_by": table.source.get("model_written_by"),
        "classes": classes,
        "overlap": overlap,
        "warnings": warnings,
    }


def token_rows(table: ScoreTable, vocabulary: Vocabulary) -> list[dict[str, Any]]:
    """Return a row for each class and each token that the table knows, with a class's highest scores first."""
    known = np.flatnonzero(table.values.any(axis=0))
    rows = []
    for number, (name, scores) in enumerate(zip(table.classes, table_scores(table), strict=True)):
        for token in known[np.argsort(-scores[known], kind="stable")].tolist():
            count = None if table.counts is None else int(table.counts[number, token])
            text = vocabulary.texts[token]
            rows.append({"class": name, "token": text, "id": token, "count": count, "score": float(scores[token])})
    return rows


def typical_words(table: ScoreTable, label: str, top: int) -> list[str]:
    """Return the whole words that most set a class apart, strongest first. Tokens are often parts of words."""
    if table.words is None or not table.is_marked(label):
        return []
    scores = score_tokens(table.words.counts, table.scoring)[table.classes.index(label)]
    words = [table.words.words[index].strip().lower() for index in _ranked(scores)]
    return list(dict.fromkeys(word for word in words if word[:1].isalpha()))[:top]


def _ranked(scores: NDArray[np.float32]) -> list[int]:
    """Return the indexes of the positive scores, highest first."""
    return np.argsort(-scores, kind="stable")[: (scores > 0).sum()].tolist()


def _jaccard(first: set[int], second: set[int]) -> float:
    return round(len(first & second) / max(len(first | second), 1), 4)


# Our additions, for paced steering and for editing
#
# A z-score says how sure a difference is, so in a large corpus it is highest for "and" and "food". The log-odds say
# how large it is, so they are highest for tokens seen once. A cue, a token that speaks for a class, needs both.


class Cues(NamedTuple):
    weights: NDArray[np.float64]  # [vocab], with a root mean square of 1 over the corpus's running text
    scale: float  # the same root mean square of the paper's clipped scores


def cues(table: ScoreTable, label: str, clip: float) -> Cues:
    """Weigh each clipped score by its squared log-odds. The weights' size does not depend on the corpus's."""
    scores = table_scores(table)[table.classes.index(label)].astype(float).clip(-clip, clip)
    if table.counts is None:
        weights = scores
        frequency = scores**2  # a z-score's square grows with its token's frequency, so it stands in for it
    else:
        weights = scores * np.minimum(1, (_smoothed_log_odds(table, label) / _DECISIVE_LOG_ODDS) ** 2)
        frequency = table.counts.sum(axis=0)
    if not weights.any():
        return Cues(weights, 0.0)
    weights_rms = float(np.average(weights**2, weights=frequency)) ** 0.5
    scores_rms = float(np.average(scores**2, weights=frequency)) ** 0.5
    if not table.is_marked(label):  # a class such as "non-toxic" has no words of its own to push toward
        weights = weights.clip(max=0)
    return Cues(weights / weights_rms, scores_rms)


def evidence(table: ScoreTable, label: str) -> NDArray[np.float64]:
    """Return how many nats each token speaks for the class [vocab]: its log-odds, shrunk where they are unsure."""
    z = _z_scores(table)[table.classes.index(label)].astype(float)
    if table.counts is None:
        return (z / 2).clip(-_DECISIVE_LOG_ODDS, _DECISIVE_LOG_ODDS)  # a rough stand-in, since there are no counts
    return _smoothed_log_odds(table, label) * np.minimum(1, np.abs(z) / _SURE_Z)


def _smoothed_log_odds(table: ScoreTable, label: str) -> NDArray[np.float64]:
    """Compare each token's rates in the class and the rest [vocab], with one count added at equal class sizes."""
    assert table.counts is not None
    in_class = table.counts[table.classes.index(label)]
    in_rest = table.counts.sum(axis=0) - in_class
    size = table.counts.sum() / 2
    return np.log1p(in_class / in_class.sum() * size) - np.log1p(in_rest / in_rest.sum() * size)
