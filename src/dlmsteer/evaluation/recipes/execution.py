"""Running a recipe. Every run and every score is kept on disk, so a rerun does only what is missing."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cache, partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import dlmsteer
from dlmsteer.config import build
from dlmsteer.digests import digest, file_digest, path_digest
from dlmsteer.errors import warn, without_passwords
from dlmsteer.evaluation.judging import judge_samples, outcomes_of, score_verdicts, validate
from dlmsteer.evaluation.plots import trace_curves
from dlmsteer.evaluation.quality import Quality, combine, differences, score_quality
from dlmsteer.evaluation.recipes.recipe import Cell, Keys, ModelSpec, Recipe
from dlmsteer.evaluation.recipes.setup import TaskSetup, Workspace, free_models, write_file, write_rows
from dlmsteer.evaluation.recipes.short_texts import closest_sets
from dlmsteer.evaluation.recipes.unmasking import compare_orders
from dlmsteer.evaluation.samples import Sample, read_run
from dlmsteer.io.corpus import Example
from dlmsteer.io.disk import read_text
from dlmsteer.io.rows import Template
from dlmsteer.names import parse_endpoint

VERSION = 1
_VALIDATION_TEXTS = 200  # of each class, at most
_SHOWN_SOURCES = 2
_TIMED_OUTPUTS = 8
_NAME_BYTES = 48  # of each part of a run file's name
_SCORING = 2  # raise it when a run would get other scores, so that the stored ones are not reused


def run_recipe(
    recipe: Recipe,
    folder: Path,
    data: Sequence[Path],
    device: str | None,
    log: Callable[[str], None],
    *,
    loaded: dlmsteer.Model | None = None,
) -> dict[str, Any]:
    """Write every run, then score them all, and return what results.json holds."""
    workspace = Workspace(recipe.training, folder, data, device, log, loaded)
    tasks = _probed_tasks(recipe, workspace)
    for setup in tasks.values():
        log(f"{setup.name}: {len(setup.sources)} sources toward {', '.join(setup.targets)}")
        log(f"{setup.name}: judged as {', '.join(setup.judge.classes)}")  # one that is to be trained is trained now

    written = []
    cues = {}  # of the traced runs that a table steers
    for spec in recipe.models:
        model_name = without_passwords(spec.name)
        cells = list(recipe.cells(spec.name))
        if not cells:
            continue
        model = _load(spec, workspace)
        for number, cell in enumerate(cells, 1):
            log(f"{model_name}, run {number} of {len(cells)}: {cell}")
            path = _write_run(cell, tasks[cell.task], model, spec.name)
            written.append((model_name, cell, path))
            _warn_if_steering_is_idle(cell, path)
            if cell.method.trace and cell.method.steer == "bias":
                cues[path] = tasks[cell.task].cues(cell.method, model)
        del model
        free_models()

    interned = cache(lambda quality: quality)  # equal choices of metrics are one object, so their models load once
    runs = []
    for model_name, cell, path in written:
        setup = tasks[cell.task]
        quality = interned(_quality(setup.task.metrics, workspace))
        key = digest(
            _SCORING, path.name, file_digest(path), setup.judge_identity, setup.task.judge_on, _identity(quality)
        )
        scores = _stored(folder / "scores" / f"{key}.json", partial(_score, path, setup, quality))
        swept = json.loads(json.dumps(cell.swept, default=_name_of))
        about = {"model": model_name, "task": cell.task, "method": cell.name, "swept": swept}
        runs.append(about | {"run": path.relative_to(folder).as_posix()} | scores)
    _add_differences(runs, recipe)
    traced = {(name, *cell[:2]): path for name, cell, path in written if cell.method.trace and not cell.swept}
    for run, (model_name, cell, path) in zip(runs, written, strict=True):
        baseline = traced.get((model_name, cell.task, recipe.tasks[cell.task].baseline or ""))
        if baseline and baseline != path and path in cues:
            run["order"] = compare_orders(path, baseline, cues[path])
    judges = {
        name: {"name": setup.judge_name, "validation": _validations(setup, runs)} for name, setup in tasks.items()
    }
    settings = json.loads(without_passwords(json.dumps(recipe.model_dump(), default=_name_of)))
    return {"version": VERSION, "recipe": settings, "judges": judges, "runs": runs}


def _warn_if_steering_is_idle(cell: Cell, path: Path) -> None:
    """Warn of a method that mostly writes one text for all targets. It would flatter whatever it is compared with."""
    if cell.method.steer == "none" and not cell.method.guide:
        return
    by_input = defaultdict[str, dict[str | None, str | None]](dict)
    for sample in read_run(path):
        by_input[sample.input].setdefault(sample.target, sample.output)
    alike = sum(len(outputs) > 1 and len(set(outputs.values())) == 1 for outputs in by_input.values())
    if alike > len(by_input) / 2:
        warn(
            f"{cell} wrote the same text toward every class for {alike} of {len(by_input)} sources. "
            "Give it a higher strength, or a larger corpus: the scores grow with its size."
        )


def _name_of(value: object) -> str:
    """Spell what a recipe from Python may hold and JSON lacks, such as a function."""
    return getattr(value, "__name__", None) or str(value)


def dry_run(recipe: Recipe, workspace: Workspace) -> Iterator[str]:
    """Yield a line for each run, and then their total. A few outputs of each are timed, and nothing is trained."""
    tasks = _probed_tasks(recipe, workspace)
    total = 0.0
    untimed = 0
    for spec in recipe.models:
        model = None if spec.name in recipe.training else _load(spec, workspace, lazy=True)
        for cell in recipe.cells(spec.name):
            setup = tasks[cell.task]
            outputs = len(setup.pairs) * setup.task.samples
            line = f"{without_passwords(spec.name)}: {cell}: {outputs:,} outputs"
            if model is None or cell.method.guide in recipe.training:
                untimed += 1
                yield f"{line}, after training"
                continue
            seconds = outputs * _seconds_per_output(cell, setup, model)
            total += seconds
            yield f"{line}, about {timedelta(seconds=round(seconds))}"
        del model
        free_models()
    rest = f" the {untimed} run(s) that wait for training," if untimed else ""
    yield f"In all, about {timedelta(seconds=round(total))}. That leaves out{rest} training and judging."


def _seconds_per_output(cell: Cell, setup: TaskSetup, model: dlmsteer.Model) -> float:
    """Time the first few outputs of a run."""
    if cell.method.steer in ("activation", "real"):  # to fit directions takes long, and to apply them no time
        cell = cell._replace(method=cell.method.replace(steer="none"))
    events = _prepare_stream(cell, setup, model, setup.pairs[: max(1, _TIMED_OUTPUTS // setup.task.samples)])()
    start = time.perf_counter()
    outputs = sum(event.result is not None for event in events)
    return (time.perf_counter() - start) / outputs


def _load(spec: ModelSpec, workspace: Workspace, *, lazy: bool = False) -> dlmsteer.Model:
    if workspace.loaded:
        return workspace.loaded
    name = workspace.model(spec.name)
    return dlmsteer.load(name, device=workspace.device, dtype=spec.dtype, device_map=spec.device_map, lazy=lazy)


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


def _quality(metrics: Keys, workspace: Workspace) -> Quality:
    """Make a task's choice of metrics, and find its file of known molecules."""
    quality = build(Quality, {**metrics, "device": workspace.device})
    return replace(quality, molecules=quality.molecules and str(workspace.locate(quality.molecules)))


