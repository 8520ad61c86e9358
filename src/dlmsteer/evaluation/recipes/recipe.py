"""Recipe files: tasks × models × methods × sweeps. docs/evaluate.md describes the keys."""

import math
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, model_validator

from dlmsteer import defaults
from dlmsteer.config import About, Config, Record, build
from dlmsteer.errors import InputError, check_number, listing
from dlmsteer.io.disk import read_text
from dlmsteer.names import choose, fold, parse_endpoint
from dlmsteer.options import Options
from dlmsteer.training.plans import ClassifierPlan, DenoiserPlan

Keys = Mapping[str, Any]

# One seeded split of each corpus. Tables and judges never share a text, and settings are tuned apart from the test.
SPLIT = {"table": 0.40, "judge": 0.30, "tune": 0.08, "test": 0.22}
SPLIT_SEED = 0
_STEERING = ("none", "prompt", "activation", "like", "bias", "real")  # real: the corpus's own texts
_COUNT = About(between=(1, math.inf))


def is_users(value: object) -> bool:
    """Say whether a key holds a user's own function or class, or names one as module:name."""
    return callable(value) or (isinstance(value, str) and ":" in value)


def _steer_kind(steer: Any) -> Any:
    return steer if is_users(steer) else choose(f"{steer!s:.60}", _STEERING, "steer")


def _strength(strength: Any) -> Any:
    if strength is None or is_users(strength):
        return strength
    check_number("strength", strength, -(10**6), 10**6)
    return float(strength)


class Method(Record):
    steer: Annotated[Any, BeforeValidator(_steer_kind)] = "bias"
    options: Keys = {}  # the keywords of a user's own function or class
    guide: str | None = None  # a classifier
    trace: bool = False  # for diagnostics
    preset: str = "default"
    strength: Annotated[Any, BeforeValidator(_strength)] = None  # a number, or a user's schedule
    alpha: float = 0.01
    rows: Annotated[int | None, _COUNT] = None  # fit on only this many texts
    wording: Mapping[str, str] | None = None
    also: Sequence[str] = ()  # --steer strings, of which the samples add one each, in turn
    settings: Keys = {}

    @model_validator(mode="after")
    def _has_valid_settings(self) -> Self:
        Options(preset=self.preset, **Config(**self.settings).model_dump(exclude_unset=True))
        return self

    def changed(self, keys: Keys) -> "Method":
        """Apply a recipe's keys. Those that are not the method's own are sampling settings."""
        fields, settings = partition(keys, Method)
        fields["settings"] = {**self.settings, **fields.get("settings", {}), **settings}
        return Method(**dict(self) | fields)


class Source(Record):
    corpus: str | None = None  # labelled texts, to be split
    text_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    bins: str | None = None


class Stage(Source):
    """A model to train. Models, guides and later stages refer to it by its name."""

    corpus: str
    plan: Any  # a ClassifierPlan or a DenoiserPlan

    @model_validator(mode="before")
    @classmethod
    def _with_plan(cls, keys: Keys) -> Keys:
        """Gather the keys that do not describe the corpus into the plan that `train` names."""
        source, rest = partition(keys, Source)
        kind = choose(rest.pop("train", ""), ("simplex", "masked", "uniform", "reduce", "classifier"), "train")
        if kind == "classifier":
            return source | {"plan": build(ClassifierPlan, {"held_out": 0, **rest})}
        return source | {"plan": build(DenoiserPlan, {"process": None if kind == "reduce" else kind, **rest})}


class TaskSpec(Source):
    rewrite: bool = False  # rewrite each source toward the other classes, instead of generating from it
    against: bool = False  # generate from each source toward the other classes only
    baseline: str | None = None  # the method that the others are compared with, output by output
    models: Sequence[str] = ()  # which of the recipe's models run it; empty: all
    attribute: str | None = None  # a ready attribute, in place of a table fitted on the corpus
    table_texts: Annotated[int | None, _COUNT] = None  # count the table from so many, even beyond its own part
    prompts: str | None = None  # a file of sources, in place of the corpus's
    prompt_column: str | None = None
    sources: Annotated[int | None, _COUNT] = None
    max_words: Annotated[int | None, _COUNT] = None  # of a source, and of a text that validates the judge
    by_sentence: bool = False  # the sources and the judge's texts are single sentences of the corpus
    targets: Sequence[str] = ()
    samples: Annotated[int, About(between=(1, 10_000))] = 1
    template: str = "{text}"
    system: str | None = None
    judge: Keys = {}
    judge_on: Annotated[str, About(choices=("whole", "output"))] = "output"
    settings: Keys = {}
    metrics: Keys = {}
    methods: Mapping[str, Keys] = {}  # what this task changes in each method
    reference: Mapping[str, str] = {}  # published figures to show beside each method's

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.corpus or (self.attribute and self.prompts and self.judge.get("name"))):
            raise InputError("A task needs a corpus, or else an attribute, prompts and a judge's name.")
        if "key_env" in self.judge:
            raise InputError("A recipe cannot choose a key to send. Drop key_env, and give --judge-key-env.")
        return self


class ModelSpec(Record):
    name: str
    dtype: str | None = None
    device_map: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, model: Any) -> Any:
        return {"name": model} if isinstance(model, str) else model


class Cell(NamedTuple):
    """One run: a method, or one point of one of its sweeps, on one task."""

    task: str
    name: str
    method: Method
    swept: tuple[str, Any] | None = None

    def __str__(self) -> str:
        return f"{self.task}, {self.name}" + (" at {} = {}".format(*self.swept) if self.swept else "")


