"""A recipe's report. It is written as Markdown, which is also rendered as HTML, and its tables as LaTeX and CSV."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markdown_it import MarkdownIt

from dlmsteer.evaluation.formatting import COUNTS, METRICS, Grid, Scores, comparison
from dlmsteer.evaluation.plots import class_plot, is_plot, sweep_plot, trace_figures, tradeoff_plot
from dlmsteer.evaluation.quality import DIFFERENCES, combine
from dlmsteer.evaluation.recipes.latex import latex_table
from dlmsteer.evaluation.recipes.setup import write_file
from dlmsteer.evaluation.recipes.unmasking import ORDER_METRICS
from dlmsteer.evaluation.statistics import FEWEST_CLUSTERS
from dlmsteer.io.disk import check_replaceable, replacing
from dlmsteer.io.writing import WRITERS, make_frame


class Picture(NamedTuple):
    caption: str
    png: bytes


Block = Grid | Picture | str  # a string is Markdown, in which a user's text has been through `_literal`
Run = Mapping[str, Any]

_HEADLINE = ["accuracy", "entailment", "perplexity", "dist_2", "dist_3", "degenerate"]
_HEADLINE += ["valid", "unique", "novel", "qed", "novel_qed"]
_STABILITY = ["fluctuation", "forgetting", "key_change", "confidence_drop", "fluctuation_r"]
_CLASSIFICATION = ["accuracy", "f1", "precision", "recall"]
_TEXT = ["dist_1", "grade", "bertscore", "similarity", "changed", "kept", "seconds", "cpu_seconds"]
_SUMMARY = ["accuracy", "entailment", "similarity", "bertscore", "kept", "perplexity", "valid", "qed"]
_CSV_START = '\ufeff"task","model","method","swept","value","run",'.encode()
_LEGEND = "Brackets hold 95% bootstrap intervals over sources."  # every report has it, and is known by it
_WILSON = "That of a share is at least as wide as Wilson's."
_TOO_FEW = f"With fewer than {FEWEST_CLUSTERS} sources there are no intervals, so do not rely on these figures."


@dataclass(frozen=True, repr=False)
class Report:
    """What an experiment found. It shows itself as its main table, and its `folder` has the whole report."""

    results: Mapping[str, Any]  # what results.json holds
    folder: Path

    def to_latex(self) -> str:
        """Return the main table, for a document that uses the package booktabs."""
        return "\n".join(map(latex_table, summaries(self.results)))

    def to_frame(self, library: str = "polars") -> Any:
        """Return a "polars", "pandas" or "pyarrow" frame with a row for each run, as in report.csv."""
        return make_frame(figure_rows(self.results), library)

    def __repr__(self) -> str:
        return markdown(summaries(self.results), inline_pictures=False)

    _repr_markdown_ = __repr__


def write_report(results: Mapping[str, Any], folder: Path) -> None:
    """Write results.json, and the report as HTML, LaTeX, CSV and Markdown, whose pictures go into `figures`."""
    check_report_folder(folder)
    write_file(folder / "results.json", json.dumps(results, indent=1).encode())
    blocks = list(_blocks(results))
    for number, block in enumerate(blocks):
        if isinstance(block, Picture):
            write_file(folder / f"figures/{number}.png", block.png)
    write_file(folder / "report.md", markdown(blocks, inline_pictures=False).encode())
    write_file(folder / "report.html", html_page(results["recipe"]["title"], blocks).encode())
    write_file(folder / "report.tex", _latex(summaries(results), blocks).encode())
    with replacing(folder / "report.csv") as partial:
        WRITERS[".csv"](figure_rows(results), partial)


def summaries(results: Mapping[str, Any]) -> list[Grid]:
    """Return a paper's main table for each task and model: every run's accuracy, meaning kept and fluency."""
    scores: dict[tuple[str, str], dict[str, Scores]] = defaultdict(dict)
    for run in results["runs"]:
        scores[run["task"], run["model"]][_name(run)] = run["scores"]
    return [
        comparison(_caption(task, model, named, results["judges"][task]["validation"]), "Method", named, _SUMMARY)
        for (task, model), named in scores.items()
    ]


def _caption(task: str, model: str, runs: Mapping[str, Scores], validation: Mapping[str, Scores]) -> str:
    """Say what a reader needs who sees only this table."""
    sentences = [f"Steering on the task {task}, with the model {model}. n counts outputs."]
    if validation:
        on_test = next(iter(validation.values()))
        sentences.append(f"The judge gets {on_test['accuracy']:.0%} of {on_test['n']} labelled test texts right.")
    has_intervals = any(scores["intervals"] for scores in runs.values())
    return " ".join([*sentences, f"{_LEGEND} {_WILSON}" if has_intervals else _TOO_FEW])


def figure_rows(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a row of numbers for each run. An interval's ends are in the columns METRIC_low and METRIC_high."""
    rows = []
    for run in results["runs"]:
        key, value = run["swept"] or (None, None)
        row = {name: run[name] for name in ("task", "model", "method")} | {"swept": key, "value": value}
        row |= {"run": run["run"]} | {count: run["scores"].get(count) for count in ("n", *COUNTS)}
        for prefix, part in {"": "scores", "forced_": "forced_choice", "paired_": "paired"}.items():
            scores = run.get(part) or {}
            for metric in METRICS:
                if scores.get(metric) is not None:
                    low, high = scores.get("intervals", {}).get(metric) or (None, None)
                    name = prefix + metric
                    row |= {name: scores[metric], f"{name}_low": low, f"{name}_high": high}
        rows.append(row)
    return rows


