"""The commands that measure: evaluate, validate, rating and experiment."""

import json
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from dlmsteer import defaults
from dlmsteer.cli.display import err, print_table, tell
from dlmsteer.cli.options import AsJson, CorpusOptions, Device, Seed, grouped
from dlmsteer.errors import InputError, require_extra, warn
from dlmsteer.evaluation.formatting import METRICS, class_grid, comparison, figure
from dlmsteer.names import choose

if TYPE_CHECKING:
    from dlmsteer.evaluation.judges.base import Judge

Runs = Annotated[list[Path], Argument(help="Run files: any table with the columns input and output.")]
Forced = Annotated[bool, Option("--forced-choice", help="Match one input's outputs to the classes, one each.")]


@dataclass
class JudgeOptions:
    judge: Annotated[str, Option(help="A classifier or NLI model (a Hub name or a folder), llm:MODEL or qed:0.55.")]
    label_map: Annotated[list[str] | None, Option(metavar="LABEL=CLASS", help="Repeatable. Renames a label.")] = None
    classes: Annotated[str | None, Option(help="For NLI or your rubric: a,b,c. Default: the targets.")] = None
    hypothesis: Annotated[str, Option(help="For NLI, with {} for the class.")] = "This text is {}."
    rubric: Annotated[str | None, Option(help="For an LLM: reading-level, politeness or a text file.")] = None
    judge_url: Annotated[str | None, Option(help="For an LLM: the API's base URL. Default: OpenAI's.")] = None
    forced_choice: Forced = False
    device: Device = None

    def load(self, seen_classes: list[str]) -> "Judge":
        from dlmsteer.evaluation.judges.loading import JudgeSpec

        pairs = [pair.partition("=") for item in self.label_map or [] for pair in item.split(",")]
        if not all(label and name for label, _, name in pairs):
            raise InputError("Write each --label-map as LABEL=CLASS, such as LABEL_1=positive.")
        spec = JudgeSpec(
            name=self.judge,
            label_map={label: name.strip() for label, _, name in pairs},
            classes=[name.strip() for name in (self.classes or "").split(",") if name.strip()],
            hypothesis=self.hypothesis,
            rubric=self.rubric,
            url=self.judge_url,
        )
        return spec.load(seen_classes, self.device)


