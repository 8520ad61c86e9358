"""Running a recipe. Every run and every score is kept on disk, so a rerun does only what is missing."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import dlmsteer
from dlmsteer.config import build
from dlmsteer.digests import digest, file_digest, path_digest
from dlmsteer.errors import without_passwords
from dlmsteer.evaluation.diagnostics import curves
from dlmsteer.evaluation.judging import judge_samples, on_target, score_verdicts, validate
from dlmsteer.evaluation.quality import Quality, combine, differences, score_quality
from dlmsteer.evaluation.recipes.recipe import Cell, Keys, Recipe
from dlmsteer.evaluation.recipes.setup import TaskSetup, Workspace, free_models
from dlmsteer.evaluation.samples import Sample, read_run
from dlmsteer.io.corpus import Example
from dlmsteer.io.disk import read_text, replacing, to_line
from dlmsteer.io.templates import Template

VERSION = 1
_VALIDATION_TEXTS = 200  # of each class, at most
_SHOWN_SOURCES = 2
_TIMED_OUTPUTS = 8


def run_recipe(
    recipe: Recipe, folder: Path, data: Sequence[Path], device: str | None, log: Callable[[str], None]
) -> dict[str, Any]:
    """Return the results that results.json holds."""
    workspace = Workspace(recipe.training, folder, data, device, log)
    tasks = _probed_tasks(recipe, workspace)
    for setup in tasks.values():
        log(f"{setup.name}: {len(setup.sources)} sources toward {', '.join(setup.targets)}")
        log(f"{setup.name}: judged as {', '.join(setup.judge.classes)}")  # one that is to be trained is trained now
    runs = []
    for model in recipe.models:
        own = list(recipe.cells(model.name))
        if not own:
            continue
        loaded = dlmsteer.load(
            workspace.model(model.name), device=device, dtype=model.dtype, device_map=model.device_map
        )
        for number, cell in enumerate(own, 1):
            log(f"{without_passwords(model.name)}, run {number} of {len(own)}: {cell}")
            runs.append((without_passwords(model.name), cell, _write(cell, tasks[cell.task], loaded)))
        del loaded
        free_models()
    shared = cache(lambda quality: quality)  # equal choices of metrics are one object, so their models load once
    meters = {name: shared(_quality(setup.task.metrics, workspace)) for name, setup in tasks.items()}
    results = []
    for model_name, cell, path in runs:
        setup = tasks[cell.task]
        measuring = setup.judge_identity, setup.task.judge_on, _metrics_identity(meters[cell.task])
        key = digest(path.name, file_digest(path), *measuring)
        scores = _stored(folder / "scores" / f"{key}.json", partial(_score, path, setup, meters[cell.task]))
        place = {"model": model_name, "task": cell.task, "method": cell.name, "swept": cell.swept}
        results.append(place | {"run": path.relative_to(folder).as_posix()} | scores)
    _compare(results, recipe)
    judges = {
        name: {"name": each.judge_name, "validation": _validations(each, [r for r in results if r["task"] == name])}
        for name, each in tasks.items()
    }
    settings = json.loads(without_passwords(json.dumps(recipe.model_dump())))
    return {"version": VERSION, "recipe": settings, "judges": judges, "runs": results}


def dry_run(recipe: Recipe, workspace: Workspace) -> Iterator[str]:
    """Yield a line for each run, and then their total. A few outputs of each are timed, and nothing is trained."""
    tasks = _probed_tasks(recipe, workspace)
    total, untimed = 0.0, 0
    for spec in recipe.models:
        model = stream = None
        free_models()
        hardware = {"device": workspace.device, "dtype": spec.dtype, "device_map": spec.device_map}
        model = None if spec.name in recipe.training else dlmsteer.load(spec.name, lazy=True, **hardware)  # type: ignore[arg-type]
        for cell in recipe.cells(spec.name):
            setup, method = tasks[cell.task], cell.method
            outputs = len(setup.pairs) * setup.task.samples
            line = f"{without_passwords(spec.name)}: {cell}: {outputs:,} outputs"
            if model is None or method.guide in recipe.training:
                untimed += 1
                yield f"{line}, after training"
                continue
            if method.steer in ("activation", "real"):  # to fit directions takes long, and to apply them no time
                cell = cell._replace(method=method.replace(steer="none"))
            stream = _stream(cell, setup, model, setup.pairs[: max(1, _TIMED_OUTPUTS // setup.task.samples)])()
            start = time.perf_counter()
            timed = sum(event.result is not None for event in stream)
            seconds = (time.perf_counter() - start) / timed * outputs
            total += seconds
            yield f"{line}, about {timedelta(seconds=round(seconds))}"
    rest = f" the {untimed} run(s) that wait for training," if untimed else ""
    yield f"In all, about {timedelta(seconds=round(total))}. That leaves out{rest} training and judging."


def _probed_tasks(recipe: Recipe, workspace: Workspace) -> dict[str, TaskSetup]:
    """Set up the tasks, and try each judge and metric on one text, so that a bad one fails now and not hours in."""
    tasks = {cell.task: TaskSetup(cell.task, recipe.tasks[cell.task], recipe, workspace) for cell in recipe.cells()}
    text = f"The time is {time.time()}."  # which no judge has in its cache
    for setup in tasks.values():
        setup.probe_judge(text)
    for quality in dict.fromkeys(_quality(setup.task.metrics, workspace) for setup in tasks.values()):
        replace(quality).measure([Sample(text, text)])  # a copy, whose models can be freed
        free_models()
    return tasks


def _compare(results: Sequence[dict[str, Any]], recipe: Recipe) -> None:
    """Give each run its differences from its task's baseline, at the same point of a sweep."""

    def place(run: dict[str, Any], method: str | None) -> tuple[object, ...]:
        return run["model"], run["task"], method, str(run["swept"])

    outputs = {place(run, run["method"]): run.pop("each", None) for run in results}
    for run in results:
        own, other = (outputs.get(place(run, method)) for method in (run["method"], recipe.tasks[run["task"]].baseline))
        if own and other and own is not other and own["inputs"] == other["inputs"]:
            run["paired"] = differences(own["measures"], other["measures"], own["inputs"])


