"""The keywords that all ways of writing share."""

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from dlmsteer.config import SETTINGS
from dlmsteer.errors import check_number
from dlmsteer.steering.attribute import Steer

F = TypeVar("F", bound=Callable[..., Any])
Name = str | os.PathLike[str]
Texts = str | Iterable[str]

MAX_SAMPLES = 10_000


@dataclass(frozen=True, kw_only=True)
class Keywords:
    steer: Steer | Callable[[int, int], Steer] = None  # a function takes an input's index and a sample's number
    guide: Texts = ()
    ban: Texts = ()
    seed: int = 0
    samples: int = 1
    preset: str = "default"
    batch_size: int | None = None
    trace: bool = False
    template: str | None = None
    text_column: str | None = None
    sheet: str | None = None
    output: Name | None = None
    overwrite: bool = False
    progress: Callable[[int, int], object] | None = None  # takes the outputs done, and their total
    workers: int | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        check_number("seed", self.seed, 0, whole=True)
        check_number("samples", self.samples, 1, MAX_SAMPLES, whole=True)


def with_keywords(method: F) -> F:
    """Show every shared keyword and every setting, with its type, in place of the method's `**keywords`."""
    signature = inspect.signature(method)
    parameters = {name: each for name, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD}
    shared = {name: each for name, each in inspect.signature(Keywords).parameters.items() if name not in parameters}
    settings = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=setting.field.type | None)  # type: ignore[operator]
        for name, setting in SETTINGS.items()
    ]
    rest = [each for each in signature.parameters.values() if each.kind == each.VAR_KEYWORD]
    method.__signature__ = signature.replace(parameters=[*parameters.values(), *shared.values(), *settings, *rest])  # type: ignore[attr-defined]
    return method


def listed(items: Texts | None) -> list[str]:
    return [items] if isinstance(items, str) else list(items or ())
