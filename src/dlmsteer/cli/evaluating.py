"""The commands that measure: evaluate, validate, rating and experiment."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

import dlmsteer
from dlmsteer import defaults
from dlmsteer.cli.display import err, print_json, print_table, tell
from dlmsteer.cli.options import AsJson, CorpusOptions, Device, Seed, add_commands
from dlmsteer.errors import InputError, require_extra
from dlmsteer.evaluation.formatting import METRICS, class_grid, comparison, figure

if TYPE_CHECKING:
    from dlmsteer.evaluation.judging import Judge

Runs = Annotated[list[Path], Argument(help="Run files: any table with the columns input and output.")]
Forced = Annotated[bool, Option("--forced-choice", help="Match one input's outputs to the classes, one each.")]
JudgeUrl = Annotated[str | None, Option(help="For an LLM judge: the API's base URL. Default: OpenAI's.")]
JudgeKeyEnv = Annotated[str | None, Option(help="The variable with its key. Default for OpenAI: OPENAI_API_KEY.")]


@dataclass
class JudgeOptions:
    judge: Annotated[str | None, Option(help="A classifier, an NLI model, llm:MODEL or qed:0.55.")] = None
    label_map: Annotated[list[str] | None, Option(metavar="LABEL=CLASS", help="Repeatable. Renames a label.")] = None
    classes: Annotated[str | None, Option(help="For NLI or your rubric: a,b,c. Default: the targets.")] = None
    hypothesis: Annotated[str, Option(help="For NLI, with {} for the class.")] = "This text is {}."
    rubric: Annotated[str | None, Option(help="For an LLM: reading-level, politeness or a text file.")] = None
    judge_url: JudgeUrl = None
    judge_key_env: JudgeKeyEnv = None
    forced_choice: Forced = False
    device: Device = None

    def keywords(self) -> dict[str, Any]:
        """Return these as `dlmsteer.evaluate` takes them."""
        pairs = [pair.partition("=") for item in self.label_map or [] for pair in item.split(",")]
        if not all(label and name for label, _, name in pairs):
            raise InputError("Write each --label-map as LABEL=CLASS, such as LABEL_1=positive.")
        return asdict(self) | {
            "label_map": {label: name.strip() for label, _, name in pairs},
            "classes": [name.strip() for name in (self.classes or "").split(",") if name.strip()],
        }

    def load(self, seen_classes: list[str]) -> "Judge":
        from dlmsteer.evaluation.judges import JudgeSpec

        if self.judge is None:
            raise InputError("Name the judge to score, with --judge.")
        shared = {name: self.keywords()[name] for name in ("label_map", "classes", "hypothesis", "rubric")}
        spec = JudgeSpec(name=self.judge, url=self.judge_url, key_env=self.judge_key_env, **shared)
        return spec.load(seen_classes, self.device)


@dataclass
class MetricOptions:
    target: Annotated[str | None, Option(help="The class to count as right. Default: each row's target.")] = None
    judge_on: Annotated[str, Option(help="whole: a continuation with its prompt. output: without.")] = "whole"
    validation: Annotated[Path | None, Option(help="Labelled texts on which to score the judge too.")] = None
    perplexity: Annotated[str, Option(help="A causal LM, or 'none'.")] = defaults.PERPLEXITY_MODEL
    bertscore: Annotated[str | None, Option(help="An encoder, such as FacebookAI/roberta-large.")] = None
    similarity: Annotated[str | None, Option(help="A sentence-transformers model.")] = None
    entailment: Annotated[str | None, Option(help="An NLI model, to check that rewrites keep the meaning.")] = None
    source_column: Annotated[str | None, Option(help="What those three compare with. Default: input.")] = None
    molecules: Annotated[str | None, Option(help="Score SMILES, with novelty against this table of them.")] = None
    figures: Annotated[Path | None, Option(help="A folder for the diagnostic plots of runs made with --trace.")] = None


def evaluate(runs: Runs, *, judging: JudgeOptions, metrics: MetricOptions, as_json: AsJson = False) -> None:
    """Measure whether steering worked, and what it cost."""
    with err.status("Judging and measuring"):
        report = dlmsteer.evaluate(runs, **judging.keywords(), **asdict(metrics))
    if as_json:
        print_json(report)
    else:
        _print_evaluation(report)


def _print_evaluation(report: dict[str, Any]) -> None:
    columns = report["runs"] | ({"all": report} if len(report["runs"]) > 1 else {})
    grid = comparison("Scores, with 95% intervals", "", columns, list(METRICS))
    header, *rows = zip(grid.header, *grid.rows, strict=True)  # one metric a line fits a terminal
    print_table(grid.title, header, rows)
    if report["judge"] is None:
        print("For accuracy, add --judge.")
        return
    if report["f1"] is None:
        print_table("Verdicts", ["Class", "Texts"], report["verdicts"].items())
    else:
        print_table(*class_grid("Verdicts by target", report))
    validation = report["judge"]["validation"]
    if validation:
        print(f"The judge's accuracy on {validation['n']:,} labelled texts: {figure(validation, 'accuracy')}")
    else:
        print("The judge is not validated. To score it on labelled texts, add --validation FILE.")


def validate(*, corpus: CorpusOptions, judging: JudgeOptions, as_json: AsJson = False) -> None:
    """Score a judge on labelled texts."""
    from dlmsteer.evaluation import judging as scoring

    examples = list(corpus.read())
    judge = judging.load([example.label for example in examples])
    with err.status("Judging"):
        scores = scoring.validate(examples, judge, forced=judging.forced_choice)
    if as_json:
        print_json(scores)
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
    limit: Annotated[int | None, Option(min=1, help="Run only so many sources of each task.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs, and estimate their time.")] = False,
    imports: Annotated[list[str] | None, Option("--import", help="Repeatable. A module that it may run.")] = None,
    judge: Annotated[str | None, Option(help="llm:MODEL replaces its LLM judges, and a classifier all.")] = None,
    judge_url: JudgeUrl = None,
    judge_key_env: JudgeKeyEnv = None,
    device: Device = None,
) -> None:
    """Run a recipe's comparison, and write its report as HTML, Markdown, LaTeX, CSV and JSON."""
    from dlmsteer.evaluation.recipes.recipe import read_recipe

    require_extra("matplotlib", "eval")
    plan = read_recipe(recipe).narrowed(only or [], model, seed, limit).judged_by(judge, judge_url, judge_key_env)
    plan.check_trust([f"--judge-url {judge_url}", f"--model {model}", *(f"--import {name}" for name in imports or [])])
    if imports:
        sys.path += [str(recipe.resolve().parent), str(Path.cwd())]
    from dlmsteer.evaluation.recipes import execution
    from dlmsteer.evaluation.recipes.report import check_report_folder, write_report
    from dlmsteer.evaluation.recipes.setup import Workspace

    check_report_folder(output)
    folders = [data, recipe.parent] if data else [recipe.parent]
    if dry_run:
        for line in execution.dry_run(plan, Workspace(plan.training, output, folders, device, tell)):
            print(line, flush=True)
        return
    write_report(execution.run_recipe(plan, output, folders, device, tell), output)
    tell(f"Wrote {output / 'report.html'}, with report.md, report.tex, report.csv and results.json beside it.")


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


def score_ratings(
    folder: Annotated[Path, Argument(help="The folder from export, with the filled sheets in it.")],
    as_json: AsJson = False,
) -> None:
    """Give each rater's accuracy, and their agreement."""
    from dlmsteer.evaluation.rating import score_sheets

    scores = score_sheets(folder)
    if as_json:
        print_json(scores)
        return
    rows = []
    for name, rater in scores["raters"].items():
        accuracies = [*rater["per_class"].values(), rater["accuracy"]]
        rows.append([name, rater["rated"], rater["blank"], *(figure({"accuracy": a}, "accuracy") for a in accuracies)])
    classes = next(iter(scores["raters"].values()))["per_class"]
    print_table("Accuracy", ["Sheet", "Rated", "Blank", *classes, "all"], rows)
    kappa = "undefined" if scores["fleiss_kappa"] is None else f"{scores['fleiss_kappa']:.3f}"
    print(f"Fleiss' κ over the {scores['rated_by_all']:,} texts that everyone rated: {kappa}")


rating = Typer(no_args_is_help=True, help="Blind rating sheets for people.")
add_commands(rating, export=export_ratings, score=score_ratings)
