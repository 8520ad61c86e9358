"""From a description of a judge to the judge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dlmsteer.errors import InputError, listing
from dlmsteer.evaluation.judges.base import Judge
from dlmsteer.evaluation.judges.local import ClassifierJudge, EntailmentJudge
from dlmsteer.evaluation.judges.rubrics import RUBRICS, Rubric
from dlmsteer.evaluation.molecules import QedJudge
from dlmsteer.io.disk import read_text
from dlmsteer.models.classifier import Classifier
from dlmsteer.names import fold


@dataclass(frozen=True, kw_only=True)
class JudgeSpec:
    name: str  # a classifier or an entailment model, llm:MODEL or qed:THRESHOLD
    label_map: Mapping[str, str] = field(default_factory=dict)
    classes: Sequence[str] = ()
    hypothesis: str = "This text is {}."
    rubric: str | None = None
    url: str | None = None
    key_env: str | None = None  # the environment variable that holds the key

    def load(self, seen_classes: Sequence[str], device: str | None = None) -> Judge:
        """A judge with no classes of its own, and none given, chooses among the `seen_classes`."""
        classes = tuple({fold(name): name for name in self.classes or sorted(seen_classes)}.values())
        if self.name.startswith("llm:"):
            self._refuse("label_map")
            return self._llm(classes)
        self._refuse("rubric", "url", "key_env")
        if self.name.startswith("qed:"):
            self._refuse("label_map", "classes")
            return QedJudge(self.name.removeprefix("qed:"))
        classifier = Classifier(self.name, device)
        if classifier.entailment is None:
            self._refuse("classes")
            return ClassifierJudge(classifier, self.label_map)
        self._refuse("label_map")
        return EntailmentJudge(classifier, self._enough(classes), self.hypothesis)

    def _llm(self, classes: tuple[str, ...]) -> Judge:
        from dlmsteer.evaluation.judges.llm import LlmJudge

        if self.rubric and fold(self.rubric) in RUBRICS:
            self._refuse("classes")
            rubric = RUBRICS[fold(self.rubric)]
        elif self.rubric and Path(self.rubric).is_file():
            rubric = Rubric(self._enough(classes), read_text(Path(self.rubric)).strip())
        else:
            raise InputError(f"An LLM judge needs --rubric: a text file of your criteria, or {listing(RUBRICS)}.")
        return LlmJudge(self.name.removeprefix("llm:"), rubric, self.url, self.key_env)

    def _enough(self, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(classes) < 2:
            raise InputError(f"{self.name} needs classes to choose among, as in --classes positive,negative.")
        return classes

    def _refuse(self, *options: str) -> None:
        if unused := [option for option in options if getattr(self, option)]:
            raise InputError(f"The judge {self.name} has no use for the option {unused[0]}. Drop it.")
