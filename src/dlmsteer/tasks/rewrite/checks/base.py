"""What a check is, and how its measurements become a probability."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

from dlmsteer.errors import InputError
from dlmsteer.tasks.rewrite.target import Target

# benchmarks/fit_checks.py fits these, apart from the thresholds, `unread` and `level`, which are set by definition.
WEIGHTS = json.loads((files(__package__) / "weights.json").read_text(encoding="utf-8"))
_MOST_LOG_ODDS = 8.0  # a model that is surer than this is no more often right


class Pair(NamedTuple):
    """A text to check, as models are shown it."""

    source: str | None  # what it is a rewrite of
    text: str
    target: Target
    protected: Sequence[str] = ()  # the source's labels and kept phrases
    before: str = ""  # the text that leads up to it
    judged: str = ""  # what its style is judged by, if that is more than `text`
    may_be_formula: bool = False  # whether it passes in any style if it is a plain greeting, name or address


class Verdict(NamedTuple):
    probability: float  # that the text passes
    reason: str = ""  # what is most likely wrong with it, as in "leaves out something that the source says"
    error: InputError | None = None  # why there is no verdict


class Measures(NamedTuple):
    model: str  # the name of the weights that join them
    values: Mapping[str, float]
    reason: str

    def verdict(self) -> Verdict:
        weights = WEIGHTS[self.model]
        total = weights["bias"] + sum(weights[name] * value for name, value in self.values.items())
        return Verdict((1 + math.tanh(total / 2)) / 2, self.reason)


Check = Callable[[Sequence[Pair]], Sequence[Verdict]]


def verdicts(measured: Iterable[Measures | InputError]) -> list[Verdict]:
    return [each.verdict() if isinstance(each, Measures) else Verdict(0, error=each) for each in measured]


def limited(score: float) -> float:
    return max(-_MOST_LOG_ODDS, min(_MOST_LOG_ODDS, score))


def log_odds(probability: float) -> float:
    return limited(math.log(max(probability, 1e-9) / max(1 - probability, 1e-9)))


def joined(parts: Sequence[Verdict]) -> Verdict:
    """All parts must hold. The weakest gives the reason."""
    weakest = min(parts, key=lambda each: (not each.error, each.probability), default=Verdict(1))
    return weakest._replace(probability=math.prod(each.probability for each in parts))
