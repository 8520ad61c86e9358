"""What the engine reports of a sequence after each of its steps. None of it is a tensor that the engine still uses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Draft = list[int | None]  # a job's editable positions, with None where nothing is written yet


@dataclass(frozen=True, kw_only=True)
class Commit:
    """One token of a trace, or one edit of a rewrite."""

    step: int
    position: int  # among the tokens written
    token: str
    probability: float  # under steering, before temperature
    boost: float  # how much the logit bias raised its log-probability; for an edit, the evidence that it gained
    replaced: str | None = None  # for an edit, the words that `token` stands in for


class Odds(NamedTuple):
    """What a token was sampled from: log-probabilities under steering, before temperature."""

    token: int
    log_prob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, best first


@dataclass(frozen=True, kw_only=True)
class Frame:
    """The whole output after one step of a process that revises. Each list has an entry for every token."""

    time: float  # t/T
    noisy: list[str | None]  # what showed in the step's input; None for a mask
    predicted: list[str | None]  # the model's likeliest tokens, before steering
    tokens: list[str | None]
    times: list[float]  # each token's own t/T, for the noise that comes next
    importance: list[float]
    predicted_confidence: float | None  # the guide's probability of its target, for `predicted`
    confidence: float | None  # the same for `tokens`


@dataclass(frozen=True, kw_only=True)
class Update:
    draft: Draft
    commits: tuple[Commit, ...] = ()  # the tokens that this step wrote or changed
    odds: Mapping[int, Odds] = field(default_factory=dict)  # of this step's tokens, by index in the draft, if wanted
    frame: Frame | None = None
    settled: bool = True  # whether the draft's tokens are final
    done: bool = False  # whether the sequence has left the scheduler
    error: str | None = None
