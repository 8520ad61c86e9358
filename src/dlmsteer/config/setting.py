"""How a setting is declared. Its flag, its keyword, its recipe key and its checks all come from the declaration."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from dlmsteer.errors import InputError, check_number
from dlmsteer.text.names import choose

PROCESSES = ("masked", "simplex", "uniform")


@dataclass(frozen=True)
class Rules:
    help: str
    between: tuple[float, float] | None = None
    choices: Sequence[str] = ()
    processes: Sequence[str] = PROCESSES  # those that have a use for it


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Declare a field of a `Group`. The default is the published algorithm's, and presets change it."""
    return field(default=default, metadata={"rules": Rules(help, **rules)})


@dataclass(frozen=True)
class Group:
    """The settings of one process or method, which check themselves."""

    title: ClassVar[str]  # the heading in --help
    ordered: ClassVar[Sequence[tuple[str, str]]] = ()  # pairs of settings, of which the first may not be the larger

    def __post_init__(self) -> None:
        for each in fields(self):
            value, rules = getattr(self, each.name), each.metadata["rules"]
            if rules.between and value is not None:
                check_number(each.name, value, *rules.between, whole=each.type not in (float, float | None))
            if rules.choices and not callable(value):
                object.__setattr__(self, each.name, choose(str(value), rules.choices, each.name.replace("_", " ")))
        for small, large in self.ordered:
            if getattr(self, small) > getattr(self, large):
                raise InputError(f"{small} is {getattr(self, small)}, so {large} cannot be {getattr(self, large)}.")
