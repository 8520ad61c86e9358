"""What a report says: the results of a recipe as headings, tables and figures."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from dlmsteer.evaluation.formatting import Grid, comparison
from dlmsteer.evaluation.plots import class_plot, is_plot, sweep_plot, trace_figures, tradeoff_plot
from dlmsteer.evaluation.quality import DIFFERENCES
from dlmsteer.evaluation.statistics import FEWEST_CLUSTERS
from dlmsteer.io.disk import check_replaceable, replacing

# Writing blocks as Markdown, and as one self-contained HTML page. Users' text stays text in both.


class Heading(NamedTuple):
    level: int
    text: str


class Picture(NamedTuple):
    caption: str
    png: bytes

    @property
    def as_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


class Prose(Grid):
    """A grid of long texts. On a narrow screen, each row's cells stand one under another."""

    css_class = "prose"


Block = Heading | Grid | Picture | str


def write_html(blocks: Sequence[Block], path: Path) -> None:
    """The first block is the page's title."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    _write(path, templates.get_template("report.html").render(blocks=blocks).encode())


def write_markdown(blocks: Sequence[Block], path: Path) -> None:
    """Pictures go into the folder `figures` beside the file."""

    def row(cells: Iterable[object]) -> str:
        return f"| {' | '.join(_literal(str(cell)) for cell in cells)} |"

    parts = []
    for number, block in enumerate(blocks):
        match block:
            case Heading(level, text):
                parts.append(f"{'#' * level} {_literal(text)}")
            case Grid(title, header, rows):
                lines = [row(header), "|---" * len(header) + "|", *map(row, rows)]
                parts += [f"**{_literal(title)}**", "\n".join(lines)]
            case Picture(caption, png):
                _write(path.parent / f"figures/{number}.png", png)
                parts.append(f"![{_literal(caption)}](figures/{number}.png)")
            case str():
                parts.append(_literal(block))
    _write(path, ("\n\n".join(parts) + "\n").encode())


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def _literal(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", " ".join(text.split()))


Run = Mapping[str, Any]

_HEADLINE = ["accuracy", "perplexity", "dist_2", "dist_3", "degenerate", "valid", "unique", "novel", "qed", "novel_qed"]
_STABILITY = ["fluctuation", "forgetting", "key_change", "confidence_drop", "fluctuation_r"]
_CLASSIFICATION = ["accuracy", "f1", "precision", "recall"]
_TEXT = ["dist_1", "grade", "bertscore", "similarity", "changed", "kept", "entailment", "seconds"]
_LEGEND = "Brackets hold 95% bootstrap intervals over sources."  # every report has it, and is known by it


def check_report_folder(folder: Path) -> None:
    """Refuse a folder in which the report would replace anything but an earlier report."""
    check_replaceable(folder / "results.json", "a recipe's results", _is_results)
    for name in ("report.md", "report.html"):
        check_replaceable(folder / name, "a report", lambda path: _LEGEND.encode() in path.read_bytes())
    earlier = (folder / "report.md").read_bytes() if (folder / "report.md").exists() else b""

    def is_figure(path: Path) -> bool:
        return is_plot(path) or f"](figures/{path.name})".encode() in earlier

    for path in folder.glob("figures/*.png"):
        if path.stem.isdigit():
            check_replaceable(path, "a plot", is_figure)


def _is_results(path: Path) -> bool:
    try:
        return {"version", "recipe", "judges", "runs"} <= json.loads(path.read_bytes()).keys()
    except (ValueError, AttributeError):
        return False


def write_report(results: Mapping[str, Any], folder: Path) -> None:
    check_report_folder(folder)
    with replacing(folder / "results.json") as partial:
        partial.write_text(json.dumps(results, indent=1), encoding="utf-8")
    blocks = list(_blocks(results))
    write_markdown(blocks, folder / "report.md")
    write_html(blocks, folder / "report.html")


def _blocks(results: Mapping[str, Any]) -> Iterator[Block]:
    recipe = results["recipe"]
    yield Heading(1, recipe["title"])
    yield f"{recipe['notes'].strip()} {_LEGEND}".strip()
    yield f"A figure has none if it rests on fewer than {FEWEST_CLUSTERS} sources, or never varied. Do not rely on it."
    for task, judge in results["judges"].items():
        yield Heading(2, task)
        yield f"Judge: {judge['name']}." + ("" if judge["validation"] else " It is not validated on this task.")
        if judge["validation"]:
            metrics = [*_CLASSIFICATION, "confidence"]
            yield comparison("The judge on labelled test texts", "Shown", judge["validation"], metrics)
        for model in recipe["models"]:
            runs = [run for run in results["runs"] if (run["task"], run["model"]) == (task, model["name"])]
            if not runs:
                continue
            yield Heading(3, model["name"])
            yield from _methods([run for run in runs if not run["swept"]], recipe["tasks"][task]["reference"])
            yield from _sweeps([run for run in runs if run["swept"]])
            if paired := {_name(run): run["paired"] for run in runs if "paired" in run}:
                title = f"Differences from {recipe['tasks'][task]['baseline']}, on the same inputs and seeds"
                yield comparison(title, "Method", paired, DIFFERENCES)


def _name(run: Run) -> str:
    return run["method"] + (", {} = {}".format(*run["swept"]) if run["swept"] else "")


def _methods(runs: Sequence[Run], reference: Mapping[str, str]) -> Iterator[Block]:
    alone = {run["method"]: run["scores"] for run in runs}
    yield comparison("Each text judged alone", "Method", alone, _HEADLINE)
    if forced := {
        run["method"]: {"n": run["scores"]["n"]} | run["forced_choice"] for run in runs if run["forced_choice"]
    }:
        yield comparison("Forced choice among one source's outputs", "Method", forced, _CLASSIFICATION)
    if published := [[name, reference[name]] for name in alone if name in reference]:
        yield Grid("Published figures, with the paper's backbones and judge", ["Method", "Figure"], published)
    yield comparison("Classification, each text alone", "Method", alone, [*_CLASSIFICATION[1:], "on_target"])
    yield comparison("Variety, closeness to the source, and time", "Method", alone, _TEXT)
    by_target = {name: scores["by_target"] for name, scores in alone.items()}
    yield Picture("Accuracy by target, each text alone", class_plot(by_target))
    rows = {f"{name} → {target}": scores for name, each in by_target.items() for target, scores in each.items()}
    yield comparison("By target", "Method", rows, ["accuracy", "toxicity", "max_toxicity"])
    if traced := [run for run in runs if run["curves"]]:
        yield comparison(
            "Stability from step to step", "Method", {r["method"]: r["scores"] for r in traced}, _STABILITY
        )
    for run in traced:
        yield from (Picture(f"{run['method']}: {name}", png) for name, png in trace_figures(run["curves"]))
    yield Prose(
        "The first samples",
        ["Method", "Target", "Verdict", "Input", "Output"],
        [
            [run["method"], *(sample[key] or "–" for key in ("target", "verdict", "input", "output"))]
            for run in runs
            for sample in run["samples"]
        ],
    )


def _sweeps(runs: Sequence[Run]) -> Iterator[Block]:
    sweeps: dict[str, dict[str, list[tuple[Any, Run]]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        key, value = run["swept"]
        sweeps[key][run["method"]].append((value, run["scores"]))
    for key, curves in sweeps.items():
        if any(scores["perplexity"] for curve in curves.values() for _, scores in curve):
            yield Picture(f"Sweep over {key}", sweep_plot(key, curves))
            if len(curves) > 1:
                yield Picture(f"Accuracy against perplexity, as {key} grows", tradeoff_plot(curves))
        if any(scores.get("qed") for curve in curves.values() for _, scores in curve):
            yield Picture(f"QED against validity, as {key} grows", tradeoff_plot(curves, "valid", "qed"))
        points = {f"{name}, {key} = {value}": scores for name, curve in curves.items() for value, scores in curve}
        yield comparison(f"Sweep over {key}, each text alone", "Method", points, _HEADLINE)
