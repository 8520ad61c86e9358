"""What all tasks share: the requests that go in, the events and results that come out, and the `Task` between."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from rich.pretty import Pretty

from dlmsteer.config import Values
from dlmsteer.digests import object_digest
from dlmsteer.engine.jobs import Commit, Draft, Frame, LogProbs, Update
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.names import fold
from dlmsteer.options import Options, resolve
from dlmsteer.steering.base import Steering
from dlmsteer.tasks.helpers import writer_name
from dlmsteer.text.figures import Figure, Span, aligned
from dlmsteer.text.words import tidy

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


@dataclass(frozen=True, slots=True)
class Request:
    """One output to make."""

    text: str
    steering: Sequence[Steering] = ()
    seed: int = 0
    index: int = 0  # of its input, among the call's
    sample: int = 0  # its number among that input's outputs
    part: int = 0  # the passage's number, in a document that is written passage by passage
    draft: int = 0  # the attempt's number, where a text or passage is written several times
    length: int | None = None  # the most tokens to write, in place of the setting
    source: str | None = None  # the text to rewrite, where `text` has instructions around it
    history: Sequence[tuple[str, str]] = ()  # the role and content of each earlier message of a conversation
    is_compared: bool = False  # whether it has the first input's noise, so that only the steering differs

    @property
    def noise(self) -> tuple[int, ...]:
        """The seed of all its random draws. A final `part` or `draft` of 0 is left out, as if it were a plain call."""
        whole = (self.seed, 0 if self.is_compared else self.index, self.sample)
        if self.draft:
            return (*whole, self.part, self.draft)
        return (*whole, self.part) if self.part else whole


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One candidate for one passage of a rewrite."""

    source: str
    text: str
    origin: str  # "draft" if a model wrote it whole, or "edit" if single words were replaced
    verdict: str  # "chosen", or why it lost
    chance: float | None = None  # that a person would use it, by the checks


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What became of one passage of a rewrite."""

    source: str
    text: str
    status: str  # as `Result.rewrite_status`
    reason: str | None = None  # why a person should read it
    start: int | None = None  # where `source` stands in the input. An older run file does not say
    writer: str | None = None  # the model that wrote `text`, if that is new


@dataclass(frozen=True, kw_only=True)
class TokenLogProb:
    """One token of an output. The numbers are under steering, and before temperature."""

    token: str
    logprob: float
    top: tuple[tuple[str, float], ...]  # the likeliest tokens at its position, best first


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
    logprobs: tuple[TokenLogProb, ...] | None = None
    rewrite_status: str | None = None  # already, reached, closer or kept; None where nothing was checked
    needs_review: bool | None = None  # whether a person should read it; None where nothing was checked
    review_reason: str | None = None
    attempts: tuple[Attempt, ...] | None = None
    passages: tuple[Outcome, ...] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the input row's others
    writer: str | None = field(default=None, compare=False)  # the model that wrote the text. A run file does not say

    @property
    def spans(self) -> list[Span]:
        """The text, after the prompt that it continues, cut into the tokens of its trace and what lies between."""
        trace = sorted(self.trace or (), key=lambda commit: commit.position)
        tokens = []
        for commit in trace:
            time = fmean(frame.times[commit.position] for frame in self.frames) if self.frames else None
            tokens.append(Span(commit.token, commit.step + 1, commit.is_favoured, time))
        keeps_input = self.task == "infill" or all(commit.replaced for commit in trace)
        spans = aligned(tokens, self.text or "", template=self.input if keeps_input else "")
        return [Span(self.input), *spans] if self.task == "continue" else spans

    def __rich__(self) -> Figure | Pretty:
        return self._figure() or Pretty(self)

    def _repr_html_(self) -> str | None:
        figure = self._figure()
        return figure.html() if figure else None

    def _figure(self) -> Figure | None:
        """Return what a traced result shows of itself."""
        if self.trace is None or self.text is None:
            return None
        source = [] if self.task == "continue" else [("source", [Span(self.input)])]
        notes = [self.writer and f"Written by {self.writer}.", self.review_reason]
        return Figure([*source, (self.target or "unsteered", self.spans)], list(filter(None, notes)))


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What is wrong with the characters from `start` to `end` of a checked text."""

    start: int
    end: int
    probability: float  # that they are fine after all
    reason: str


@dataclass(frozen=True, kw_only=True)
class Checked:
    """The verdict on one text. Its numbers are probabilities."""

    index: int
    text: str
    on_target: float  # of its weakest passage
    meaning: float | None  # that it says what its source does; None with no source
    findings: tuple[Finding, ...]

    @property
    def needs_review(self) -> bool:
        return bool(self.findings)

    @property
    def review_reason(self) -> str | None:
        return self.findings[0].reason if self.findings else None


@dataclass(frozen=True, kw_only=True)
class Event:
    """News of one output. Its last event has the `result`."""

    index: int
    sample: int
    part: int = 0  # the passage that `tokens` are of, in a rewrite
    tokens: tuple[str | None, ...] = ()  # what is being written, with None for a mask
    commits: tuple[Commit, ...] = ()  # the tokens that this step wrote or changed; under best-of-N, the last has all
    text: str = ""  # the start of the result's text, as far as it can no longer change
    logprobs: tuple[TokenLogProb, ...] = ()  # of the tokens of `text`, if they were asked for
    prompt_tokens: int = 0
    completion_tokens: int = 0
    result: Result | None = None

    @classmethod
    def of(cls, result: Result) -> "Event":
        return cls(index=result.index, sample=result.sample, text=result.text or "", result=result)


