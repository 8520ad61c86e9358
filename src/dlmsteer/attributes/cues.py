"""Sharper readings of a score table than the paper's, for paced steering and for editing.

A z-score says how sure a difference is, so in a large corpus it tops out on "and" and "food". The log-odds say
how large the difference is, so they top out on tokens seen once. A cue needs both.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlmsteer.attributes.score_table import ScoreTable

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