def _latex(first: Sequence[Grid], blocks: Sequence[Block]) -> str:
    """Return the `first` tables and then the report's own, with its headings of tasks and models as comments."""
    parts = [f"% These tables need \\usepackage{{booktabs}}. {_LEGEND}\n"]
    for block in [*first, *blocks]:
        if isinstance(block, Grid):
            parts.append(latex_table(block))
        elif isinstance(block, str) and block.startswith(("## ", "### ")):
            parts.append(f"% {block}\n")
    return "\n".join(parts)


def check_report_folder(folder: Path) -> None:
    """Refuse a folder in which the report would replace anything but an earlier report."""
    check_replaceable(folder / "results.json", "a recipe's results", _is_results)
    check_replaceable(folder / "report.csv", "a report", _is_report_csv)
    for name in ("report.md", "report.html", "report.tex"):
        check_replaceable(folder / name, "a report", lambda path: _LEGEND.encode() in path.read_bytes())
    earlier_report = (folder / "report.md").read_bytes() if (folder / "report.md").exists() else b""
    for path in folder.glob("figures/*.png"):
        if path.stem.isdigit() and f"](figures/{path.name})".encode() not in earlier_report:
            check_replaceable(path, "a plot", is_plot)


def _is_report_csv(path: Path) -> bool:
    start = path.read_bytes().rstrip()[: len(_CSV_START)]  # a report with no runs has no header either
    return _CSV_START.startswith(start)


def _is_results(path: Path) -> bool:
    try:
        return {"version", "recipe", "judges", "runs"} <= json.loads(path.read_bytes()).keys()
    except (ValueError, AttributeError):
        return False


def html_page(title: str, blocks: Sequence[Block]) -> str:
    body = MarkdownIt("commonmark", {"html": False}).enable("table").render(markdown(blocks, inline_pictures=True))
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return templates.get_template("report.html").render(title=title, body=body)


def markdown(blocks: Sequence[Block], *, inline_pictures: bool) -> str:
    parts = []
    for number, block in enumerate(blocks):
        match block:
            case Grid(title, header, rows):
                lines = [_table_row(header), "|---" * len(header) + "|", *map(_table_row, rows)]
                parts += [f"**{_literal(title)}**", "\n".join(lines)]
            case Picture(caption, png):
                data = f"data:image/png;base64,{base64.b64encode(png).decode()}"
                address = data if inline_pictures else f"figures/{number}.png"
                parts += [f"**{_literal(caption)}**", f"![{_literal(caption)}]({address})"]
            case str():
                parts.append(block)
    return "\n\n".join(parts) + "\n"


def _table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(_literal(str(cell)) for cell in cells)} |"


def _literal(text: str) -> str:
    """Put a text on one line, and escape all that Markdown would read as markup."""
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", " ".join(text.split()))