def target_of(request: Request) -> str | None:
    """Name the classes that a request is steered toward, each once, as in "positive + polite"."""
    targets = {fold(steering.target): steering.target for steering in request.steering if steering.label}
    return " + ".join(targets.values()) or None


def result_of(request: Request, task: str, text: str | None, finish_reason: str, **details: Any) -> Result:
    return Result(
        index=request.index,
        sample=request.sample,
        task=task,
        target=target_of(request),
        input=request.text,
        text=text,
        finish_reason=finish_reason,
        **details,
    )


def failure(request: Request, task: str, error: object) -> Event:
    """Return the last event of an output that has failed."""
    review = {"needs_review": True, "review_reason": str(error)} if task == "rewrite" else {}
    return Event.of(result_of(request, task, None, "error", error=str(error), **review))


@dataclass
class Trace:
    """Gathers a sequence's updates. It keeps the latest draft (tokens, with None for a mask) and each last commit."""

    draft: Draft = field(default_factory=list)
    _commits: dict[int, Commit] = field(default_factory=dict)
    _frames: list[Frame] = field(default_factory=list)
    logprobs: dict[int, LogProbs] = field(default_factory=dict)

    def add(self, update: Update) -> None:
        self.draft = update.draft
        self._commits.update((commit.position, commit) for commit in update.commits)
        self.logprobs.update(update.logprobs)
        if update.frame:
            self._frames.append(update.frame)

    @property
    def commits(self) -> tuple[Commit, ...]:
        return tuple(sorted(self._commits.values(), key=lambda commit: (commit.step, commit.position)))

    @property
    def details(self) -> dict[str, Any]:
        """The fields of a traced `Result`."""
        return {"trace": self.commits, "frames": tuple(self._frames) or None}


def extend_trace(trace: list[Commit], more: Iterable[Commit]) -> None:
    """Append the trace of a later piece of the same output, with its steps and positions counted on from `trace`."""
    steps = trace[-1].step + 1 if trace else 0
    tokens = max((commit.position + 1 for commit in trace), default=0)
    trace += [replace(commit, step=steps + commit.step, position=tokens + commit.position) for commit in more]


class Task(ABC):
    """Turns requests into events."""

    name: str

    def __init__(self, runner: Runner, options: Options, defaults: Values | None = None) -> None:
        """Resolve the settings, and pick the form of the weights. `defaults` alter any preset but `paper`."""
        backbone = runner.backbone
        self.options = options
        self.preset = options.chosen_preset
        self.config = resolve(options, backbone, defaults)
        self.process = "simplex" if self.config.simplex else backbone.process
        if options.int8 and backbone.device.type != "cpu":
            raise InputError("int8 is for a CPU. To store the weights of a GPU in int8, use --dtype int8.")
        is_exact = self.preset.published  # `paper` allows no change by rounding
        packs = not is_exact and self._gains_by_packing(backbone)
        small_passes = bool(self.config.mask_window and self.config.cache)
        backbone = backbone.prepared(int8=self.config.int8, packed=packs, exact=is_exact, small_passes=small_passes)
        self.backbone = backbone
        self.vocabulary = backbone.vocabulary
        self.writer = writer_name(backbone)
        self.runner = replace(runner, backbone=backbone)

    def _gains_by_packing(self, backbone: Backbone) -> bool:
        """Say whether the task runs this model enough to repay packing, which lays its weights out for speed."""
        return True

    def _encode(self, text: str) -> list[int]:
        """Encode the text before a mask, without a final space, since the next word's token carries that."""
        return self.vocabulary.encode(tidy(text).rstrip(" "))

    @abstractmethod
    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        """Yield events as they happen. Each request's last one has its result."""

    def recall(self, result: Result) -> None:  # noqa: B027
        """Take note of a result that was stored before the run resumed. Only a task that compares outputs needs it."""

    def identity(self) -> dict[str, Any]:
        """Return the settings that shape the outputs. A stored run is resumed only if they are the same."""
        model = {"model": self.vocabulary.name, "weights": self.backbone.digest, "dtype": self.backbone.precision}
        settings = {name: object_digest(value) if callable(value) else value for name, value in self.config}
        return model | {"task": self.name, "preset": self.options.preset, "trace": self.runner.trace} | settings


def draft_event(request: Request, update: Update, backbone: Backbone) -> Event:
    """Return the event that shows a draft up to its first stop. A character of several tokens shows at its last."""
    tokens: list[str | None] = []
    unfinished: list[int] = []  # the tokens of a character that needs more bytes
    for token in update.draft:
        if token in backbone.stop_ids:
            break
        if token is None:
            tokens.append(None)
            unfinished = []
            continue
        text = backbone.vocabulary.decode([*unfinished, token]) if unfinished else backbone.token_texts[token]
        is_partial = text.endswith("\ufffd") and len(unfinished) + 1 < _LONGEST_CHARACTER
        tokens.append("" if is_partial else text)
        unfinished = [*unfinished, token] if is_partial else []
    return Event(
        index=request.index, sample=request.sample, part=request.part, tokens=tuple(tokens), commits=update.commits
    )