def _identity(quality: Quality) -> dict[str, str]:
    """Return what stands for each metric's model or file, so that stored scores are not reused after it changes."""
    return {metric: path_digest(name or "") for metric, name in asdict(quality).items() if metric != "device"}


def _write_run(cell: Cell, setup: TaskSetup, model: dlmsteer.Model, model_name: str) -> Path:
    """Write a run's file, or finish it, and return its path. Its seconds per output go into a file beside it."""
    folder = setup.workspace.folder / "runs"
    if cell.method.steer == "real":  # the corpus's own texts, as many as each method writes
        examples = setup.balanced(len(setup.sources) * len(setup.targets) * setup.task.samples)
        rows = [
            {"task": "continue", "input": "", "output": text, "target": label, "source": text}
            for text, label, *_ in examples
        ]
        return write_rows(_run_path(folder, cell, model_name, digest(rows)), rows)
    stream = _prepare_stream(cell, setup, model, setup.pairs)
    path = _run_path(folder, cell, model_name, stream().fingerprint)
    is_new = not any(folder.glob(f"{path.name}*"))
    start = time.perf_counter()
    cpu_start = time.process_time()
    outputs = sum(event.result is not None for event in stream(output=path))
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    if is_new:  # a resumed run's time would be partial
        _stored(path.with_suffix(".time"), lambda: {name: total / outputs for name, total in times.items()})
    return path