def _quality(metrics: Keys, workspace: Workspace) -> Quality:
    quality = build(Quality, {**metrics, "device": workspace.device})
    return replace(quality, molecules=quality.molecules and str(workspace.locate(quality.molecules)))


def _metrics_identity(quality: Quality) -> dict[str, object]:
    options = {each.name: getattr(quality, each.name) for each in fields(quality) if each.name != "device"}
    return {name: path_digest(value) if isinstance(value, str) else value for name, value in options.items()}


def _real(setup: TaskSetup) -> Path:
    """Make a run of the corpus's own texts, as many as each method writes."""
    examples = setup.balanced(len(setup.sources) * len(setup.targets) * setup.task.samples)
    rows = [
        {"task": "continue", "input": "", "output": text, "target": label, "source": text}
        for text, label, *_ in examples
    ]
    with replacing(path := setup.workspace.folder / "runs" / f"{digest(rows)}.jsonl") as partial_file:
        partial_file.write_bytes(b"".join(map(to_line, rows)))
    return path


def _stream(cell: Cell, setup: TaskSetup, model: dlmsteer.Model, pairs: Sequence[tuple[Example, str]]) -> partial[Any]:
    """Prepare to run sources toward their targets. All methods get the same noise, so comparisons are paired."""
    task, method, template = setup.task, cell.method, setup.task.template
    main = {target: setup.steering(method, target, model) for target in setup.targets}
    guide = method.guide and setup.workspace.model(method.guide)
    rows = []
    for source, _ in pairs:
        cells = {task.group_column or "group": source.group, "text": source.text}
        prompt = template and Template(template).fill(cells)
        rows.append({"text": prompt, "source": source.text, "source_label": source.label})

    def steer(index: int, sample: int) -> list[dlmsteer.Steering | str]:
        also = [method.also[sample % len(method.also)]] if method.also else []
        target = pairs[index][1]
        return [main[target], *([f"guide:{guide}={target}"] if guide else []), *also]

    return partial(
        model.stream,
        rows if template else [""] * len(rows),  # an empty cell would fail, but an empty text asks for no prompt
        **({"task": "rewrite"} if task.rewrite else {"system": task.system}),
        steer=steer,
        text_column="text" if template else None,
        seed=setup.recipe.seed,
        samples=task.samples,
        preset=method.preset,
        batch_size=setup.recipe.batch_size,
        trace=method.trace,
        **method.settings,
    )