class Recipe(Record):
    models: Sequence[ModelSpec] = (ModelSpec(name=defaults.MODEL),)
    tasks: Mapping[str, TaskSpec] = {}
    methods: Mapping[str, Keys] = {}
    training: Mapping[str, Stage] = {}
    title: str = "Experiment"
    notes: str = ""
    seed: Annotated[int, About(between=(0, math.inf))] = 0
    part: Annotated[str, About(choices=("tune", "test"))] = "test"  # where the sources come from
    limit: Annotated[int | None, _COUNT] = None  # the most sources of each task
    batch_size: int | None = None
    activation_texts: int = defaults.ACTIVATION_TEXTS

    @model_validator(mode="after")
    def _refers_to_what_it_has(self) -> Self:
        for number, (name, stage) in enumerate(self.training.items()):
            not_yet_trained = list(self.training)[number:]
            if stage.plan.base in not_yet_trained or getattr(stage.plan, "denoiser", None) in not_yet_trained:
                raise InputError(f"training.{name} must come after the stages that it starts from.")
        for task in self.tasks.values():
            _require(task.models, [model.name for model in self.models], "model")
            _require([*task.methods, *task.reference, *filter(None, [task.baseline])], self.methods, "method")
        _require((name for method in self.methods.values() for name in method.get("tasks", [])), self.tasks, "task")
        cells = list(self.cells())
        if not (cells and self.models):
            raise InputError("It needs a model, a [tasks.NAME] and a [methods.NAME].")
        for cell in cells:
            if (
                self.tasks[cell.task].attribute
                and not cell.method.rows
                and cell.method.alpha != Method.default("alpha")
            ):
                raise InputError("A ready attribute has its own alpha. Give the task a corpus and no attribute.")
        return self

    def cells(self, model: str | None = None) -> Iterator[Cell]:
        """Yield the runs, or those of one model. A sweep varies one key at a time."""
        for task_name, task in self.tasks.items():
            if model and task.models and model not in task.models:
                continue
            for name, given in self.methods.items():
                keys = {**given, **task.methods.get(name, {})}
                if task_name not in keys.pop("tasks", [task_name]):
                    continue
                sweep = keys.pop("sweep", {})
                method = Method(settings=task.settings).changed(keys)
                yield Cell(task_name, name, method)
                for key, values in sweep.items():
                    yield from (Cell(task_name, name, method.changed({key: value}), (key, value)) for value in values)

    def narrowed(self, only: Sequence[str], model: str | None, seed: int | None, limit: int | None) -> Self:
        """Apply the flags of these names. If `only` names no task, all tasks stay, and likewise for methods."""
        names = {fold(choose(name, [*self.tasks, *self.methods], "task or method")) for name in only}
        tasks = {name: task.replace(models=()) if model else task for name, task in self.tasks.items()}
        return self.replace(
            seed=self.seed if seed is None else seed,
            limit=limit or self.limit,
            models=[ModelSpec(name=model)] if model else self.models,
            tasks={name: task for name, task in tasks.items() if fold(name) in names} or tasks,
            methods={name: keys for name, keys in self.methods.items() if fold(name) in names} or self.methods,
        )

    def judged_by(self, name: str | None, url: str | None, key_env: str | None) -> Self:
        """Apply the user's judge, address and key. A classifier replaces every judge, and an LLM only other LLMs."""
        given = {key: value for key, value in {"name": name, "url": url, "key_env": key_env}.items() if value}
        if name and not name.startswith("llm:"):
            return self.replace(tasks={key: task.replace(judge=given) for key, task in self.tasks.items()})
        by_llm = {key: task for key, task in self.tasks.items() if str(task.judge.get("name")).startswith("llm:")}
        if name and not by_llm:
            raise InputError(f"No task has an LLM judge, whose rubric {name} could take. Name it in the recipe.")
        changed = {key: task.replace(judge={**task.judge, **given}) for key, task in by_llm.items()}
        return self.replace(tasks={**self.tasks, **changed})

    def check_trust(self, flags: Collection[str]) -> None:
        """Refuse code and addresses that are not among the user's own `flags`. A recipe may come from anyone."""
        values = [value for cell in self.cells() for value in (cell.method.steer, cell.method.strength)]
        needed = [f"--import {value.partition(':')[0]}" for value in values if is_users(value)]
        needed += [f"--judge-url {task.judge['url']}" for task in self.tasks.values() if task.judge.get("url")]
        needed += [f"--model {model.name}" for model in self.models if parse_endpoint(model.name)]
        for flag in needed:
            if flag not in flags:
                raise InputError(f"The recipe would run code or send texts away. If you trust it, add {flag}")


def read_recipe(path: Path) -> Recipe:
    try:
        data = tomllib.loads(read_text(path))
        shared = data.pop("every_task", {})
        data["tasks"] = {name: _with_shared(task, shared) for name, task in data.get("tasks", {}).items()}
        return Recipe(**data)
    except (tomllib.TOMLDecodeError, InputError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot use the recipe {path}: {error}") from None


def _require(names: Iterable[str], defined: Iterable[str], what: str) -> None:
    for name in names:
        if name not in defined:
            raise InputError(f"Unknown {what} {name!r}. The recipe has: {listing(defined)}.")


def _with_shared(task: Keys, shared: Keys) -> Keys:
    """Lay a task's keys over those of [every_task], and its settings over the shared settings."""
    return {**shared, **task, "settings": {**shared.get("settings", {}), **task.get("settings", {})}}


def partition(keys: Keys, record: type[Record]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keys that are fields of the record, and the others."""
    fields = {key: value for key, value in keys.items() if key in record.model_fields}
    return fields, {key: value for key, value in keys.items() if key not in fields}