def _run_path(folder: Path, cell: Cell, model_name: str, fingerprint: str) -> Path:
    """Name a run's file for its task, model and method. Only the fingerprint decides whether a stored run is reused."""
    stored = sorted(folder.glob(f"*{fingerprint}.jsonl.journal"))
    if stored:
        return stored[0].with_suffix("")
    endpoint = parse_endpoint(model_name)
    parts = [cell.task, Path(endpoint.model if endpoint else model_name).name, cell.name]
    if cell.swept:
        key, value = cell.swept
        parts.append(f"{key}-{_name_of(value)}")
    slugs = [re.sub(r"[^\w.]+", "-", part).encode()[:_NAME_BYTES].decode(errors="ignore").strip("-.") for part in parts]
    return folder / f"{'_'.join([*slugs, fingerprint])}.jsonl"


def _prepare_stream(
    cell: Cell, setup: TaskSetup, model: dlmsteer.Model, pairs: Sequence[tuple[Example, str]]
) -> partial[Any]:
    """Return `model.stream`, set to run sources toward targets. All methods get the same noise, so they are paired."""
    task = setup.task
    method = cell.method
    steerings = {target: setup.steering(method, target, model) for target in setup.targets}
    followed = setup.targets if method.steer == "like" else []
    references = {target: [setup.reference(method, target, model)] for target in followed}
    guide = method.guide and setup.workspace.model(method.guide)
    rows = []
    for source, _ in pairs:
        fields = {task.group_column or "group": source.group, "text": source.text}
        prompt = task.template and Template(task.template).fill(fields)
        rows.append({"text": prompt, "source": source.text, "source_label": source.label})

    def steer(index: int, sample: int) -> list[dlmsteer.Steering | str]:
        _, target = pairs[index]
        guides = [f"guide:{guide}={target}"] if guide else []
        also = [method.also[sample % len(method.also)]] if method.also else []
        return [steerings[target], *references.get(target, []), *guides, *also]

    return partial(
        model.stream,
        rows if task.template else [""] * len(rows),  # an empty cell would fail, but an empty text asks for no prompt
        **({"task": "rewrite"} if task.rewrite else {"system": task.system}),
        steer=steer,
        text_column="text" if task.template else None,
        seed=setup.recipe.seed,
        samples=task.samples,
        preset=method.preset,
        batch_size=setup.recipe.batch_size,
        trace=method.trace,
        **method.settings,
    )


