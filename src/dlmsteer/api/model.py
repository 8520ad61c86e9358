"""`Model`, which turns a call's inputs and keywords into requests, runs them through a task, and streams events."""

import inspect
import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dlmsteer import defaults
from dlmsteer.config import Config, Texts, listed, takes
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.scheduler import Scheduler
from dlmsteer.errors import InputError, check_number, warn
from dlmsteer.integrations.own_loop import AnyLoopRunner, check_own_loop
from dlmsteer.io.rows import cell_text
from dlmsteer.io.tables import in_sheet
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families.rewriter import Adapter, is_rewriter
from dlmsteer.models.loading import load_backbone, load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose, fold
from dlmsteer.options import (
    TASK_OPTIONS,
    BaseOptions,
    CheckOptions,
    CompareOptions,
    GenerateOptions,
    InfillOptions,
    Options,
    RewriteOptions,
    Spec,
    parse_spec,
    resolve,
)
from dlmsteer.steering.attribute import Attribute, find_fitted, resolve_steering, steer_items
from dlmsteer.steering.base import Scheduled, Steering
from dlmsteer.steering.baselines import described
from dlmsteer.steering.bias import TokenBias
from dlmsteer.steering.constraints import WordBan, structures, word_bans, word_inclusions
from dlmsteer.steering.function import is_logits_function
from dlmsteer.steering.guidance import Guides
from dlmsteer.steering.ilrr import LikeText
from dlmsteer.tasks.base import Checked, Event, Request, Result, Task
from dlmsteer.tasks.best_of import generating
from dlmsteer.tasks.comparing import Comparison, targets_of
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.infilling import Infilling
from dlmsteer.tasks.rewrite.checking import Checker, for_reading
from dlmsteer.tasks.rewrite.task import rewriting
from dlmsteer.tasks.runs.file_run import FileRun, check_output, run_rows
from dlmsteer.tasks.runs.inputs import Input, Inputs, read_inputs, read_pairs
from dlmsteer.tasks.runs.journal import Identity
from dlmsteer.tasks.runs.workers import Workers, connected

C = TypeVar("C", bound=CheckOptions)

_TASKS: Mapping[str, Callable[..., Task]] = {"generate": generating, "rewrite": rewriting, "infill": Infilling}
_COLUMN = re.compile(r"\{[^{}]+\}")  # in the place of a class, as in "sentiment={label}"
_MAX_EXAMPLES = 8


@dataclass(eq=False)
class Stream(Iterator[Event], AbstractContextManager["Stream"]):
    """An iterator of events. The work goes on while you read it, and ends when you `close` it."""

    _events: Generator[Event, None, None]
    _cancel: Callable[[], None]
    _identify: Callable[[], Identity]

    @property
    def fingerprint(self) -> str:
        """A short hash of all that the results depend on, by which to name a run file."""
        return self._identify().fingerprint

    def close(self) -> None:
        """Cancel what is left. Any thread may call this."""
        self._cancel()
        with suppress(ValueError):  # another thread is reading, and will find the work cancelled
            self._events.close()

    def __next__(self) -> Event:
        try:
            return next(self._events)
        except CancelledError:
            raise StopIteration from None

    def __exit__(self, *_: object) -> None:
        self.close()


