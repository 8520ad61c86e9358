"""What a task's runs are made from: its split, sources, steering and judge."""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

from dlmsteer.attributes.corpus import Example, read_corpus, read_texts
from dlmsteer.attributes.counting import count_tokens
from dlmsteer.attributes.directions import Directions, fit_directions
from dlmsteer.attributes.scores import Scoring
from dlmsteer.attributes.splits import split
from dlmsteer.attributes.table import ScoreTable
from dlmsteer.backbones.base import Backbone
from dlmsteer.errors import InputError
from dlmsteer.evaluation.judges.base import Judge
from dlmsteer.evaluation.judges.loading import JudgeSpec
from dlmsteer.experiments.corpora import locate
from dlmsteer.experiments.recipe import SPLIT, SPLIT_SEED, Method, Recipe, Task, build
from dlmsteer.names import choose
from dlmsteer.steering.attribute import Attribute, find_fitted, resolve_steering
from dlmsteer.steering.base import Steering
from dlmsteer.steering.prompt import BUILTIN_WORDINGS, prompt_steering
from dlmsteer.storage import Stored
from dlmsteer.training.classifier import Training, train_classifier


def digest(*data: Any) -> str:
    """Name stored work by all that went into it, so that an edited recipe redoes only what it must."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]


@dataclass
class Materials:
    name: str
    task: Task
    recipe: Recipe
    folder: Path
    data: Sequence[Path]
    device: str | None
    log: Callable[[str], None]
    _tables: dict[Any, Attribute] = field(default_factory=dict)

    def _locate(self, name: str) -> Path:
        return locate(name, self.data, self.folder / "data")

    @cached_property
    def parts(self) -> dict[str, list[Example]]:
        task = self.task
        columns = {key: getattr(task, key) for key in ("text_column", "label_column", "group_column")}
        return split(read_corpus(self._locate(task.corpus), **columns) if task.corpus else [], SPLIT, SPLIT_SEED)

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
        """Take the classes in turn, so that they are balanced, and each time from the least used group."""
        if self.task.prompts:
            texts = read_texts(self._locate(self.task.prompts), self.task.prompt_column)
            return [Example(text, "") for text in texts][: self.task.sources]
        classes = self.targets if self.task.rewrite and len(self.targets) > 1 else self.classes
        pools = [[each for each in self.parts[self.recipe.part] if each.label == name] for name in classes]
        most = min(map(len, pools)) * len(pools)
        if not 0 < (wanted := self.task.sources or most) <= most:
            raise InputError(f"The {self.recipe.part} part of {self.task.corpus} has only {most} balanced sources.")
        chosen: list[Example] = []
        for pool, _ in zip(cycle(pools), range(wanted)):
            groups = [each.group for each in chosen if each.group]
            chosen.append(min(pool, key=lambda each: groups.count(each.group or "")))
            pool.remove(chosen[-1])
        return chosen

    def steering(self, method: Method, target: str, backbone: Backbone) -> list[tuple[Steering, ...]]:
        """Return the steering of each sample, or of as many as differ."""
        if method.steer == "none":
            main = Steering(target)
        elif method.steer == "prompt":
            builtin = next((name for name, classes in BUILTIN_WORDINGS.items() if target in classes), "")
            main = prompt_steering(method.wording or builtin, target)
        else:
            main = (self._table(method, backbone) if method.steer == "bias" else self._directions(backbone))[target]
        main = main if method.strength is None else main.at(method.strength)
        extras = [[each] for each in method.also] or [[]]
        return [resolve_steering([main, *extra], backbone.vocabulary) for extra in extras]

    def _table(self, method: Method, backbone: Backbone) -> Attribute:
        vocabulary = backbone.vocabulary
        if self.task.attribute and not (self.task.corpus and method.rows):
            return Attribute(find_fitted(self.task.attribute, lambda: vocabulary))
        if (key := (vocabulary.fingerprint, method.alpha, method.rows)) not in self._tables:
            counts = count_tokens(self.parts["table"][: method.rows], vocabulary)
            self._tables[key] = Attribute(ScoreTable.from_counts(counts, vocabulary, Scoring(alpha=method.alpha), {}))
        return self._tables[key]

    def _directions(self, backbone: Backbone) -> Attribute:
        size = self.recipe.activation_texts
        path = self.folder / "directions" / f"{digest(backbone.vocabulary.name, self.parts['table'], size)}.safetensors"
        if not path.exists():
            self.log(f"{self.name}: fitting activation directions")
            fit_directions(self.parts["table"], backbone, max_texts=size, seed=0).save(path)
        return Attribute(Directions.from_stored(Stored.load(path), path))

    @cached_property
    def judge_identity(self) -> str:
        rubric = Path(self.task.judge.get("rubric", ""))
        return digest(self.task.judge, rubric.is_file() and rubric.read_bytes().hex(), self.parts["judge"])

    @cached_property
    def judge(self) -> Judge:
        """Load the judge that the task names, or else train one on the corpus's judge part."""
        if "name" in self.task.judge:
            return build(JudgeSpec, self.task.judge, "judge").load(self.classes, self.device)
        training = build(Training, {"held_out": 0, **self.task.judge}, "judge")
        path = self.folder / "judges" / self.judge_identity
        if not path.exists():
            self.log(f"{self.name}: training the judge")
            partial = path.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            train_classifier(self.parts["judge"], partial, training, device=self.device)
            partial.rename(path)
        return JudgeSpec(name=str(path)).load([], self.device)

    @property
    def judge_name(self) -> str:
        base = self.task.judge.get("base", Training.base)
        return self.task.judge.get("name") or f"{base}, fine-tuned on {len(self.parts['judge']):,} texts"
