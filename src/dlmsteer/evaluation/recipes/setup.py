"""What a task's runs are made from: its split, sources, steering and judge."""

import gc
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import cycle
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

import dlmsteer
from dlmsteer import Attribute, Model, Steering
from dlmsteer.attributes.style import builtin_styles
from dlmsteer.config import build
from dlmsteer.defaults import BUILTINS
from dlmsteer.digests import digest, path_digest, release_digest
from dlmsteer.errors import InputError
from dlmsteer.evaluation.judges import JudgeSpec
from dlmsteer.evaluation.judging import Judge, judge_samples
from dlmsteer.evaluation.recipes.corpora import locate
from dlmsteer.evaluation.recipes.recipe import SPLIT, SPLIT_SEED, Method, Recipe, Source, Stage, TaskSpec
from dlmsteer.evaluation.samples import Sample
from dlmsteer.io.corpus import Example, read_corpus, read_texts, split
from dlmsteer.io.disk import replacing
from dlmsteer.names import choose
from dlmsteer.training.classifier import load_tokenizer, train_classifier
from dlmsteer.training.denoiser import train_denoiser
from dlmsteer.training.loop import CHECKPOINT, Observer
from dlmsteer.training.plans import SCRATCH, ClassifierPlan, DenoiserPlan

# The models that a recipe trains. Each is trained when first needed, and kept.


class Workspace:
    """Where a recipe's data and trained models come from."""

    def __init__(
        self,
        stages: Mapping[str, Stage],
        folder: Path,
        data: Sequence[Path],
        device: str | None,
        log: Callable[[str], None],
    ) -> None:
        self.stages, self.folder, self.device, self.log = stages, folder, device, log
        self._data = data
        self._parts: dict[Source, dict[str, list[Example]]] = {}

    def locate(self, name: str) -> Path:
        return locate(name, self._data, self.folder / "data")

    def parts(self, of: Source) -> dict[str, list[Example]]:
        source = Source(**{name: getattr(of, name) for name in Source.model_fields})
        if source not in self._parts:
            columns = dict(source)
            corpus = columns.pop("corpus")
            examples = read_corpus(self.locate(corpus), **columns, labelled=False) if corpus else []
            self._parts[source] = split(examples, SPLIT, SPLIT_SEED)
        return self._parts[source]

    def model(self, name: str) -> str:
        """Return the folder of the stage of this name. Any other name is a ready model's."""
        if name not in self.stages:
            return name
        stage = self.stages[name]
        plan, parts = stage.plan, self.parts(stage)
        plan = replace(plan, base=self.model(plan.base))
        if isinstance(plan, ClassifierPlan):  # a guide must not see the judge's texts
            plan, examples = replace(plan, denoiser=plan.denoiser and self.model(plan.denoiser)), parts["table"]
        else:
            examples = parts["table"] + parts["judge"]
        return str(self.trained(name, plan, examples))

    def trained(self, name: str, plan: ClassifierPlan | DenoiserPlan, examples: Sequence[Example]) -> Path:
        """Return the folder of a model that is trained by this release, training it if there is none."""
        starts = [path_digest(start or "") for start in (plan.base, getattr(plan, "denoiser", None))]
        key = digest(release_digest(), asdict(plan), starts, examples)
        path = self.folder / "models" / key
        if (path / CHECKPOINT).exists() or not (path / "config.json").exists():
            self.log(f"Training {name}")
            observer = Observer(log=self.log)
            if isinstance(plan, ClassifierPlan):
                train_classifier(examples, path, plan, self.device, observer)
            else:
                train_denoiser(examples, path, plan, self.device, observer)
        return path


def free_models() -> None:
    """Give back the memory of the models that nothing uses. Each is in a cycle of references, which outlives `del`."""
    gc.collect()
    torch.cuda.empty_cache()