class Model:
    """A model, from `load`. Any number of threads may call it at once, and their sequences then share batches."""

    def __init__(self, name: str, hardware: Mapping[str, Any]) -> None:
        self._vocabulary = load_vocabulary(name, to_write=True)
        self._name = self._vocabulary.name
        self._hardware = hardware
        self._scheduler = Scheduler()
        self._guides = Guides()
        self._helpers = Helpers(hardware["device"], hardware["dtype"])
        self._loaded: Backbone | None = None
        self._loading = threading.Lock()

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the name, so that another process, such as a Ray worker, loads the weights for itself."""
        return type(self), (self._name, self._hardware)

    @property
    def name(self) -> str:
        return self._name

    @property
    def can_chat(self) -> bool:
        """Whether it has a chat template."""
        return self._vocabulary.has_chat_template

    @property
    def styles(self) -> Sequence[str]:
        """The names of the styles that a rewriter was taught. Any other model has none."""
        adapter = Adapter.read(self._name)
        return tuple(adapter.styles) if adapter else ()

    @property
    def digest(self) -> str:
        """A short hash of its weights, config and tokenizer."""
        return self._backbone.digest

    def steering(self, spec: str) -> Steering:
        """Return what a `steer` string stands for, such as "sentiment=positive", so that `.at` can schedule it."""
        [steering] = resolve_steering(spec, self._vocabulary)
        return steering

    @takes(GenerateOptions)
    def generate(self, prompts: Inputs, **keywords: Any) -> list[Result]:
        """Continue each prompt, or answer it if the model has a chat template.

        A prompt is a string, a list of chat messages or a row. A data frame or a `Path` stands for its rows.
        `steer` takes `attribute["class"]`, a string such as "sentiment=positive@0.5", or a list of them.
        `guide` takes a classifier and its label, as in "my-classifier=positive", or a list of them.
        The output contains each word of `include`, or its row fails.
        It is JSON that follows `schema` (a file, a dict or a pydantic class), or it matches `regex`, or its row fails.
        `preset="best"` draws six texts, and gives the one that a `critic`, the steering and your `scorer` rate highest.
        With `checked`, a text is drawn again until a `reader` model passes it; one that never does `needs_review`.
        Settings, such as `max_new_tokens` and `temperature`, override the preset's.
        Results come in the order of prompts, then samples. A row that fails has an `error`, and the rest finish.
        With `output`, they also go to that run file, and a call that was cut off resumes from it.
        """
        return _results(self.stream(prompts, task="generate", **keywords))

    @takes(RewriteOptions)
    def rewrite(self, texts: Inputs, **keywords: Any) -> list[Result]:
        """Move each text toward `steer` or `style`. A result's `needs_review` says whether a person should read it.

        `keep` protects words or regular expressions, and `examples` are pairs of before and after. The `drafter` is
        the model that writes, the `reader` the one that judges, and a `verifier` is an entailment model.
        `checks` are your own: each takes lists of sources and texts, and returns a probability for each.
        """
        return _results(self.stream(texts, task="rewrite", **keywords))

    @takes(CompareOptions)
    def compare(self, text: str, *, watch: Callable[[str, Event], object] | None = None, **keywords: Any) -> Comparison:
        """Write one text toward each class of `steer` or `guide`, and one unsteered, in one batch with the same noise.

        `steer` is an attribute, its name or file with an optional @STRENGTH, one class, or a list of these.
        A model that can paraphrase does so, as in `rewrite(mode="paraphrase")`. Any other continues the text.
        `watch` is called with a text's label and each of its events.
        """
        given = CompareOptions(**keywords)
        if not isinstance(text, str):
            raise InputError(f"compare takes one text, as a string, and not {text!r:.60}.")
        targets = targets_of(given, self._vocabulary, self._guides)
        options = self._options_to_compare(given)
        if isinstance(options, RewriteOptions) and not text.strip():
            raise InputError("There is nothing to paraphrase. Give a text.")
        requests = []
        for index, steer in enumerate(targets.values()):
            [request] = make_requests([Input(text, {})], options.replace(steer=steer), self._vocabulary, self._guides)
            requests.append(replace(request, index=index, is_compared=True))
        labels = list(targets)
        results = {}
        task = self._task(options)
        try:
            for event in task.run(requests):
                if event.result and event.result.error:
                    raise InputError(event.result.error)
                if event.result:
                    results[labels[event.index]] = event.result
                if watch:
                    watch(labels[event.index], event)
        finally:
            task.runner.cancel()
        return Comparison({label: results[label] for label in labels})

    def _options_to_compare(self, given: CompareOptions) -> Options:
        """Return the options of the task that writes a comparison's texts, without their steering."""
        shared = {name: getattr(given, name) for name in given.model_fields_set - {"steer", "guide", "style"}}
        paraphrases = self._has_rewriter or (self.can_chat and self._backbone.process == "masked")
        if paraphrases and not given.simplex:
            return RewriteOptions(mode="paraphrase", trace=True, **shared)
        return GenerateOptions(chat=False, critic="none", trace=True, **shared)

    @takes(CheckOptions)
    def check(
        self, texts: Texts, *, sources: Texts | None = None, threshold: float | None = None, **keywords: Any
    ) -> list[Checked]:
        """Judge texts as `rewrite` judges its own. With `sources`, each is taken as a rewrite of its source.

        What is less likely to be fine than `threshold` is a finding.
        """
        if threshold is not None:
            check_number("threshold", threshold, 0, 1)
        options = _read_examples(CheckOptions(**keywords))
        texts = listed(texts)
        sources = None if sources is None else listed(sources)
        if sources is not None and len(sources) != len(texts):
            raise InputError(f"Give one source for each text. There are {len(sources):,} and {len(texts):,}.")
        requests = make_requests([Input(text, {}) for text in texts], options, self._vocabulary, self._guides)
        runner_of = partial(Runner, scheduler=self._scheduler, batch_size=options.batch_size)
        may_read = is_rewriter(self._name) or self._name == (options.reader or defaults.CHAT_MODEL)
        runner = runner_of(for_reading(self._backbone, options)) if may_read else None
        return Checker(runner, runner_of, self._vocabulary, options, self._helpers).check(requests, sources, threshold)

    @takes(InfillOptions)
    def infill(self, templates: Inputs, **keywords: Any) -> list[Result]:
        """Fill each `___` with a few tokens, and each `___{8}` with that many. A result's text is the whole."""
        return _results(self.stream(templates, task="infill", **keywords))

    @takes(Options)
    def stream(self, inputs: Inputs, *, task: str = "generate", **keywords: Any) -> Stream:
        """Do the work of `generate`, `rewrite` or `infill`, with its keywords, and yield events as they happen.

        Mistakes in the arguments are raised here, before any event.
        """
        return self.run(inputs, TASK_OPTIONS[choose(task, TASK_OPTIONS, "task")](**keywords))

    def run(self, inputs: Inputs, options: Options) -> Stream:
        """Do the work of `stream`, for a caller that has made the record of options already."""
        options = _read_examples(options) if isinstance(options, CheckOptions) else options
        output = options.output
        if output:
            check_output(output)
            if isinstance(inputs, os.PathLike) and output.resolve() == Path(inputs).resolve():
                raise InputError("The output would replace the input. Choose another --output.")
        rows = read_inputs(in_sheet(inputs, options.sheet), self._vocabulary, options.text_column, options.template)
        if not isinstance(options, GenerateOptions) and any(row.history for row in rows):
            raise InputError(f"Only generate takes a conversation. Give {options.task} its texts as strings.")
        requests = make_requests(rows, options, self._vocabulary, self._guides)
        make_task = partial(self._task, options.replace(steer=None, progress=None))  # workers get this, pickled
        local_task = make_task() if options.workers is None else None
        use_gpus = self._hardware["device"] != "cpu"

        def identify(task: Task | Workers) -> Identity:
            left_to_defaults = _left_to_defaults(options, self._hardware["dtype"])
            return Identity.of(task.identity(), left_to_defaults, requests, [row.columns for row in rows])

        def run_all() -> Generator[Event, None, None]:
            with ExitStack() as stack:
                if local_task is None:
                    stack.enter_context(connected(options.ray_address, options.workers or 0))
                task = local_task or Workers(make_task, options.workers or 0, use_gpus=use_gpus)
                if output is None:
                    events = run_rows(task, requests, rows)
                else:
                    events = FileRun(task, requests, rows, identify(task), output, options.overwrite).events()
                yield from _with_progress(events, len(requests), options.progress) if options.progress else events

        cancel = local_task.runner.cancel if local_task else lambda: None
        return Stream(run_all(), cancel, lambda: identify(local_task or make_task()))

    def settings(self, options: Options) -> Config:
        """Return the sampler's settings under these options, with the rest from this model's preset."""
        return resolve(options, self._backbone)

    @property
    def _backbone(self) -> Backbone:
        """The network, which loads on first use."""
        with self._loading:
            self._loaded = self._loaded or load_backbone(self._vocabulary, **self._hardware)
            return self._loaded

    @property
    def _has_rewriter(self) -> bool:
        """Whether it is the default model, for which the package has an adapter that paraphrases."""
        return fold(self._name) == fold(defaults.MODEL)

    def _task(self, options: Options) -> Task:
        by_rewriter = self._has_rewriter and isinstance(options, RewriteOptions) and options.mode == "paraphrase"
        backbone = self._helpers.rewriter() if by_rewriter else self._backbone  # so that only one of them loads
        runner = AnyLoopRunner(backbone, self._scheduler, options.batch_size, options.trace)
        if runner.backbone.has_own_loop:
            check_own_loop(self.name, options)
        return _TASKS[options.task](runner, options, self._helpers)


