"""The figures of reports and of traced runs, as PNG."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dlmsteer.evaluation.formatting import METRICS, Scores
from dlmsteer.evaluation.quality import Change, Measures, changes, mean_of_known
from dlmsteer.evaluation.samples import Frame, Sample
from dlmsteer.evaluation.statistics import Floats
from dlmsteer.io.disk import check_replaceable, replacing

Curves = Mapping[str, Sequence[tuple[Any, Scores]]]  # by method: each swept value, with its scores

STYLE: Any = {
    "text.parse_math": False,  # users' names stay text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
}
_SYMBOLS = {"strength": "strength λ", "clip": "clip τ", "alpha": "prior α", "guide_strength": "guide strength"}


@matplotlib.rc_context(STYLE)
def sweep_plot(key: str, curves: Curves) -> bytes:
    """Plot accuracy, perplexity and collapse side by side, since each alone misleads. Bands are 95% intervals."""
    values = list(dict.fromkeys(value for points in curves.values() for value, _ in points))
    values = sorted(values) if all(isinstance(value, int | float) for value in values) else values
    figure = Figure(figsize=(10, 3))
    for axes, metric in zip(figure.subplots(1, 3), ("accuracy", "perplexity", "degenerate"), strict=True):
        for name, points in curves.items():
            x = [values.index(value) for value, _ in points]
            middle, low, high = _with_bounds([scores for _, scores in points], metric)
            axes.plot(x, middle, marker="o", label=name)
            axes.fill_between(x, low, high, alpha=0.15)
        axes.set_xticks(range(len(values)), [str(value)[:20] for value in values])
        axes.set(xlabel=_SYMBOLS.get(key, key), title=METRICS[metric][0], ylim=(0, None))
        if metric != "perplexity":
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return png(figure)


@matplotlib.rc_context(STYLE)
def tradeoff_plot(curves: Curves, cost: str = "perplexity", gain: str = "accuracy") -> bytes:
    """Plot one metric against another along each method's sweep. Each point is marked with its swept value."""
    figure = Figure(figsize=(10, 3.5))
    axes = figure.subplots()
    for name, points in curves.items():
        x, _, _ = _with_bounds([scores for _, scores in points], cost)
        y, low, high = _with_bounds([scores for _, scores in points], gain)
        line, *_ = axes.errorbar(x, y, np.abs([y - low, high - y]), marker="o", elinewidth=0.5, label=name)
        for (value, _), point in zip(points, zip(x, y, strict=True), strict=True):
            axes.annotate(str(value)[:20], point, (4, 4), textcoords="offset points", color=line.get_color())
    for axis, metric in ((axes.xaxis, cost), (axes.yaxis, gain)):
        heading, style = METRICS[metric]
        axis.set_label_text(heading)
        if style.endswith("%"):
            axis.set_major_formatter(PercentFormatter(1))
    figure.legend(frameon=False, loc="outside right center")
    return png(figure)


