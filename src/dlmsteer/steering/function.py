"""A user's plain function of the logits, as a steering method."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from dlmsteer.attributes.fitting import retokenised
from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.attributes.style import Style
from dlmsteer.config import Config
from dlmsteer.digests import object_digest
from dlmsteer.errors import InputError, listing
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.steering.base import Control, Steering, View
from dlmsteer.steering.scores import table_scores

_OFFERED = ("logits", "scores", "progress", "tokens", "target", "view")  # a function gets those that it names
_RULED_OUT = -1e4  # stands in for -inf, which would turn a difference or an entropy into NaN


def is_logits_function(value: object) -> bool:
    """Tell a method from a function that chooses each output's steering. Only a method has a parameter `logits`."""
    return callable(value) and "logits" in inspect.signature(value).parameters


@dataclass(frozen=True, eq=False, kw_only=True)
class LogitsFunction(Steering):
    """Steers by a function that returns new logits. The strength multiplies the change that it makes."""

    function: Callable[..., Tensor]
    table: ScoreTable | None = field(default=None, repr=False)
    _journal_name = "LogitsFunction"

    def __post_init__(self) -> None:
        if not is_logits_function(self.function):
            raise InputError(f"{self.name} must be a function with a parameter named logits, that returns new logits.")
        for name, parameter in inspect.signature(self.function).parameters.items():
            if name not in _OFFERED and parameter.default is parameter.empty:
                raise InputError(f"{self.name} asks for {name!r}. Give it a default, or use: {listing(_OFFERED)}.")
        if "scores" in self.wanted and self.table is None:
            raise InputError(f'{self.name} asks for scores, so it needs a table: attribute["class"].using(function).')

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", f"{self.function!r:.60}")

    @property
    def wanted(self) -> list[str]:
        return [name for name in inspect.signature(self.function).parameters if name in _OFFERED]

    def identity(self) -> object:
        scores = self.table and table_scores(self.table)[self.table.classes.index(self.label)]
        styles = self.table and [style.model_dump_json() for style in self.table.styles.values()]
        code = {"code": object_digest(self.function, is_users=True), "table": object_digest((scores, styles))}
        return [super().identity(), self.wanted, code]

    def check(self, vocabulary: Vocabulary) -> None:
        if self.table:
            self.table.check_vocabulary(vocabulary)

    def carried_to(self, vocabulary: Vocabulary) -> Self:
        return replace(self, table=self.table and retokenised(self.table, vocabulary))

    @property
    def style(self) -> Style | None:
        return self._style_among(self.table.classes, self.table.styles) if self.table else super().style

    def bind(self, backbone: Backbone, config: Config) -> Control:
        constants: dict[str, Any] = {"tokens": backbone.token_texts, "target": self.label}
        if self.table:
            table = retokenised(self.table, backbone.vocabulary)  # a drafter may have another tokenizer
            scores = torch.tensor(table_scores(table)[table.classes.index(self.label)])
            constants["scores"] = pad(scores, (0, backbone.width - len(scores))).to(backbone.device)
        return _Calling(self, self.wanted, constants)


@dataclass
class _Calling(Control):
    method: LogitsFunction
    wanted: list[str]
    constants: dict[str, Any]  # the arguments that are the same in every step
    limited = False  # no floor, so that what the function returns is what is sampled

    def bias(self, view: View, logits: Tensor) -> Tensor:
        before = logits.clamp(min=_RULED_OUT)
        copy = before.clone()  # which the function may change in place
        offered = self.constants | {"logits": copy, "progress": view.progress[view.owners, None], "view": view}
        after = self.method.function(**{name: offered[name] for name in self.wanted})
        if not (isinstance(after, Tensor) and after.shape == logits.shape):
            found = f"the shape {list(after.shape)}" if isinstance(after, Tensor) else type(after).__name__
            raise InputError(f"{self.method.name} must return new logits, [positions, vocab]. It returned {found}.")
        if after.isnan().any():
            raise InputError(f"{self.method.name} returned NaN. Look for a division by zero, or for 0 times infinity.")
        return self.method.signed(1.0) * (after.clamp(_RULED_OUT, -_RULED_OUT) - before)
