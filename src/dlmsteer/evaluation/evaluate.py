"""Measuring whether steering worked, and what it cost."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import Any

from narwhals.typing import IntoFrame

from dlmsteer import defaults
from dlmsteer.config import Name
from dlmsteer.errors import InputError, require_extra, warn
from dlmsteer.evaluation.diagnostics import curves
from dlmsteer.evaluation.judges import JudgeSpec
from dlmsteer.evaluation.judging import judge_samples, score_verdicts, validate
from dlmsteer.evaluation.quality import Quality, combine, score_quality
from dlmsteer.evaluation.samples import Sample, read_run
from dlmsteer.io.corpus import Corpus, read_corpus
from dlmsteer.io.tables.frames import frame_rows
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
    if judge is None and (
        label_map or classes or rubric or judge_url or judge_key_env or forced_choice or validation is not None
    ):
        raise InputError("The options for judging need a judge. Add --judge, or drop them.")
    named = _read(runs, target, source_column)
    samples = [sample for each in named.values() for sample in each]
    if figures:
        require_extra("matplotlib", "eval")
        from dlmsteer.evaluation import plots

        plots.check_figures_folder(Path(figures))
    if figures and not any(len(sample.frames) > 1 for sample in samples):
        raise InputError("--figures needs a run made with --trace, by a trained denoiser or with --allocation.")
    loaded, verdicts, about_judge = None, [], None
    if judge is not None:
        options = {
            "classes": classes,
            "hypothesis": hypothesis,
            "rubric": rubric,
            "url": judge_url,
            "key_env": judge_key_env,
        }
        spec = JudgeSpec(name=os.fspath(judge), label_map=label_map or {}, **options)  # type: ignore[arg-type]
        loaded = spec.load([name for sample in samples for name, _ in sample.aims], device)
        checked = validate(read_corpus(validation), loaded) if validation is not None else loaded.validation
        verdicts = judge_samples(samples, loaded, forced=forced_choice, whole=whole)
        about_judge = {"name": loaded.name, "forced_choice": forced_choice, "validation": checked}
    measures = Quality(
        perplexity=None if str(perplexity).lower() == "none" else str(perplexity),
        bertscore=bertscore,
        similarity=similarity,
        entailment=entailment,
        molecules=molecules,
        device=device,
    ).measure(samples)

    def score(rows: slice) -> dict[str, Any]:
        quality = score_quality(samples[rows], measures[rows])
        return combine(quality, score_verdicts(samples[rows], verdicts[rows], loaded)) if loaded else quality

    ends = accumulate(map(len, named.values()))
    by_run = {name: score(slice(end - len(named[name]), end)) for name, end in zip(named, ends, strict=True)}
    report = score(slice(None)) | {"judge": about_judge, "runs": by_run}
    if figures:
        plots.save_figures(curves([sample.frames for sample in samples], measures) or {}, Path(figures))
    if loaded and not any(sample.target for sample in samples):
        warn("No row has a target, so there is no accuracy. Name the class that counts as right with --target.")
    if report.get("unparsed"):
        warn(f"The judge gave no readable verdict for {report['unparsed']:,} of the texts. They count as misses.")
    return report


def _read(runs: Runs, target: str | None, column: str | None) -> dict[str, list[Sample]]:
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