def _score(path: Path, setup: TaskSetup, quality: Quality) -> dict[str, Any]:
    """Judge and measure a run's file, and return all that the report shows of it."""
    setup.workspace.log(f"{setup.name}: scoring {path.name}")
    task = setup.task
    judge = setup.judge
    samples = read_run(path, source_column="source" if task.template and not task.rewrite else None)
    # ILRR's file is named in the target, after the class.
    samples = [replace(sample, target=sample.target and sample.target.partition(" + like ")[0]) for sample in samples]
    verdicts_on = partial(judge_samples, samples, judge, whole=task.judge_on == "whole")
    verdicts = verdicts_on(forced=False)
    measures = quality.measure(samples)
    scores = combine(score_quality(samples, measures), score_verdicts(samples, verdicts, judge))
    if path.with_suffix(".time").exists():
        scores |= json.loads(read_text(path.with_suffix(".time")))

    outcomes = outcomes_of(samples, verdicts, judge)
    rows = [row | {"accuracy": outcome.credit} for row, outcome in zip(measures, outcomes, strict=True)]
    forced_choice = None
    has_every_class = len(setup.targets) == len(judge.classes) and not (task.rewrite or task.against)
    if has_every_class and task.template and all(len(sample.aims) == 1 for sample in samples):
        choices = verdicts_on(forced=True)
        forced_choice = score_verdicts(samples, choices, judge)
        for row, outcome in zip(rows, outcomes_of(samples, choices, judge), strict=True):
            row["forced_accuracy"] = outcome.credit

    first_samples = outcomes[:: task.samples]
    return {
        "scores": scores,
        "each": {"inputs": [sample.input for sample in samples], "measures": rows},
        "forced_choice": forced_choice,
        "curves": trace_curves(samples, measures),
        "words": median(len((sample.output or "").split()) for sample in samples),
        "samples": [
            {"input": sample.input, "output": sample.output, "target": sample.target, "verdict": verdict.label}
            for sample, verdict, _ in first_samples[: _SHOWN_SOURCES * len(setup.targets)]
        ],
    }


def _add_differences(runs: Sequence[dict[str, Any]], recipe: Recipe) -> None:
    """Replace each run's measures of "each" output by its "paired" differences from its task's baseline.

    The baseline's run is the one with the same model, at the same point of a sweep.
    """

    def key(run: dict[str, Any], method: str | None) -> tuple[object, ...]:
        return run["model"], run["task"], method, str(run["swept"])

    by_key = {key(run, run["method"]): run.pop("each") for run in runs}
    for run in runs:
        outputs = by_key[key(run, run["method"])]
        baseline = by_key.get(key(run, recipe.tasks[run["task"]].baseline))
        if baseline and baseline is not outputs and baseline["inputs"] == outputs["inputs"]:
            run["paired"] = differences(outputs["measures"], baseline["measures"], outputs["inputs"])


def _validations(setup: TaskSetup, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Score a task's judge on the test part, whole and cut to the length of the outputs that it judged.

    Texts that are short already are not cut, and are also put to a forced choice.
    """
    by_class = setup.by_class("test", setup.classes)
    size = min(_VALIDATION_TEXTS, *map(len, by_class))
    if not size:
        return {}
    whole = [example for examples in by_class for example in examples[:size]]
    words = max(1, round(median(run["words"] for run in runs if run["task"] == setup.name)))
    cut = [example._replace(text=" ".join(example.text.split()[:words])) for example in whole]

    def score(examples: list[Example], forced: bool = False) -> dict[str, Any]:
        path = setup.workspace.folder / "scores" / f"{digest(setup.judge_identity, examples)}.json"
        return _stored(path, lambda: validate(examples, setup.judge, forced=forced))

    if not setup.task.max_words:
        return {"whole texts": score(whole), f"their first {words} words": score(cut)}
    scores = {"short texts, alone": score(whole)}
    if len(setup.classes) == len(setup.judge.classes):
        scores["short texts, by forced choice"] = score(list(islice(closest_sets(by_class), len(whole))), forced=True)
    return scores


def _stored(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the JSON in a file, which is computed first if there is none."""
    if not path.exists():
        write_file(path, json.dumps(compute()).encode())
    return json.loads(read_text(path))