def make_requests(rows: Sequence[Input], options: BaseOptions, vocabulary: Vocabulary, guides: Guides) -> list[Request]:
    """Return a request for each sample of each row, with its steering and constraints.

    Equal strings become one `Steering` object, so that the engine can steer their sequences as a batch.
    """
    to_steering = partial(resolve_steering, vocabulary=vocabulary, known={}, exact=options.chosen_preset.published)
    by_output = callable(options.steer) and not is_logits_function(options.steer)
    items = [] if by_output else steer_items(options.steer)
    if by_output:
        _check_chooser(options.steer)
    column_items = [item for item in items if isinstance(item, str) and _COLUMN.fullmatch(parse_spec(item).label)]
    column_targets = [_ColumnTarget(parse_spec(item), vocabulary) for item in column_items]
    shared = to_steering([item for item in items if item not in column_items])
    _warn_if_opposed(shared)
    if options.style is not None:
        shared += (described(options.style),)
    shared += guides.resolve(options.guide) + word_bans(options.ban)
    if isinstance(options, GenerateOptions):
        for ban, word in product(shared, options.include):
            if isinstance(ban, WordBan) and ban.pattern.search(word):
                raise InputError(f"{word!r} cannot be both included and banned. Drop one of the two.")
        shared += word_inclusions(options.include) + structures(options.schema, options.regex)

    requests = []
    for index, row in enumerate(rows):
        by_column = [target.for_row(row, index) for target in column_targets]
        for sample in range(options.samples if isinstance(options, Options) else 1):
            steering = to_steering(options.steer(index, sample) if by_output else by_column) + shared
            methods = [item.peak if isinstance(item, Scheduled) else item for item in steering]
            if isinstance(options, CheckOptions) and any(isinstance(item, LikeText) for item in methods):
                remedy = f"Give {options.task} a --style in words, or --examples."
                raise InputError(f"like:FILE is for generate and infill. {remedy}")
            requests.append(Request(row.text, steering, options.seed, index, sample, history=row.history))
    return requests