def _write(cell: Cell, setup: TaskSetup, model: dlmsteer.Model) -> Path:
    if cell.method.steer == "real":
        return _real(setup)
    stream = _stream(cell, setup, model, setup.pairs)
    path = setup.workspace.folder / "runs" / f"{stream().fingerprint}.jsonl"
    fresh, start = not any(path.parent.glob(f"{path.name}*")), time.perf_counter()
    outputs = sum(event.result is not None for event in stream(output=path))
    if fresh:  # a resumed run's time would be partial
        _stored(path.with_suffix(".time"), lambda: {"seconds": (time.perf_counter() - start) / outputs})
    return path


def _score(path: Path, setup: TaskSetup, quality: Quality) -> dict[str, Any]:
    setup.workspace.log(f"{setup.name}: scoring {path.name}")
    has_source = setup.task.template and not setup.task.rewrite
    samples, judge = read_run(path, source_column="source" if has_source else None), setup.judge
    whole = setup.task.judge_on == "whole"
    verdicts = judge_samples(samples, judge, forced=False, whole=whole)
    measures, clock = quality.measure(samples), path.with_suffix(".time")
    scores = combine(score_quality(samples, measures), score_verdicts(samples, verdicts, judge))
    scores |= json.loads(read_text(clock)) if clock.exists() else {}
    forced = None
    complete = len(setup.targets) == len(judge.classes) and not (setup.task.rewrite or setup.task.against)
    if complete and setup.task.template and all(len(sample.aims) == 1 for sample in samples):
        forced = score_verdicts(samples, judge_samples(samples, judge, forced=True, whole=whole), judge)
    shown = list(zip(samples, verdicts, strict=True))[:: setup.task.samples][: _SHOWN_SOURCES * len(setup.targets)]
    rows = [row | {"accuracy": hit} for row, hit in zip(measures, on_target(samples, verdicts, judge), strict=True)]
    return {
        "scores": scores,
        "each": {"inputs": [sample.input for sample in samples], "measures": rows},
        "forced_choice": forced,
        "curves": curves([sample.frames for sample in samples], measures),
        "words": median(len((sample.output or "").split()) for sample in samples),
        "samples": [
            {"input": sample.input, "output": sample.output, "target": sample.target, "verdict": verdict.label}
            for sample, verdict in shown
        ],
    }


def _validations(setup: TaskSetup, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Score the judge on the test part, whole and cut to the length of the outputs that it judged."""
    by_class = [[each for each in setup.parts["test"] if each.label == name] for name in setup.classes]
    size = min(_VALIDATION_TEXTS, *map(len, by_class))
    whole = [example for examples in by_class for example in examples[:size]]
    words = max(1, round(median(run["words"] for run in runs)))
    short = [example._replace(text=" ".join(example.text.split()[:words])) for example in whole]
    return {
        name: _stored(
            setup.workspace.folder / "scores" / f"{digest(setup.judge_identity, examples)}.json",
            lambda examples=examples: validate(examples, setup.judge),  # type: ignore[misc]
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
