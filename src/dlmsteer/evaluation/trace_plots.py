"""The figures of a traced run, as PNG: the TTA-Diffusion slides' Figures 2 and 3, and a heat map."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dlmsteer.evaluation.diagnostics import Frame
from dlmsteer.evaluation.plots import STYLE, is_plot, png
from dlmsteer.io.disk import replacing
from dlmsteer.io.overwriting import check_replaceable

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
