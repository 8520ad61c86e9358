"""What goes into a task, and what comes out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dlmsteer.errors import InputError, check_number
from dlmsteer.names import fold
from dlmsteer.steering.base import Steering

MAX_SAMPLES = 10_000


@dataclass(frozen=True, slots=True)
class Request:
    """One output to make."""

    text: str
    steering: Sequence[Steering] = ()
    seed: int = 0
    index: int = 0
    sample: int = 0
    part: int = 0  # of a document that is written passage by passage

    @property
    def noise(self) -> tuple[int, ...]:
        return (self.seed, self.index, self.sample) + (self.part,) * bool(self.part)


def make_requests(texts: Iterable[str], steering: Sequence[Steering], seed: int, samples: int) -> Iterator[Request]:
    check_number("seed", seed, 0, whole=True)
    check_number("samples", samples, 1, MAX_SAMPLES, whole=True)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"Input {index} must be a string, not {text!r}.")
        yield from (Request(text, steering, seed, index, sample) for sample in range(samples))


@dataclass(frozen=True, kw_only=True)
class Commit:
    """One token of a trace, or one edit of a rewrite."""

    step: int
    position: int  # among the tokens written
    token: str
    probability: float  # under steering, before temperature
    boost: float  # how much the logit bias raised its log-probability; for an edit, the evidence that it gained
    replaced: str | None = None  # for an edit, the words that `token` stands in for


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


def extend_trace(trace: list[Commit], more: Iterable[Commit]) -> None:
    """Append the trace of a later piece of the same output."""
    steps, tokens = trace[-1].step + 1 if trace else 0, len(trace)
    trace += [replace(commit, step=steps + commit.step, position=tokens + commit.position) for commit in more]


@dataclass(frozen=True, kw_only=True)
class Result:
    """One output. If it failed, `text` is None and `error` says why."""

    index: int
    sample: int
    task: str
    target: str | None
    input: str
    text: str | None
    finish_reason: str  # length, stop, empty or error
    error: str | None = None
    trace: tuple[Commit, ...] | None = None
    frames: tuple[Frame, ...] | None = None


def result_of(
    request: Request,
    task: str,
    text: str | None,
    finish_reason: str,
    *,
    error: str | None = None,
    trace: tuple[Commit, ...] | None = None,
    frames: tuple[Frame, ...] | None = None,
) -> Result:
    targets = {fold(each.target): each.target for each in request.steering if each.label}
    return Result(
        index=request.index,
        sample=request.sample,
        task=task,
        target=" + ".join(targets.values()) or None,
        input=request.text,
        text=text,
        finish_reason=finish_reason,
        error=error,
        trace=trace,
        frames=frames,
    )


def failure(request: Request, task: str, error: object) -> Result:
    return result_of(request, task, None, "error", error=str(error))
