"""Measuring whether steering worked, and what it cost."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from narwhals.typing import IntoFrame

from dlmsteer import defaults
from dlmsteer.config import Name
from dlmsteer.errors import InputError, require_extra, warn
from dlmsteer.evaluation.judges import JudgeSpec
from dlmsteer.evaluation.judging import judge_samples, score_verdicts, validate
from dlmsteer.evaluation.quality import Quality, combine, score_quality
from dlmsteer.evaluation.samples import Sample, read_run
from dlmsteer.io.corpus import Corpus, read_corpus
from dlmsteer.io.tables import frame_rows
from dlmsteer.names import choose
from dlmsteer.tasks.base import Result

Runs = Name | IntoFrame | Iterable[Name | IntoFrame | Result]


def evaluate(
    runs: Runs,
    *,
    judge: Name | None = None,
    target: str | None = None,
    judge_on: str = "whole",
    label_map: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    hypothesis: str = JudgeSpec.hypothesis,
    rubric: str | None = None,
    judge_url: str | None = None,
    judge_key_env: str | None = None,
    forced_choice: bool = False,
    validation: Corpus | None = None,
    perplexity: Name | None = defaults.PERPLEXITY_MODEL,
    bertscore: str | None = None,
    similarity: str | None = None,
    entailment: str | None = None,
    source_column: str | None = None,
    molecules: str | None = None,
    figures: Name | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Score results, run files or data frames, and return what `dlmsteer evaluate --json` prints.

    The keywords are its flags. With no `judge` there is no accuracy, and the rest is measured as usual.
    """
    whole = choose(judge_on, ("whole", "output"), "--judge-on") == "whole"
    has_judge_options = any([label_map, classes, rubric, judge_url, judge_key_env, forced_choice])
    if judge is None and (has_judge_options or validation is not None):
        raise InputError("The options for judging need a judge. Add --judge, or drop them.")
    samples_by_run = _read_runs(runs, target, source_column)
    samples = [sample for run in samples_by_run.values() for sample in run]
    if figures:
        require_extra("matplotlib", "eval")
        from dlmsteer.evaluation import plots

        plots.check_figures_folder(Path(figures))
        if not any(len(sample.frames) > 1 for sample in samples):
            raise InputError("--figures needs a run made with --trace, by a trained denoiser or with --allocation.")

    loaded_judge = about_judge = None
    if judge is not None:
        spec = JudgeSpec(os.fspath(judge), label_map or {}, classes, hypothesis, rubric, judge_url, judge_key_env)
        loaded_judge = spec.load([aim.label for sample in samples for aim in sample.aims], device)
        validated = loaded_judge.validation if validation is None else validate(read_corpus(validation), loaded_judge)
        about_judge = {"name": loaded_judge.name, "forced_choice": forced_choice, "validation": validated}
    verdicts = judge_samples(samples, loaded_judge, forced=forced_choice, whole=whole) if loaded_judge else []
    measures = Quality(
        perplexity=None if str(perplexity).lower() == "none" else str(perplexity),
        bertscore=bertscore,
        similarity=similarity,
        entailment=entailment,
        molecules=molecules,
        device=device,
    ).measure(samples)

    def score(rows: slice) -> dict[str, Any]:
        scores = score_quality(samples[rows], measures[rows])
        return combine(scores, score_verdicts(samples[rows], verdicts[rows], loaded_judge)) if loaded_judge else scores

    by_run = {}
    start = 0
    for name, run in samples_by_run.items():
        by_run[name] = score(slice(start, start + len(run)))
        start += len(run)
    report = score(slice(None)) | {"judge": about_judge, "runs": by_run}
    if figures:
        plots.save_figures(plots.trace_curves(samples, measures) or {}, Path(figures))
    if loaded_judge and not any(sample.target for sample in samples):
        warn("No row has a target, so there is no accuracy. Name the class that counts as right with --target.")
    if report.get("unparsed"):
        warn(f"The judge gave no readable verdict for {report['unparsed']:,} of the texts. They count as misses.")
    return report


def _read_runs(runs: Runs, target: str | None, column: str | None) -> dict[str, list[Sample]]:
    """Return each run's samples by its name. All loose `Result`s together are one run."""
    named: dict[str, list[Sample]] = {}
    several: Any = [runs] if isinstance(runs, str | os.PathLike) or frame_rows(runs) is not None else runs
    for number, run in enumerate(several, 1):
        if isinstance(run, Result):
            frames = [asdict(frame) for frame in run.frames or ()]
            sample = Sample(run.input, run.text, run.task, target or run.target, frames=frames)
            named.setdefault("results", []).append(sample)
        elif isinstance(run, str | os.PathLike):
            named[os.fspath(run)] = read_run(Path(run), target=target, source_column=column)
        else:
            named[f"table {number}"] = read_run(run, target=target, source_column=column)
    if not named:
        raise InputError("There is nothing to evaluate. Give results, or run files.")
    return named
