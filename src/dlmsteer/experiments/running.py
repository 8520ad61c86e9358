"""Running a recipe. Every run and every score is kept on disk, so a rerun does only what is missing."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

from dlmsteer.backbones.base import Backbone
from dlmsteer.backbones.loading import load_backbone, load_vocabulary
from dlmsteer.evaluation.diagnostics import curves
from dlmsteer.evaluation.judging import judge_samples, score_verdicts, validate
from dlmsteer.evaluation.quality import Quality, combine, score_quality
from dlmsteer.evaluation.samples import read_run
from dlmsteer.experiments.materials import Materials
from dlmsteer.experiments.recipe import Cell, Options, Recipe, build
from dlmsteer.experiments.stages import Workshop
from dlmsteer.files import read_text, replacing
from dlmsteer.storage import digest
from dlmsteer.tasks.batch import run_identity, run_to_file
from dlmsteer.tasks.generation import Generation
from dlmsteer.tasks.inputs import Template
from dlmsteer.tasks.records import to_line
from dlmsteer.tasks.results import Request
from dlmsteer.tasks.rewriting.task import Rewriting
from dlmsteer.tasks.running import Runner

VERSION = 1
_VALIDATION_TEXTS = 200  # of each class, at most
_SHOWN_SOURCES = 2


def run_recipe(
    recipe: Recipe, folder: Path, data: Sequence[Path], device: str | None, log: Callable[[str], None]
) -> dict[str, Any]:
    """Return the results that results.json holds."""
    # Equal choices of metrics are one object, so that their models load once.
    shared = cache(lambda quality: quality)
    workshop = Workshop(recipe.training, folder, data, device, log)
    meters = {name: shared(_quality(task.metrics, workshop)) for name, task in recipe.tasks.items()}
    tasks = {name: Materials(name, task, recipe, workshop) for name, task in recipe.tasks.items()}
    cells = list(recipe.cells())
    for materials in (tasks[name] for name in dict.fromkeys(cell.task for cell in cells)):
        log(f"{materials.name}: {len(materials.sources)} sources toward {', '.join(materials.targets)}")
        log(f"{materials.name}: judged as {', '.join(materials.judge.classes)}")  # a bad judge fails now, not hours in
    runs = []
    for model in recipe.models:
        if not (own := [cell for cell in cells if model.name in (recipe.tasks[cell.task].models or [model.name])]):
            continue
        vocabulary = load_vocabulary(workshop.model(model.name))
        backbone = load_backbone(vocabulary, device=device, dtype=model.dtype, device_map=model.device_map)
        for number, cell in enumerate(own, 1):
            point = " at {} = {}".format(*cell.swept) if cell.swept else ""
            log(f"{model.name}, run {number} of {len(own)}: {cell.task}, {cell.name}{point}")
            runs.append((model.name, cell, _write(cell, tasks[cell.task], backbone)))
        del backbone
    results = []
    for model_name, cell, path in runs:
        materials = tasks[cell.task]
        key = digest(path.name, materials.judge_identity, materials.task.judge_on, materials.task.metrics)
        scores = _stored(folder / "scores" / f"{key}.json", partial(_score, path, materials, meters[cell.task]))
        place = {"model": model_name, "task": cell.task, "method": cell.name, "swept": cell.swept}
        results.append(place | {"run": path.relative_to(folder).as_posix()} | scores)
    judges = {
        name: {"name": each.judge_name, "validation": _validations(each, [r for r in results if r["task"] == name])}
        for name, each in tasks.items()
        if any(cell.task == name for cell in cells)
    }
    return {"version": VERSION, "recipe": asdict(recipe), "judges": judges, "runs": results}


def _quality(metrics: Options, workshop: Workshop) -> Quality:
    quality = build(Quality, {**metrics, "device": workshop.device}, "metrics")
    return replace(quality, molecules=quality.molecules and str(workshop.locate(quality.molecules)))


def _real(materials: Materials) -> Path:
    """Make a run of the corpus's own texts, as many as each method writes."""
    examples = materials.balanced(len(materials.sources) * len(materials.targets) * materials.task.samples)
    rows = [
        {"task": "continue", "input": "", "output": text, "target": label, "source": text}
        for text, label, *_ in examples
    ]
    with replacing(path := materials.workshop.folder / "runs" / f"{digest(rows)}.jsonl") as partial_file:
        partial_file.write_bytes(b"".join(map(to_line, rows)))
    return path


