"""The NAME=CLASS[@STRENGTH] strings of --steer and --guide."""

import os
import re
import tomllib
from importlib.resources import files
from typing import NamedTuple, Protocol, Self, TypeVar

from dlmsteer.defaults import BUILTINS
from dlmsteer.errors import InputError, listing
from dlmsteer.names import fold


class _Adjustable(Protocol):
    def at(self, strength: float) -> Self: ...

    def __neg__(self) -> Self: ...


T = TypeVar("T", bound=_Adjustable)
LIKE = "like:"  # the name in like:FILE[@STRENGTH], whose file stands in the place of a class


class Spec(NamedTuple):
    name: str
    label: str
    strength: float | None  # None: automatic
    away: bool  # for an automatic strength; a number has its own sign

    @property
    def source(self) -> str:
        """The attribute, file or folder that it names, with no method before it."""
        return re.sub(r"(?i)^(guide|prompt):", "", self.name)

    def applied(self, steering: T) -> T:
        if self.strength is None:
            return -steering if self.away else steering
        return steering.at(self.strength)


def parse_spec(text: str, *, paths: bool = True) -> Spec:
    """Both a path and a class may hold "=", so the name is the longest start that exists, if it may be a path."""
    cuts = [i for i, character in enumerate(text) if character == "="] or [0]
    cut = max((i for i in cuts if paths and os.path.exists(text[:i])), default=cuts[0])  # noqa: PTH110 (never raises)
    name, (label, at, strength) = text[:cut].strip(), text[cut + 1 :].partition("@")
    if paths and text.lower().startswith(LIKE):
        name, file = LIKE, text[len(LIKE) :]
        label, at, strength = (file, "", "") if "@" not in file or os.path.isfile(file) else file.rpartition("@")  # noqa: PTH113
    if not (name and label):
        raise InputError(f"Cannot read {text!r}. Write ATTRIBUTE=CLASS[@STRENGTH], such as {_examples(text)}.")
    if not at or fold(strength) in ("auto", "-auto"):
        return Spec(name, label, None, strength.startswith("-"))
    try:
        return Spec(name, label, float(strength), False)
    except ValueError:
        raise InputError(f"The strength in {text!r} must be a number such as 0.5, or auto or -auto.") from None


def _examples(text: str) -> str:
    """List the built-in targets whose attribute or class is the half that `text` gives."""
    half = fold(text.partition("@")[0].strip("="))
    found = []
    for name in BUILTINS:
        labels = tomllib.loads((files("dlmsteer") / f"styles/builtin/{name}.toml").read_text(encoding="utf-8"))
        found += [f"{name}={label}" for label in labels if half in (name, fold(label))]
    return listing(found) or "sentiment=positive@0.5"
