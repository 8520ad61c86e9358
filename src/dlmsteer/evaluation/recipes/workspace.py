"""The models that a recipe trains. Each is trained when first needed, and kept."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from dlmsteer.digests import digest, path_digest, release_digest
from dlmsteer.evaluation.recipes.corpora import locate
from dlmsteer.evaluation.recipes.recipe import SPLIT, SPLIT_SEED, Source, Stage
from dlmsteer.io.corpus import Example, read_corpus
from dlmsteer.io.splits import split
from dlmsteer.training.classifier import train_classifier
from dlmsteer.training.denoiser import train_denoiser
from dlmsteer.training.loop import CHECKPOINT, Observer
from dlmsteer.training.plans import ClassifierPlan, DenoiserPlan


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