def _write(cell: Cell, materials: Materials, backbone: Backbone) -> Path:
    """Run every source toward every target. All methods get the same noise, so comparisons are paired."""
    if cell.method.steer == "real":
        return _real(materials)
    task, recipe, template = materials.task, materials.recipe, materials.task.template
    steering = {target: materials.steering(cell.method, target, backbone) for target in materials.targets}
    pairs = [
        (source, steering[target])
        for source in materials.sources
        for target in steering
        if not (task.rewrite and target == source.label)
    ]
    requests = [
        Request(
            template and Template(template).fill({"text": source.text}),
            each[sample % len(each)],
            recipe.seed,
            index,
            sample,
        )
        for index, (source, each) in enumerate(pairs)
        for sample in range(task.samples)
    ]
    columns = [{"source": source.text, "source_label": source.label} for source, _ in pairs]
    kind = Rewriting if task.rewrite else partial(Generation, system=task.system)
    job = kind(Runner(backbone, recipe.batch_size, cell.method.trace), cell.method.preset, cell.method.settings)
    path = materials.workshop.folder / "runs" / f"{digest(run_identity(job, requests, columns))}.jsonl"
    fresh, start = not any(path.parent.glob(f"{path.name}*")), time.perf_counter()
    run_to_file(job, requests, columns, path)
    if fresh:  # a resumed run's time would be partial
        _stored(path.with_suffix(".time"), lambda: {"seconds": (time.perf_counter() - start) / len(requests)})
    return path


def _score(path: Path, materials: Materials, quality: Quality) -> dict[str, Any]:
    materials.workshop.log(f"{materials.name}: scoring {path.name}")
    samples, judge = read_run(path, source_column=None if materials.task.rewrite else "source"), materials.judge
    whole = materials.task.judge_on == "whole"
    verdicts = judge_samples(samples, judge, forced=False, whole=whole)
    measures, clock = quality.measure(samples), path.with_suffix(".time")
    scores = combine(score_quality(samples, measures), score_verdicts(samples, verdicts, judge))
    scores |= json.loads(read_text(clock)) if clock.exists() else {}
    forced = None
    complete = len(materials.targets) == len(judge.classes) and not materials.task.rewrite
    if complete and materials.task.template and all(len(sample.aims) == 1 for sample in samples):
        forced = score_verdicts(samples, judge_samples(samples, judge, forced=True, whole=whole), judge)
    shown = list(zip(samples, verdicts, strict=True))[:: materials.task.samples][
        : _SHOWN_SOURCES * len(materials.targets)
    ]
    return {
        "scores": scores,
        "forced_choice": forced,
        "curves": curves([sample.frames for sample in samples], measures),
        "words": median(len((sample.output or "").split()) for sample in samples),
        "samples": [
            {"input": sample.input, "output": sample.output, "target": sample.target, "verdict": verdict.label}
            for sample, verdict in shown
        ],
    }


def _validations(materials: Materials, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Score the judge on the test part, whole and cut to the length of the outputs that it judged."""
    by_class = [[each for each in materials.parts["test"] if each.label == name] for name in materials.classes]
    size = min(_VALIDATION_TEXTS, *map(len, by_class))
    whole = [example for examples in by_class for example in examples[:size]]
    words = max(1, round(median(run["words"] for run in runs)))
    short = [example._replace(text=" ".join(example.text.split()[:words])) for example in whole]
    return {
        name: _stored(
            materials.workshop.folder / "scores" / f"{digest(materials.judge_identity, examples)}.json",
            lambda examples=examples: validate(examples, materials.judge),  # type: ignore[misc]
        )
        for name, examples in {"whole texts": whole, f"their first {words} words": short}.items()
        if examples
    }


def _stored(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        text = json.dumps(compute())
        with replacing(path) as partial_file:
            partial_file.write_text(text, encoding="utf-8")
    return json.loads(read_text(path))
