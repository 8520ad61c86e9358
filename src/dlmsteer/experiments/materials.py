"""What a task's runs are made from: its split, sources, steering and judge."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

from dlmsteer.attributes.corpus import Example, read_texts
from dlmsteer.attributes.counting import count_tokens
from dlmsteer.attributes.directions import Directions, fit_directions
from dlmsteer.attributes.scores import Scoring
from dlmsteer.attributes.table import ScoreTable
from dlmsteer.backbones.base import Backbone
from dlmsteer.errors import InputError
from dlmsteer.evaluation.judges.base import Judge
from dlmsteer.evaluation.judges.loading import JudgeSpec
from dlmsteer.experiments.recipe import Method, Recipe, Task, build
from dlmsteer.experiments.stages import Workshop
from dlmsteer.names import choose
from dlmsteer.steering.attribute import Attribute, find_fitted, resolve_steering
from dlmsteer.steering.base import Steering
from dlmsteer.steering.guidance import Guides
from dlmsteer.steering.prompt import BUILTIN_WORDINGS, prompt_steering
from dlmsteer.storage import Stored, digest
from dlmsteer.training.plans import ClassifierPlan


@dataclass
class Materials:
    name: str
    task: Task
    recipe: Recipe
    workshop: Workshop
    _tables: dict[Any, Attribute] = field(default_factory=dict)
    _guides: Guides = field(default_factory=Guides)

    @property
    def parts(self) -> dict[str, list[Example]]:
        return self.workshop.parts(self.task)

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
        if self.task.prompts:
            texts = read_texts(self.workshop.locate(self.task.prompts), self.task.prompt_column)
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
        guides = self._guides.resolve(method.guide and f"{self.workshop.model(method.guide)}={target}")
        return [resolve_steering([main, *guides, *extra], backbone.vocabulary) for extra in extras]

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
        path = (
            self.workshop.folder
            / "directions"
            / f"{digest(backbone.vocabulary.name, self.parts['table'], size)}.safetensors"
        )
        if not path.exists():
            self.workshop.log(f"{self.name}: fitting activation directions")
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
            return build(JudgeSpec, self.task.judge, "judge").load(self.classes, self.workshop.device)
        plan = build(ClassifierPlan, {"held_out": 0, **self.task.judge}, "judge")
        path = self.workshop.folder / "judges" / self.judge_identity
        self.workshop.trained(f"the judge of {self.name}", path, plan, self.parts["judge"])
        return JudgeSpec(name=str(path)).load([], self.workshop.device)

    @property
    def judge_name(self) -> str:
        base = self.task.judge.get("base", ClassifierPlan.base)
        return self.task.judge.get("name") or f"{base}, fine-tuned on {len(self.parts['judge']):,} texts"