@matplotlib.rc_context(STYLE)
def class_plot(methods: Mapping[str, Mapping[str, Scores]]) -> bytes:
    """Plot each method's accuracy on each target class (DLM-SWAI's Figure 3)."""
    targets = list(dict.fromkeys(target for by_target in methods.values() for target in by_target))
    figure = Figure(figsize=(10, 3))
    axes = figure.subplots()
    width = 0.8 / len(methods)  # of one bar
    for number, (name, by_target) in enumerate(methods.items()):
        middle, low, high = _with_bounds([by_target.get(target, {}) for target in targets], "accuracy")
        x = np.arange(len(targets)) - 0.4 + (number + 0.5) * width
        axes.bar(x, middle, width, yerr=np.abs([middle - low, high - middle]), label=name, ecolor="0.3")
    axes.set_xticks(range(len(targets)), targets)
    axes.set(ylim=(0, 1.02), ylabel="Accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(frameon=False, loc="outside right center")
    return png(figure)


def _with_bounds(points: Sequence[Scores], metric: str) -> Floats:
    """Return [3, points]: a metric's values, and their lower and upper bounds. What is missing is NaN."""
    rows = [[scores.get(metric), *scores.get("intervals", {}).get(metric, [None, None])] for scores in points]
    return np.array(rows, dtype=float).T


def png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": "dlmsteer"})
    return image.getvalue()


def is_plot(path: Path) -> bool:
    """Say whether `png` drew this file."""
    with path.open("rb") as file:
        return b"tEXtSoftware\0dlmsteer" in file.read(256)


# The figures of a traced run: the TTA-Diffusion slides' Figures 2 and 3, and a heat map

_NAMES = ("fluctuation", "timesteps")
_PLOTTED_STEPS, _GROUPS = 4, 4


def trace_curves(samples: Sequence[Sample], measures: Sequence[Measures]) -> dict[str, Any] | None:
    """Return the JSON data of those figures, or None if no sample was traced."""
    by_time: dict[float, list[tuple[Change, Measures]]] = defaultdict(list)
    for sample, row in zip(samples, measures, strict=True):
        for change in changes(sample.frames):
            by_time[change.time].append((change, row))
    if not by_time:
        return None
    times = sorted(by_time, reverse=True)
    evenly_spaced = [times[(2 * k + 1) * len(times) // (2 * _PLOTTED_STEPS)] for k in range(_PLOTTED_STEPS)]
    drops: dict[str, list[tuple[float, float]]] = {"overwritten": [], "kept": []}  # by the fate of the key tokens
    for fate, points in drops.items():
        for time in times:
            chosen = [change for change, _ in by_time[time] if bool(change.key_change) == (fate == "overwritten")]
            drop = mean_of_known(change.confidence_drop for change in chosen)
            if drop is not None:
                points.append((time, drop))
    return {
        "fluctuation": {f"{time:.2f}": _perplexity_by_fluctuation(by_time[time]) for time in evenly_spaced},
        "confidence_drop": drops,
        "example": next(sample.frames for sample in samples if sample.frames),
    }


def _perplexity_by_fluctuation(step: Sequence[tuple[Change, Measures]]) -> list[tuple[float, float]]:
    """Cut the samples into equal groups by their fluctuation at one step, and pool each group's final perplexity."""
    rows = [(change.fluctuation, measures.get("loss") or 0, measures.get("tokens") or 0) for change, measures in step]
    groups = np.array_split(np.array(sorted(rows, key=lambda row: row[0])), _GROUPS)
    means = [group.mean(axis=0) for group in groups if group.size]
    return [(float(fluctuation), math.exp(loss / tokens)) for fluctuation, loss, tokens in means if tokens]


def trace_figures(curves: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    """Yield a name and a picture for each figure of the data from `trace_curves`."""
    return zip(_NAMES, [_fluctuation_and_forgetting(curves), _heat_map(curves["example"])], strict=True)


def check_figures_folder(folder: Path) -> None:
    """Refuse a folder in which the figures would replace anything but earlier plots."""
    for name in _NAMES:
        check_replaceable(folder / f"{name}.png", "a plot", is_plot)


def save_figures(curves: Mapping[str, Any], folder: Path) -> None:
    check_figures_folder(folder)
    for name, picture in trace_figures(curves):
        with replacing(folder / f"{name}.png") as partial:
            partial.write_bytes(picture)


@matplotlib.rc_context(STYLE)
def _fluctuation_and_forgetting(curves: Mapping[str, Any]) -> bytes:
    figure = Figure(figsize=(10, 3))
    left, right = figure.subplots(1, 2)
    for time, points in curves["fluctuation"].items():
        left.plot(*np.reshape(points, (-1, 2)).T, marker="o", label=f"t/T = {time}")
    left.set(title="Fluctuation and perplexity", xlabel="Fluctuation at that step", ylabel="Final perplexity")
    left.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for name, points in curves["confidence_drop"].items():
        right.plot(*np.reshape(points, (-1, 2)).T, marker=".", label=f"Key tokens {name}")
    right.set(title="The guide's confidence lost at the next step", xlabel="t/T")
    right.yaxis.set_major_formatter(PercentFormatter(1))
    right.invert_xaxis()
    for axes in (left, right):
        axes.legend(frameon=False)
    return png(figure)


@matplotlib.rc_context(STYLE)
def _heat_map(frames: Sequence[Frame]) -> bytes:
    final = [token or "" for token in frames[-1]["tokens"]]
    figure = Figure(figsize=(10, min(20, 1.2 + 0.2 * len(final))))
    axes = figure.subplots()
    image = axes.imshow(np.array([frame["times"] for frame in frames]).T, aspect="auto", cmap="YlGnBu", vmin=0)
    differs = np.array([np.not_equal(a["tokens"], b["tokens"]) for a, b in pairwise(frames)])
    steps, positions = differs.nonzero()
    axes.scatter(steps + 1, positions, s=14, c="white", edgecolors="black", linewidths=0.5)
    axes.set_yticks(range(len(final)), final)
    axes.set(xlabel="Step", title="Each token's timestep in one sample. Dots mark where it changed")
    figure.colorbar(image, label="t/T")
    return png(figure)
