"""TTA-Diffusion's diagnostics, from the frames of a traced run."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dlmsteer.evaluation.statistics import Floats, Statistic

Frame = Mapping[str, Any]

KEY_SHARE = 0.2  # of the tokens, those with the largest importance
_PLOTTED_STEPS, _GROUPS = 4, 4


class Change(NamedTuple):
    """What the prediction at one step did to the guided text of the step before."""

    time: float
    fluctuation: float  # the share of tokens that differ between the step's noisy input and its output
    forgetting: float  # the share that differ between the guided text and the prediction
    key_change: float | None  # the same among the key tokens
    confidence_drop: float | None  # how much of the guide's probability of the target was lost


def changes(frames: Sequence[Frame]) -> list[Change]:
    found = []
    for before, after in pairwise(frames):
        if not (places := [i for i, token in enumerate(before["tokens"]) if token is not None]):
            continue
        ranked = sorted(places, key=lambda i: -before["importance"][i])
        keys = ranked[: math.ceil(KEY_SHARE * len(places))] if any(before["importance"]) else []
        change = Change(
            after["time"],
            fmean(after["noisy"][i] != after["tokens"][i] for i in places),
            fmean(before["tokens"][i] != after["predicted"][i] for i in places),
            fmean(before["tokens"][i] != after["predicted"][i] for i in keys) if keys else None,
            None if before["confidence"] is None else before["confidence"] - after["predicted_confidence"],
        )
        found.append(change)
    return found


def stability(frames: Sequence[Frame]) -> dict[str, float | None]:
    """Return one sample's mean of each diagnostic over its steps."""
    _, *columns = zip(*steps, strict=True) if (steps := changes(frames)) else [()]
    known = ([value for value in column if value is not None] for column in columns)
    return {name: fmean(values) for name, values in zip(Change._fields[1:], known, strict=False) if values}


def correlation(first: Sequence[float | None], second: Sequence[float | None]) -> Statistic:
    """Pearson's r over the rows that have both values."""
    pairs = np.array([first, second], dtype=float)
    (x, y), counted = np.nan_to_num(pairs), ~np.isnan(pairs).any(axis=0)

    def r(weights: Floats) -> Floats:
        shares = weights * counted / (weights * counted).sum(axis=1, keepdims=True)
        dx, dy = (values - (shares @ values)[:, None] for values in (x, y))
        return (shares * dx * dy).sum(axis=1) / np.sqrt((shares * dx**2).sum(axis=1) * (shares * dy**2).sum(axis=1))

    return r


def curves(traces: Sequence[Sequence[Frame]], measures: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """Return the data of the slides' Figures 2 and 3, and the first sample's frames for a heat map."""
    by_time = defaultdict(list)
    for frames, row in zip(traces, measures, strict=True):
        for change in changes(frames):
            by_time[change.time].append((change, row.get("loss") or 0, row.get("tokens") or 0))
    if not by_time:
        return None
    times = sorted(by_time, reverse=True)
    plotted = dict.fromkeys(times[(2 * k + 1) * len(times) // (2 * _PLOTTED_STEPS)] for k in range(_PLOTTED_STEPS))
    drops: dict[str, list[tuple[float, float]]] = {"overwritten": [], "kept": []}
    for name, points in drops.items():
        for time in times:
            chosen = [c for c, _, _ in by_time[time] if bool(c.key_change) == (name == "overwritten")]
            if values := [change.confidence_drop for change in chosen if change.confidence_drop is not None]:
                points.append((time, fmean(values)))
    groups = {f"{time:.2f}": _perplexity_by_fluctuation(by_time[time]) for time in plotted}
    return {"fluctuation": groups, "confidence_drop": drops, "example": next(filter(None, traces))}


def _perplexity_by_fluctuation(rows: Sequence[tuple[Change, float, float]]) -> list[tuple[float, float]]:
    """Cut the samples into equal groups by their fluctuation at one step, and pool each group's final perplexity."""
    table = np.array(sorted(((c.fluctuation, loss, tokens) for c, loss, tokens in rows), key=lambda row: row[0]))
    groups = [group.mean(axis=0) for group in np.array_split(table, _GROUPS) if group[:, 2].any()]
    return [(float(fluctuation), math.exp(loss / tokens)) for fluctuation, loss, tokens in groups]