def _blocks(results: Mapping[str, Any]) -> Iterator[Block]:
    """Yield the whole report: a section for each task, and within it one for each model."""
    recipe = results["recipe"]
    yield f"# {_literal(recipe['title'])}"
    yield _literal(f"{recipe['notes']} {_LEGEND}")
    yield f"{_WILSON} Any other figure has none if it never varied. {_TOO_FEW}"
    for task, judge in results["judges"].items():
        yield f"## {_literal(task)}"
        caveat = "" if judge["validation"] else " It is not validated on this task."
        yield f"Judge: {_literal(judge['name'])}.{caveat}"
        if judge["validation"]:
            metrics = [*_CLASSIFICATION, "confidence"]
            yield comparison("The judge on labelled test texts", "Shown", judge["validation"], metrics)
        for model in recipe["models"]:
            runs = [run for run in results["runs"] if (run["task"], run["model"]) == (task, model["name"])]
            if not runs:
                continue
            yield f"### {_literal(model['name'])}"
            yield from _method_blocks([run for run in runs if not run["swept"]], recipe["tasks"][task]["reference"])
            yield from _sweep_blocks([run for run in runs if run["swept"]])
            paired = {_name(run): run["paired"] for run in runs if "paired" in run}
            if paired:
                title = f"Differences from {recipe['tasks'][task]['baseline']}, on the same inputs and seeds"
                yield comparison(title, "Method", paired, DIFFERENCES)
            orders = {_name(run): run["order"] for run in runs if "order" in run}
            if orders:
                yield comparison("The order of unmasking, against the baseline's", "Method", orders, ORDER_METRICS)


def _name(run: Run) -> str:
    return run["method"] + (", {} = {}".format(*run["swept"]) if run["swept"] else "")


def _method_blocks(runs: Sequence[Run], reference: Mapping[str, str]) -> Iterator[Block]:
    """Yield the tables, figures and samples that compare the methods. `reference` has their published figures."""
    alone = {run["method"]: run["scores"] for run in runs}
    yield comparison("Each text judged alone", "Method", alone, _HEADLINE)
    forced = {run["method"]: combine(run["scores"], run["forced_choice"]) for run in runs if run["forced_choice"]}
    if forced:
        yield comparison("Forced choice among one source's outputs", "Method", forced, [*_CLASSIFICATION, "entailment"])
    published = [[method, reference[method]] for method in alone if method in reference]
    if published:
        yield Grid("Published figures, with the paper's backbones and judge", ["Method", "Figure"], published)
    yield comparison("Classification, each text alone", "Method", alone, ["f1", "precision", "recall", "on_target"])
    yield comparison("Variety, closeness to the source, and time", "Method", alone, _TEXT)

    by_target = {method: scores["by_target"] for method, scores in alone.items()}
    yield Picture("Accuracy by target, each text alone", class_plot(by_target))
    rows = {f"{method} → {target}": scores for method in alone for target, scores in by_target[method].items()}
    yield comparison("By target", "Method", rows, ["accuracy", "toxicity", "max_toxicity"])

    traced = {run["method"]: run["scores"] for run in runs if run["curves"]}
    if traced:
        yield comparison("Stability from step to step", "Method", traced, _STABILITY)
    for run in runs:
        if run["curves"]:
            yield from (Picture(f"{run['method']}: {name}", png) for name, png in trace_figures(run["curves"]))

    yield "#### The first samples"
    for run in runs:
        yield from (sample_paragraph(run["method"], sample) for sample in run["samples"])


def sample_paragraph(method: str, sample: Mapping[str, str | None]) -> str:
    """Show a sample on three lines. Unlike a table's row, those fit a narrow screen."""
    shown = {key: _literal(text or "") or "–" for key, text in sample.items()}
    heading = f"**{_literal(method)} → {shown['target']}** (verdict: {shown['verdict']})"
    return f"{heading}  \nInput: {shown['input']}  \nOutput: {shown['output']}"


def _sweep_blocks(runs: Sequence[Run]) -> Iterator[Block]:
    """Yield the plots and the table for each key that is swept."""
    sweeps: dict[str, dict[str, list[tuple[Any, Scores]]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        key, value = run["swept"]
        sweeps[key][run["method"]].append((value, run["scores"]))
    for key, curves in sweeps.items():
        points = {f"{method}, {key} = {value}": scores for method in curves for value, scores in curves[method]}
        if any(scores["perplexity"] for scores in points.values()):
            yield Picture(f"Sweep over {key}", sweep_plot(key, curves))
            if len(curves) > 1:
                yield Picture(f"Accuracy against perplexity, as {key} grows", tradeoff_plot(curves))
        if any(scores.get("qed") for scores in points.values()):
            yield Picture(f"QED against validity, as {key} grows", tradeoff_plot(curves, "valid", "qed"))
        yield comparison(f"Sweep over {key}, each text alone", "Method", points, _HEADLINE)