@grouped
def evaluate(
    runs: Runs,
    *,
    judging: JudgeOptions,
    target: Annotated[str | None, Option(help="The class to count as right. Default: each row's target.")] = None,
    judge_on: Annotated[str, Option(help="whole: a continuation with its prompt. output: without.")] = "whole",
    validation: Annotated[Path | None, Option(help="Labelled texts on which to score the judge too.")] = None,
    perplexity: Annotated[str, Option(help="A causal LM, or 'none'.")] = defaults.PERPLEXITY_MODEL,
    bertscore: Annotated[str | None, Option(help="An encoder, such as FacebookAI/roberta-large.")] = None,
    similarity: Annotated[str | None, Option(help="A sentence-transformers model.")] = None,
    entailment: Annotated[str | None, Option(help="An NLI model, to check that rewrites keep the meaning.")] = None,
    source_column: Annotated[str | None, Option(help="What those three compare with. Default: input.")] = None,
    molecules: Annotated[str | None, Option(help="Score SMILES, with novelty against this table of them.")] = None,
    figures: Annotated[Path | None, Option(help="A folder for the diagnostic plots of runs made with --trace.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure whether steering worked, and what it cost."""
    from dlmsteer.attributes.corpus import read_corpus
    from dlmsteer.evaluation.diagnostics import curves
    from dlmsteer.evaluation.judging import judge_samples, score_verdicts, validate
    from dlmsteer.evaluation.quality import Quality, combine, score_quality
    from dlmsteer.evaluation.samples import read_run

    whole = choose(judge_on, ("whole", "output"), "--judge-on") == "whole"
    files = {str(path): read_run(path, target=target, source_column=source_column) for path in runs}
    samples = [sample for each in files.values() for sample in each]
    if figures and not any(len(sample.frames) > 1 for sample in samples):
        raise InputError("--figures needs a run made with --trace, by a trained denoiser or with --allocation.")
    judge = judging.load([name for sample in samples for name, _ in sample.aims])
    quality = Quality(
        perplexity=None if perplexity.lower() == "none" else perplexity,
        bertscore=bertscore,
        similarity=similarity,
        entailment=entailment,
        molecules=molecules,
        device=judging.device,
    )
    with err.status("Judging and measuring"):
        checked = validate(read_corpus(validation), judge) if validation else judge.validation
        verdicts = judge_samples(samples, judge, forced=judging.forced_choice, whole=whole)
        measures = quality.measure(samples)

    def score(rows: slice) -> dict[str, Any]:
        return combine(
            score_quality(samples[rows], measures[rows]), score_verdicts(samples[rows], verdicts[rows], judge)
        )

    ends = list(accumulate(map(len, files.values())))
    report = score(slice(None)) | {
        "judge": {"name": judge.name, "forced_choice": judging.forced_choice, "validation": checked},
        "runs": {name: score(slice(end - len(files[name]), end)) for name, end in zip(files, ends, strict=True)},
    }
    if figures:
        _save_figures(curves([sample.frames for sample in samples], measures) or {}, figures)
    if as_json:
        print(json.dumps(report, ensure_ascii=False, indent=2))
    else:
        _print_evaluation(report)
    if not any(sample.target for sample in samples):
        warn("No row has a target, so there is no accuracy. Name the class that counts as right with --target.")
    if report["unparsed"]:
        warn(f"{report['unparsed']:,} verdicts could not be read. They count as misses.")


def _save_figures(curves: dict[str, Any], folder: Path) -> None:
    require_extra("matplotlib", "eval")
    from dlmsteer.evaluation.trace_plots import trace_figures

    folder.mkdir(parents=True, exist_ok=True)
    for name, picture in trace_figures(curves):
        (folder / f"{name}.png").write_bytes(picture)


def _print_evaluation(report: dict[str, Any]) -> None:
    columns = report["runs"] | ({"all": report} if len(report["runs"]) > 1 else {})
    grid = comparison("Scores, with 95% intervals", "", columns, list(METRICS))
    header, *rows = zip(grid.header, *grid.rows, strict=True)  # one metric a line fits a terminal
    print_table(grid.title, header, rows)
    if report["f1"] is None:
        print_table("Verdicts", ["Class", "Texts"], report["verdicts"].items())
    else:
        print_table(*class_grid("Verdicts by target", report))
    if checked := report["judge"]["validation"]:
        print(f"The judge's accuracy on {checked['n']:,} labelled texts: {figure(checked, 'accuracy')}")
    else:
        print("The judge is not validated. To score it on labelled texts, add --validation FILE.")


@grouped
def validate(*, corpus: CorpusOptions, judging: JudgeOptions, as_json: AsJson = False) -> None:
    """Score a judge on labelled texts."""
    from dlmsteer.evaluation import judging as scoring

    examples = list(corpus.read())
    judge = judging.load([example.label for example in examples])
    with err.status("Judging"):
        scores = scoring.validate(examples, judge, forced=judging.forced_choice)
    if as_json:
        print(json.dumps(scores, ensure_ascii=False, indent=2))
    else:
        print_validation(scores)


def print_validation(scores: dict[str, Any]) -> None:
    named = scores["by_target"] | {"all": scores}
    print_table(*comparison("Scores, with 95% intervals", "Class", named, ["accuracy", "confidence", "f1"]))
    print_table(*class_grid("Verdicts by label", scores))


def experiment(
    recipe: Annotated[Path, Argument(help="A TOML recipe, such as those in recipes/.")],
    output: Annotated[Path, Option("--output", "-o", help="A folder for the work and the report. A rerun resumes.")],
    data: Annotated[Path | None, Option(help="A folder with the corpora. Default: download the papers'.")] = None,
    only: Annotated[list[str] | None, Option(help="Repeatable. Run only the task or method of this name.")] = None,
    model: Annotated[str | None, Option(help="Run this model in place of the recipe's.")] = None,
    seed: Annotated[int | None, Option(help="Use this seed in place of the recipe's.")] = None,
    device: Device = None,
) -> None:
    """Run a recipe's comparison, and write its report as JSON, Markdown and HTML."""
    from dlmsteer.experiments.recipe import read_recipe

    require_extra("matplotlib", "eval")
    plan = read_recipe(recipe).narrowed(only or [], model, seed)
    from dlmsteer.experiments.report import write_report
    from dlmsteer.experiments.running import run_recipe

    write_report(run_recipe(plan, output, [*([data] if data else []), recipe.parent], device, tell), output)
    tell(f"Wrote {output / 'report.html'}, with report.md and results.json beside it.")


rating = Typer(no_args_is_help=True, help="Blind rating sheets for people.")


@rating.command("export")
def export_ratings(
    runs: Runs,
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the sheets and their key.")],
    raters: Annotated[int, Option(help="How many sheets to write.")] = 3,
    items: Annotated[int | None, Option(help="Texts to sample, or sets with forced choice. Default: all.")] = None,
    forced_choice: Forced = False,
    seed: Seed = 0,
) -> None:
    """Write shuffled sheets that hide each text's target."""
    from dlmsteer.evaluation.rating import KEY, export_sheets
    from dlmsteer.evaluation.samples import read_run

    samples = [sample for path in runs for sample in read_run(path)]
    count = export_sheets(samples, output, raters=raters, items=items, forced=forced_choice, seed=seed)
    tell(f"Wrote {raters} sheets of {count:,} texts to {output}. Keep {KEY} from the raters.")


@rating.command("score")
def score_ratings(
    folder: Annotated[Path, Argument(help="The folder from export, with the filled sheets in it.")],
    as_json: AsJson = False,
) -> None:
    """Give each rater's accuracy, and their agreement."""
    from dlmsteer.evaluation.rating import score_sheets

    scores = score_sheets(folder)
    if as_json:
        return print(json.dumps(scores, ensure_ascii=False, indent=2))
    rows = [
        [name, rater["rated"], rater["blank"], *(figure({"accuracy": a}, "accuracy") for a in accuracies)]
        for name, rater in scores["raters"].items()
        for accuracies in [[*rater["per_class"].values(), rater["accuracy"]]]
    ]
    classes = next(iter(scores["raters"].values()))["per_class"]
    print_table("Accuracy", ["Sheet", "Rated", "Blank", *classes, "all"], rows)
    kappa = "undefined" if scores["fleiss_kappa"] is None else f"{scores['fleiss_kappa']:.3f}"
    return print(f"Fleiss' κ over the {scores['rated_by_all']:,} texts that everyone rated: {kappa}")
