"""Bootstrap intervals, classification scores and agreement between raters."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
# A statistic takes how often each resample holds each row, [resamples, rows], and returns its values, [resamples].
Statistic = Callable[[Floats], Floats]

NO_VERDICT = "(no verdict)"
FEWEST_CLUSTERS = 10  # resampling fewer gives an interval that is far too narrow
_RESAMPLES, _AT_ONCE = 2000, 100
_SHARES = ("accuracy", "degenerate", "changed", "entailment", "valid", "unique", "novel")


def estimate(
    statistics: Mapping[str, Statistic], clusters: Sequence[Hashable], shares: Sequence[str] = _SHARES
) -> dict[str, Any]:
    """Return each statistic's value, or None if it is undefined, and 95% percentile-bootstrap "intervals".

    `clusters` names each row's cluster. Whole clusters are resampled, because the outputs for one input resemble each
    other. If all rows are of one cluster, they are resampled singly. Near 0 or 1, resampling cannot see the cases that
    did not occur, so the interval of each of the `shares` is at least as wide as Wilson's.
    """
    rows = len(clusters)
    numbers = {cluster: number for number, cluster in enumerate(dict.fromkeys(clusters))}
    cluster_of_row = [numbers[cluster] for cluster in clusters] if len(numbers) > 1 else list(range(rows))
    count = max(cluster_of_row) + 1
    rng = np.random.default_rng(0)
    resampled: dict[str, list[float]] = {name: [] for name in statistics}
    with np.errstate(all="ignore"):
        values = {name: statistic(np.ones((1, rows)))[0] for name, statistic in statistics.items()}
        for _ in range(_RESAMPLES // _AT_ONCE):
            weights = rng.multinomial(count, np.full(count, 1 / count), _AT_ONCE)[:, cluster_of_row].astype(float)
            for name, statistic in statistics.items():
                resampled[name].extend(statistic(weights))
    known = {name: float(value) for name, value in values.items() if np.isfinite(value)}
    intervals = {name: np.nanpercentile(resampled[name], [2.5, 97.5]).tolist() for name in known}
    for name in intervals.keys() & shares:
        low, high = _wilson_interval(known[name], rows)
        intervals[name] = [min(low, intervals[name][0]), max(high, intervals[name][1])]
    return {name: known.get(name) for name in statistics} | {"intervals": intervals if count >= FEWEST_CLUSTERS else {}}


def _wilson_interval(share: float, rows: int, z: float = 1.96) -> tuple[float, float]:
    """Return the 95% score interval of a share (Wilson 1927)."""
    middle = share + z**2 / (2 * rows)
    half_width = z * (share * (1 - share) / rows + z**2 / (4 * rows**2)) ** 0.5
    scale = 1 + z**2 / rows
    return max(0, (middle - half_width) / scale), min(1, (middle + half_width) / scale)


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Statistic:
    """Return the statistic that divides the sum of the rows' numerators by the sum of their denominators."""
    return lambda weights: (weights @ np.asarray(numerators, float)) / (weights @ np.asarray(denominators, float))


def mean(values: Sequence[float | None]) -> Statistic:
    """Return the statistic that averages the rows that have a value."""
    array = np.array(values, dtype=float)  # None becomes NaN
    return ratio(np.nan_to_num(array), ~np.isnan(array))


def correlation(first: Sequence[float | None], second: Sequence[float | None]) -> Statistic:
    """Return the statistic for Pearson's r over the rows that have both values."""
    pairs = np.array([first, second], dtype=float)
    has_both = ~np.isnan(pairs).any(axis=0)
    x, y = np.nan_to_num(pairs)

    def pearson(weights: Floats) -> Floats:
        shares = weights * has_both / (weights * has_both).sum(axis=1, keepdims=True)
        dx = x - (shares @ x)[:, None]
        dy = y - (shares @ y)[:, None]
        return (shares * dx * dy).sum(axis=1) / np.sqrt((shares * dx**2).sum(axis=1) * (shares * dy**2).sum(axis=1))

    return pearson


class Confusion:
    """True against judged classes. A missing verdict is wrong, and a row with no true class takes no part."""

    def __init__(self, truths: Sequence[str | None], verdicts: Sequence[str | None], classes: Sequence[str]) -> None:
        self._classes = list(classes)
        # Both are one-hot: [rows, classes], and [rows, classes + 1], where the last stands for no verdict.
        self._true = np.array([[truth == name for name in classes] for truth in truths], dtype=float)
        judged = np.array([[verdict == name for name in [*classes, None]] for verdict in verdicts], dtype=float)
        self._judged = judged * self._true.sum(axis=1, keepdims=True)

    def _scores(self, weights: Floats) -> dict[str, Floats]:
        """Return [resamples, classes] for each score, with 0 where it is undefined."""
        hits = weights @ (self._true * self._judged[:, :-1])
        true = weights @ self._true
        judged = weights @ self._judged[:, :-1]
        return {
            "precision": hits / judged.clip(min=1),
            "recall": hits / true.clip(min=1),
            "f1": 2 * hits / (true + judged).clip(min=1),
            "one_vs_rest_accuracy": 1 - (true + judged - 2 * hits) / true.sum(axis=1, keepdims=True).clip(min=1),
        }

    def macro(self, score: str) -> Statistic:
        """Return the statistic that averages a score over the classes that are some row's true class."""
        is_present = self._true.any(axis=0)
        return lambda weights: self._scores(weights)[score][:, is_present].sum(axis=1) / is_present.sum()

    def per_class(self) -> dict[str, dict[str, Any]]:
        """Return each class's number of rows, "n", and its scores."""
        scores = self._scores(np.ones((1, len(self._true))))
        return {
            name: {"n": int(self._true[:, k].sum())} | {score: float(row[0, k]) for score, row in scores.items()}
            for k, name in enumerate(self._classes)
        }

    def matrix(self) -> dict[str, dict[str, int]]:
        """Count the rows by their true class, and then by their verdict."""
        counts = (self._true.T @ self._judged).astype(int).tolist()
        verdicts = [*self._classes, NO_VERDICT]
        return {name: dict(zip(verdicts, row, strict=True)) for name, row in zip(self._classes, counts, strict=True)}


def fleiss_kappa(counts: Sequence[Sequence[int]]) -> float | None:
    """Return the agreement beyond chance (Fleiss 1971). `counts` is [items, classes], with equally many raters each."""
    table = np.array(counts, dtype=float)
    raters = table[0].sum() if table.size else 0
    if raters < 2:
        return None
    observed = ((table * (table - 1)).sum(axis=1) / (raters * (raters - 1))).mean()
    chance = ((table.sum(axis=0) / table.sum()) ** 2).sum()
    return None if chance == 1 else float((observed - chance) / (1 - chance))