@dataclass
class TaskSetup:
    name: str
    task: TaskSpec
    recipe: Recipe
    workspace: Workspace
    _tables: dict[Any, Attribute] = field(default_factory=dict)

    @property
    def parts(self) -> dict[str, list[Example]]:
        return self.workspace.parts(self.task)

    @cached_property
    def classes(self) -> list[str]:
        return sorted({example.label for example in self.parts["table"]}) or list(self.task.targets)

    @cached_property
    def targets(self) -> list[str]:
        if not self.classes:
            raise InputError(f"The task {self.name} has no corpus, so it must list its targets.")
        return [choose(name, self.classes, "target") for name in self.task.targets] or self.classes

    @cached_property
    def sources(self) -> list[Example]:
        return self._sources()[: self.recipe.limit]

    @cached_property
    def pairs(self) -> list[tuple[Example, str]]:
        """Each source, with each target that it is run toward."""
        skips_own = self.task.rewrite or self.task.against
        return [(each, aim) for each in self.sources for aim in self.targets if not (skips_own and aim == each.label)]

    def _sources(self) -> list[Example]:
        if self.task.prompts and self.task.against:
            labelled = read_corpus(self.workspace.locate(self.task.prompts), text_column=self.task.prompt_column)
            sources = [Example(each.text, choose(each.label, self.classes, "class")) for each in labelled]
            return sources[: self.task.sources]
        if self.task.prompts:
            texts = read_texts(self.workspace.locate(self.task.prompts), self.task.prompt_column)
            return [Example(text, "") for text in texts][: self.task.sources]
        return self.balanced(self.task.sources)

    def balanced(self, count: int | None) -> list[Example]:
        """Take the classes in turn, and each time from the least used group."""
        classes = self.targets if self.task.rewrite and len(self.targets) > 1 else self.classes
        pools = [[each for each in self.parts[self.recipe.part] if each.label == name] for name in classes]
        most = min(map(len, pools)) * len(pools)
        if not 0 < (wanted := count or most) <= most:
            raise InputError(f"The {self.recipe.part} part of {self.task.corpus} has only {most} balanced sources.")
        chosen: list[Example] = []
        for pool, _ in zip(cycle(pools), range(wanted)):
            groups = Counter(each.group for each in chosen if each.group)
            chosen.append(min(pool, key=lambda each: groups[each.group or ""]) if groups else pool[0])
            pool.remove(chosen[-1])
        return chosen

    def steering(self, method: Method, target: str, model: Model) -> Steering | str:
        """Return what a method steers with toward a target, besides its guide and its `also`."""
        if method.steer == "prompt":
            strength = "" if method.strength is None else f"@{method.strength}"
            return f"prompt:{self._wordings(method, target)}={target}{strength}"
        if method.steer == "none":
            main = Steering(target)
        elif ":" in method.steer:
            main = _own_steering(method, target)
        else:
            main = (self._directions(model) if method.steer == "activation" else self._table(method, model))[target]
        return main if method.strength is None else main.at(method.strength)

    def _wordings(self, method: Method, target: str) -> str:
        """Return the name of the built-in wordings that know the target, or of a file with the method's own."""
        if not method.wording:
            return next((name for name in BUILTINS if target in builtin_styles(name)), "")
        with replacing(path := self.workspace.folder / "wordings" / f"{digest(method.wording)}.json") as partial:
            partial.write_text(json.dumps(method.wording), encoding="utf-8")
        return str(path)

    def _table(self, method: Method, model: Model) -> Attribute:
        if self.task.attribute and not (self.task.corpus and method.rows):
            return dlmsteer.load_attribute(self.task.attribute, model)
        if (key := (model.name, method.alpha, method.rows)) not in self._tables:
            self._tables[key] = dlmsteer.fit(self._table_texts[: method.rows], model, alpha=method.alpha, min_docs=1)
        return self._tables[key]

    def _directions(self, model: Model) -> Attribute:
        size = self.recipe.activation_texts
        key = digest(release_digest(), model.digest, self._table_texts, size)
        path = self.workspace.folder / "directions" / f"{key}.safetensors"
        if not path.exists():
            self.workspace.log(f"{self.name}: fitting activation directions")
            dlmsteer.fit_activations(self._table_texts, model, max_texts=size).save(path)
        return dlmsteer.load_attribute(path)

    @property
    def _table_texts(self) -> list[tuple[str, str]]:
        """A judge that is trained here never shares a text with the table."""
        if self.task.table_texts is None:
            return [(example.text, example.label) for example in self.parts["table"]]
        names = ["table", "tune", "test", *(["judge"] if "name" in self.task.judge else [])]
        return [(example.text, example.label) for name in names for example in self.parts[name]][
            : self.task.table_texts
        ]

    @cached_property
    def judge_identity(self) -> str:
        files = [path_digest(self.task.judge.get(name, "")) for name in ("name", "base", "rubric")]
        return digest(release_digest(), self.task.judge, files, self.classes, self.parts["judge"])

    @cached_property
    def judge(self) -> Judge:
        """Load the judge that the task names, or else train one on the corpus's judge part."""
        if "name" in self.task.judge:
            return build(JudgeSpec, self.task.judge).load(self.classes, self.workspace.device)
        plan = build(ClassifierPlan, {"held_out": 0, **self.task.judge})
        path = self.workspace.trained(f"the judge of {self.name}", plan, self.parts["judge"])
        return JudgeSpec(name=str(path)).load([], self.workspace.device)

    def probe_judge(self, text: str) -> None:
        """Have the judge label a text for each target. For a judge that is to be trained, open its base's tokenizer."""
        if "name" in self.task.judge:
            samples = [Sample("", text, target=target) for target in self.targets]
            judge_samples(samples, self.judge, forced=False, whole=False)
            return
        base = build(ClassifierPlan, self.task.judge).base
        if base != SCRATCH:
            load_tokenizer(base)

    @property
    def judge_name(self) -> str:
        base = self.task.judge.get("base", ClassifierPlan.base)
        return self.task.judge.get("name") or f"{base}, fine-tuned on {len(self.parts['judge']):,} texts"


def _own_steering(method: Method, target: str) -> Steering:
    try:
        steering = resolve_name(method.steer)(target, **method.options)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot make the steering {method.steer}: {error}") from error
    if not isinstance(steering, Steering):
        raise InputError(f"{method.steer} must be a subclass of dlmsteer.Steering.")
    return steering