def _check_chooser(function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function).bind(0, 0)
    except TypeError:
        raise InputError(
            "A function as `steer` either has a parameter named logits, or takes an input's index and a sample's "
            "number. For a strength that changes, use steering.at(function)."
        ) from None


class _ColumnTarget:
    """The steering of "sentiment={label}". A cell only ever names a class: it is never read as a file or a strength."""

    def __init__(self, spec: Spec, vocabulary: Vocabulary) -> None:
        attribute = Attribute(find_fitted(spec.name, lambda: vocabulary))
        self._column = spec.label[1:-1]
        self._by_class = {label: spec.applied(attribute[label]) for label in attribute.classes}

    def for_row(self, row: Input, index: int) -> Steering:
        if not row.columns:
            raise InputError(f"{{{self._column}}} takes each target from a column, so the input must be a table.")
        cell = cell_text(row.columns[choose(self._column, row.columns, "column")])
        try:
            return self._by_class[choose(cell, self._by_class, "class")]
        except InputError as error:
            raise InputError(f"Row {index + 1:,}, column {self._column}: {error}") from None


def _warn_if_opposed(steering: Sequence[Steering]) -> None:
    """Warn where two biases from one score table point in opposite directions."""
    for first, second in combinations([item for item in steering if isinstance(item, TokenBias)], 2):
        if first.table.classes != second.table.classes or not np.array_equal(first.table.values, second.table.values):
            continue
        if first.signed(1) * second.signed(1) * float(first.scores @ second.scores) < 0:
            warn(f"Steering toward {first.target} and toward {second.target} cancels out. Choose one.")


def _read_examples(options: C) -> C:
    """Return the options with `examples` as pairs of texts, where it may have named a file."""
    pairs = tuple(read_pairs(options.examples))
    if len(pairs) > _MAX_EXAMPLES:
        raise InputError(f"Give at most {_MAX_EXAMPLES} examples. A few short ones work best.")
    return options.replace(examples=pairs)


def _left_to_defaults(options: Options, dtype: str | None) -> set[str]:
    """Name the parts of a run's identity that the user did not choose, and that a release may therefore change."""
    chosen = {name: getattr(options, name) for name in options.model_fields_set} | {"dtype": dtype}
    tunable = ["dtype", "mode", "critic", "drafter", "reader", "verifier"]
    if not options.chosen_preset.published:
        tunable += Config.model_fields
    names = {name for name in tunable if chosen.get(name) in (None, "auto")}
    return {"runs_on", *names, *(f"{name}_weights" for name in names)}


def _results(stream: Stream) -> list[Result]:
    """Read a stream to its end, and return its results in the order of inputs, then samples."""
    with stream:
        results = [event.result for event in stream if event.result]
    return sorted(results, key=lambda result: (result.index, result.sample))


def _with_progress(events: Iterator[Event], total: int, progress: Callable[[int, int], object]) -> Iterator[Event]:
    """Pass events on, and call `progress` at the start and after each finished output."""
    done = 0
    progress(done, total)
    for event in events:
        if event.result:
            done += 1
            progress(done, total)
        yield event
