"""Attributes as users hold them, and finding the one that a name means."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dlmsteer.attributes import directions
from dlmsteer.attributes.directions import Directions
from dlmsteer.attributes.fitting import builtin_table, has_counts, import_scores, retokenised, score_files
from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.attributes.style import builtin_styles
from dlmsteer.defaults import BUILTINS
from dlmsteer.errors import InputError, listing
from dlmsteer.io.storage import Stored
from dlmsteer.io.writing import make_frame
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose, fold
from dlmsteer.options import LIKE, parse_spec
from dlmsteer.steering.base import Steering
from dlmsteer.steering.baselines import ActivationSteering, prompt_steering
from dlmsteer.steering.bias import TokenBias
from dlmsteer.steering.function import LogitsFunction
from dlmsteer.steering.guidance import Guides
from dlmsteer.steering.ilrr import like_file
from dlmsteer.steering.scores import describe, token_rows, typical_words

Item = Steering | str | Callable[..., Any]  # the last is a function of the logits
Steer = Item | Iterable[Item] | None


class WordsOnly(NamedTuple):
    """A built-in attribute that has no score table, and so steers only by asking for a class in the prompt."""

    name: str

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(builtin_styles(self.name))

    def save(self, path: Path) -> None:
        raise InputError(f"{self.name} is built in and has no token scores, so there is nothing to save.")


Fitted = ScoreTable | Directions | WordsOnly


class Attribute:
    """The classes of one property of text. `attribute["formal"]` steers toward that class."""

    def __init__(self, fitted: Fitted, vocabulary: Callable[[], Vocabulary] | None = None) -> None:
        self._fitted = fitted
        self._vocabulary = vocabulary

    @property
    def classes(self) -> tuple[str, ...]:
        return self._fitted.classes

    def __getitem__(self, name: str) -> Steering:
        label = choose(str(name), self.classes, "class")
        if isinstance(self._fitted, Directions):
            return ActivationSteering(label, directions=self._fitted)
        if isinstance(self._fitted, WordsOnly):
            return prompt_steering(self._fitted.name, label)
        return TokenBias(label, table=self._fitted)

    def describe(self, top: int = 15) -> dict[str, Any]:
        """Return what `dlmsteer inspect --json` prints: each class's strongest tokens, and how distinct it is."""
        return describe(*self._table(), top)

    def to_frame(self, library: str = "polars") -> Any:
        """Return a "polars", "pandas" or "pyarrow" frame with the columns class, token, id, count and score."""
        return make_frame(token_rows(*self._table()), library)

    def _table(self) -> tuple[ScoreTable, Vocabulary]:
        if not isinstance(self._fitted, ScoreTable):
            raise InputError(
                "This attribute steers by activations or by words alone, and has no token scores to inspect."
            )
        vocabulary = self._vocabulary() if self._vocabulary else load_vocabulary(self._fitted.tokenizer)
        return retokenised(self._fitted, vocabulary), vocabulary

    def typical_words(self, label: str, top: int = 60) -> list[str]:
        """Return the words that most set a class apart. An attribute with no word counts has none."""
        label = choose(label, self.classes, "class")
        return typical_words(self._fitted, label, top) if isinstance(self._fitted, ScoreTable) else []

    def __reduce__(self) -> tuple[Any, ...]:
        return Attribute, (self._fitted,)  # a lambda that gives the vocabulary could not be pickled

    def save(self, path: str | os.PathLike[str]) -> None:
        self._fitted.save(Path(path))

    def __repr__(self) -> str:
        return f"Attribute({listing(self.classes)})"


def find_fitted(name: str, vocabulary: Callable[[], Vocabulary]) -> Fitted:
    """Open a built-in attribute, a file from `fit`, or a folder of DLM-SWAI's scores. A file loads no tokenizer."""
    path = Path(name).expanduser()
    if fold(name) in BUILTINS:
        return builtin_table(fold(name), vocabulary()) if has_counts(fold(name)) else WordsOnly(fold(name))
    if path.is_file():
        stored = Stored.load(path)
        return (Directions if stored.format == directions.FORMAT else ScoreTable).from_stored(stored, path)
    if score_files(path):
        return import_scores(path, vocabulary())
    raise InputError(f"Unknown attribute {name!r}. Give a file from `dlmsteer fit`, or one of: {listing(BUILTINS)}.")


def steer_items(steer: Steer) -> list[Item]:
    """Return `steer=` as a list, whether it is none, one or several."""
    if isinstance(steer, Attribute):
        raise InputError(f"Pick one of the attribute's classes, as in attribute[{steer.classes[0]!r}].")
    return [steer] if isinstance(steer, Steering | str) or callable(steer) else list(steer or [])


def resolve_steering(
    steer: Steer, vocabulary: Vocabulary, known: dict[Item, Steering] | None = None, *, exact: bool = False
) -> tuple[Steering, ...]:
    """Turn `steer=` into steering, cached in `known`. `exact` refuses a table that would need re-tokenising."""
    known = {} if known is None else known
    items = steer_items(steer)
    for item in items:
        if item not in known:
            steering = _parse(item, vocabulary) if isinstance(item, str) else item
            if not isinstance(steering, Steering):
                steering = LogitsFunction("", function=steering)
            known[item] = steering if exact else steering.carried_to(vocabulary)
            known[item].check(vocabulary)
    return tuple(known[item] for item in items)


def _parse(text: str, vocabulary: Vocabulary) -> Steering:
    """Read a `--steer` string: like:FILE, guide:CLASSIFIER=LABEL, prompt:WORDINGS=CLASS or ATTRIBUTE=CLASS."""
    spec = parse_spec(text)
    if spec.name == LIKE:
        return spec.applied(like_file(spec.label))
    method, _, source = spec.name.partition(":")
    if fold(method) == "guide" and source:
        return Guides().resolve(text.partition(":")[2])[0]
    if fold(method) == "prompt":
        return spec.applied(prompt_steering(source, spec.label))
    return spec.applied(Attribute(find_fitted(spec.name, lambda: vocabulary))[spec.label])
