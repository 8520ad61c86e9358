"""A report's figures, as PNG."""

import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dlmsteer.evaluation.diagnostics import Frame
from dlmsteer.evaluation.formatting import METRICS, Scores
from dlmsteer.io.disk import check_replaceable, replacing

STYLE: Any = {
    "text.parse_math": False,  # users' names stay text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
}
_SYMBOLS = {"strength": "strength λ", "clip": "clip τ", "alpha": "prior α", "guide_strength": "guide strength"}


@matplotlib.rc_context(STYLE)
def sweep_plot(key: str, curves: Mapping[str, Sequence[tuple[Any, Scores]]]) -> bytes:
    """Plot accuracy, perplexity and collapse side by side, since each alone misleads. Bands are 95% intervals."""
    values = list(dict.fromkeys(value for points in curves.values() for value, _ in points))
    values = sorted(values) if all(isinstance(value, int | float) for value in values) else values
    figure = Figure(figsize=(10, 3))
    for axes, metric in zip(figure.subplots(1, 3), ("accuracy", "perplexity", "degenerate"), strict=True):
        for name, points in curves.items():
            places = [values.index(value) for value, _ in points]
            middle, low, high = _with_bounds([scores for _, scores in points], metric)
            axes.plot(places, middle, marker="o", label=name)
            axes.fill_between(places, low, high, alpha=0.15)
        axes.set_xticks(range(len(values)), [str(value)[:20] for value in values])
        axes.set(xlabel=_SYMBOLS.get(key, key), title=METRICS[metric][0], ylim=(0, None))
        if metric != "perplexity":
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return png(figure)


@matplotlib.rc_context(STYLE)
def tradeoff_plot(
    curves: Mapping[str, Sequence[tuple[Any, Scores]]], cost: str = "perplexity", gain: str = "accuracy"
) -> bytes:
    """Plot one metric against another along each method's sweep. Each point is marked with its swept value."""
    figure = Figure(figsize=(10, 3.5))
    axes = figure.subplots()
    for name, points in curves.items():
        (x, *_), (y, low, high) = (_with_bounds([s for _, s in points], each) for each in (cost, gain))
        line, *_ = axes.errorbar(x, y, np.abs([y - low, high - y]), marker="o", elinewidth=0.5, label=name)
        for (value, _), place in zip(points, zip(x, y, strict=True), strict=True):
            axes.annotate(str(value)[:20], place, (4, 4), textcoords="offset points", color=line.get_color())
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
    targets = list(dict.fromkeys(target for each in methods.values() for target in each))
    figure = Figure(figsize=(10, 3))
    axes, width = figure.subplots(), 0.8 / len(methods)
    for number, (name, by_target) in enumerate(methods.items()):
        middle, low, high = _with_bounds([by_target.get(target, {}) for target in targets], "accuracy")
        places = np.arange(len(targets)) - 0.4 + (number + 0.5) * width
        axes.bar(places, middle, width, yerr=np.abs([middle - low, high - middle]), label=name, ecolor="0.3")
    axes.set_xticks(range(len(targets)), targets)
    axes.set(ylim=(0, 1.02), ylabel="Accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(frameon=False, loc="outside right center")
    return png(figure)


def _with_bounds(points: Sequence[Scores], metric: str) -> Any:
    rows = [[each.get(metric), *each.get("intervals", {}).get(metric, [None, None])] for each in points]
    return np.array(rows, dtype=float).T


def png(figure: Figure) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=130, metadata={"Software": "dlmsteer"})
    return image.getvalue()


def is_plot(path: Path) -> bool:
    """Say whether `png` drew this file."""
    with path.open("rb") as file:
        return b"tEXtSoftware\0dlmsteer" in file.read(256)


# The figures of a traced run, as PNG: the TTA-Diffusion slides' Figures 2 and 3, and a heat map.

_NAMES = ("fluctuation", "timesteps")


def trace_figures(curves: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    """Give a name and a picture for each figure of the `curves` from `diagnostics`."""
    return zip(_NAMES, [_fluctuation_and_forgetting(curves), _heat_map(curves["example"])], strict=True)


def check_figures_folder(folder: Path) -> None:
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
    steps, places = differs.nonzero()
    axes.scatter(steps + 1, places, s=14, c="white", edgecolors="black", linewidths=0.5)
    axes.set_yticks(range(len(final)), final)
    axes.set(xlabel="Step", title="Each token's timestep in one sample. Dots mark where it changed")
    figure.colorbar(image, label="t/T")
    return png(figure)
