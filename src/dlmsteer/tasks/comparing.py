"""One source toward each class of an attribute, beside the unsteered text, as in DLM-SWAI's Tables 8 and 9."""

import os
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from rich.console import Console

from dlmsteer.errors import InputError
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.options import LIKE, CompareOptions, Spec, parse_strength
from dlmsteer.steering.attribute import Attribute, find_fitted, resolve_steering
from dlmsteer.steering.base import Scheduled, Steering
from dlmsteer.steering.baselines import described
from dlmsteer.steering.function import LogitsFunction
from dlmsteer.steering.guidance import Guidance, Guides
from dlmsteer.tasks.base import Result
from dlmsteer.text.figures import Figure, Span

UNSTEERED = "unsteered"


class Comparison(dict[str, Result]):
    """Traced results by label, with "unsteered" first. It shows itself when printed, and in a notebook."""

    def __rich__(self) -> Figure:
        first = self[UNSTEERED]
        texts = [(label, result.spans) for label, result in self.items()]
        return Figure([("source", [Span(first.input)]), *texts], [self.note])

    def _repr_html_(self) -> str:
        return self.__rich__().html()

    def __str__(self) -> str:
        console = Console(color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    @property
    def note(self) -> str:
        """Which model wrote the texts, and how far to trust them."""
        first = self[UNSTEERED]
        if first.task != "rewrite":
            return f"Continued by {first.writer}."
        note = f"Paraphrased by {first.writer}. Nothing checked that the meaning is kept."
        cut_off = [label for label, result in self.items() if result.finish_reason == "length"]
        return f"{note} Cut off: {', '.join(cut_off)}." if cut_off else note


def targets_of(options: CompareOptions, vocabulary: Vocabulary, guides: Guides) -> dict[str, list[Steering]]:
    """Return the steering of each text of a comparison, by its label."""
    steer = options.steer
    items = list(steer) if isinstance(steer, list | tuple) else [steer] * (steer is not None)
    groups = [_attribute_targets(item, options, vocabulary) for item in items]
    groups += [_guide_targets(item, guides) for item in options.guide]
    if options.style is not None:
        groups.append([("style", described(options.style))])
    if not groups:
        raise InputError("Say what to compare, as in --steer politeness, or --guide CLASSIFIER.")
    targets: dict[str, list[Steering]] = {UNSTEERED: []}
    for group in groups:
        for name, steering in group:
            label = f"{name}={_label(steering)}" if name and len(groups) > 1 else _label(steering)
            targets[next(free for free in _numbered(label) if free not in targets)] = [steering]
    return targets


def _label(steering: Steering) -> str:
    """Return the class and its strength, and the names of the user's function and schedule, if there are any."""
    method = steering.steering if isinstance(steering, Scheduled) else steering
    names = [steering.target, method.name if isinstance(method, LogitsFunction) else ""]
    if isinstance(steering, Scheduled):
        return ", ".join(filter(None, [*names, getattr(steering.schedule, "__name__", "scheduled")]))
    return ", ".join(filter(None, names)) + ("" if steering.strength is None else f"@{steering.strength:g}")


def _attribute_targets(item: Any, options: CompareOptions, vocabulary: Vocabulary) -> Iterable[tuple[str, Steering]]:
    """Return the steering toward each class of an attribute, or toward the one class that `item` names."""
    if isinstance(item, Attribute):
        return [("", item[label]) for label in item.classes]
    item = os.fspath(item) if isinstance(item, os.PathLike) else item
    spec = _without_class(item) if isinstance(item, str) else None
    if spec:
        attribute = Attribute(find_fitted(spec.name, lambda: vocabulary))
        return [(spec.name, spec.applied(attribute[label])) for label in attribute.classes]
    [steering] = resolve_steering([item], vocabulary, exact=options.chosen_preset.published)
    return [(item.rpartition("=")[0] if isinstance(item, str) else "", steering)]


def _guide_targets(item: str, guides: Guides) -> Iterable[tuple[str, Steering]]:
    """Return the guidance toward each label of a classifier, or toward the one label that `item` names."""
    spec = _without_class(item)
    if not spec:
        return [("guide", guides.resolve(item)[0])]
    classifier = guides.classifier(spec.name)
    return [("guide", spec.applied(Guidance(label, classifier=classifier))) for label in classifier.labels]


def _without_class(text: str) -> Spec | None:
    """Parse NAME[@STRENGTH], or return None if the text names a class too. A file's name may hold = and @."""
    name, at_sign, strength = text.rpartition("@")
    if not at_sign or os.path.exists(text):  # noqa: PTH110 (never raises)
        name = text
        strength = "auto"
    if ("=" in name or name.lower().startswith(LIKE)) and not os.path.exists(name):  # noqa: PTH110
        return None
    return Spec(name, "", *parse_strength(strength, text))


def _numbered(label: str) -> Iterator[str]:
    yield label
    yield from (f"{label} ({number})" for number in count(2))
