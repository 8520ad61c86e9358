"""A model, and the ways of writing with it."""

import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dlmsteer import defaults
from dlmsteer.api.results import Stream
from dlmsteer.config import Config, Name, Texts, listed, takes
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.scheduler import Scheduler
from dlmsteer.errors import InputError, check_number, warn
from dlmsteer.integrations.own_loop import AnyLoopRunner, check_own_loop
from dlmsteer.io.tables import cell_text, in_sheet
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families.rewriter import Rewriter
from dlmsteer.models.loading import load_backbone, load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose, parse_endpoint
from dlmsteer.options import (
    TASK_OPTIONS,
    CheckOptions,
    GenerateOptions,
    InfillOptions,
    Options,
    RewriteOptions,
    Spec,
    parse_spec,
)
from dlmsteer.steering.attribute import Attribute, find_fitted, resolve_steering, steer_items
from dlmsteer.steering.base import Steering
from dlmsteer.steering.baselines import described
from dlmsteer.steering.bias import TokenBias
from dlmsteer.steering.constraints import WordBan, structures, word_bans, word_inclusions
from dlmsteer.steering.guidance import Guides
from dlmsteer.steering.ilrr import LikeText
from dlmsteer.tasks.base import Checked, Event, Request, Result, Task
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.infilling import Infilling
from dlmsteer.tasks.rewrite.checking import Checker
from dlmsteer.tasks.rewrite.task import rewriting
from dlmsteer.tasks.runs.file_run import FileRun, check_output, run_rows
from dlmsteer.tasks.runs.inputs import Input, Inputs, read_inputs, read_pairs
from dlmsteer.tasks.runs.journal import Identity
from dlmsteer.tasks.runs.workers import Workers, connected
from dlmsteer.tasks.screening import generating

# From a call's rows and keywords to its requests, each with its own steering.

_COLUMN = re.compile(r"\{([^{}]+)\}")


def make_requests(rows: Sequence[Input], options: Options, vocabulary: Vocabulary, guides: Guides) -> list[Request]:
    """Equal strings become one steering, so that their rows are steered as a batch."""
    resolve = partial(resolve_steering, vocabulary=vocabulary, known={}, exact=options.chosen_preset.published)
    steer, include = options.steer, options.include if isinstance(options, GenerateOptions) else ()
    items = [] if callable(steer) else steer_items(steer)
    open_specs = [each for each in items if isinstance(each, str) and _COLUMN.fullmatch(parse_spec(each).label)]
    by_column = [_ColumnTarget(parse_spec(each), vocabulary) for each in open_specs]
    same = resolve([each for each in items if each not in open_specs])
    _warn_if_opposed(same)
    same += () if options.style is None else (described(options.style),)
    same += guides.resolve(options.guide) + word_bans(options.ban)
    for ban, word in product((each for each in same if isinstance(each, WordBan)), include):
        if ban.pattern.search(word):
            raise InputError(f"{word!r} cannot be both included and banned. Drop one of the two.")
    same += word_inclusions(include)
    same += structures(options.schema, options.regex) if isinstance(options, GenerateOptions) else ()
    requests = []
    for (index, row), sample in product(enumerate(rows), range(options.samples)):
        own = resolve(steer(index, sample) if callable(steer) else [each.of(row, index) for each in by_column])
        requests.append(Request(row.text, own + same, options.seed, index, sample, history=row.history))
    if isinstance(options, CheckOptions) and any(isinstance(s, LikeText) for each in requests for s in each.steering):
        raise InputError(
            f"like:FILE is for generate and infill. Give {options.task} a --style in words, or --examples."
        )
    return requests


class _ColumnTarget:
    """The steering of "sentiment={label}". A cell only ever names a class: it is never read as a file or a strength."""

    def __init__(self, spec: Spec, vocabulary: Vocabulary) -> None:
        self._column, attribute = spec.label[1:-1], Attribute(find_fitted(spec.name, lambda: vocabulary))
        self._steering = {label: spec.applied(attribute[label]) for label in attribute.classes}

    def of(self, row: Input, index: int) -> Steering:
        if not row.columns:
            raise InputError(
                f"{{{self._column}}} takes each target from a column, so the input must be a table with it."
            )
        cell = cell_text(row.columns[choose(self._column, row.columns, "column")])
        try:
            return self._steering[choose(cell, self._steering, "class")]
        except InputError as error:
            raise InputError(f"Row {index + 1:,}, column {self._column}: {error}") from None


def _warn_if_opposed(steering: Sequence[Steering]) -> None:
    for first, second in combinations([each for each in steering if isinstance(each, TokenBias)], 2):
        if first.table.classes != second.table.classes or not np.array_equal(first.table.scores, second.table.scores):
            continue
        if first.signed(1) * second.signed(1) * float(first.scores @ second.scores) < 0:
            warn(f"Steering toward {first.target} and toward {second.target} cancels out. Choose one.")


C = TypeVar("C", bound=CheckOptions)

_TASKS: Mapping[str, Callable[..., Task]] = {"generate": generating, "rewrite": rewriting, "infill": Infilling}
_ONLY_FOR_WRITING = (*Config.model_fields, "samples", "output", "template", "text_column", "sheet", "trace", "workers")
_MAX_EXAMPLES = 8


class Model:
    """A model, from `load`. Any number of threads may call it at once, and their work then shares its steps."""

    def __init__(self, name: str, hardware: Mapping[str, Any]) -> None:
        self._vocabulary, self._hardware = load_vocabulary(name, to_write=True), hardware
        self._scheduler, self._guides = Scheduler(), Guides()
        self._helpers = Helpers(hardware["device"], hardware["dtype"])
        self._loaded: Backbone | None = None
        self._loading = threading.Lock()

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process, such as a Ray worker, loads the weights for itself."""
        return Model, (self.name, self._hardware)

    @property
    def name(self) -> str:
        return self._vocabulary.name

    @property
    def can_chat(self) -> bool:
        """Whether it has a chat template."""
        return self._vocabulary.has_chat_template

    @property
    def digest(self) -> str:
        """A short hash of its weights, config and tokenizer."""
        return self._backbone.digest

    @takes(GenerateOptions)
    def generate(self, prompts: Inputs, **keywords: Any) -> list[Result]:
        """Continue each prompt, or answer it if the model has a chat template.

        A prompt is a string, a list of chat messages or a row. A data frame or a `Path` stands for its rows.
        `steer` takes `attribute["class"]`, a string such as "sentiment=positive@0.5", or a list of them.
        `guide` takes a classifier and its label, as in "my-classifier=positive", or a list of them.
        The output contains each word of `include`, or its row fails.
        It is JSON that follows `schema` (a file, a dict or a pydantic class), or it matches `regex`, or its row fails.
        `preset="best"` searches for the text that a `critic` model, the steering and your `scorer` rate highest.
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
        the chat model that writes, the `reader` the one that judges, and the `verifier` an entailment model.
        `checks` are your own: each takes lists of sources and texts, and returns a probability for each.
        """
        return _results(self.stream(texts, task="rewrite", **keywords))

    @takes(CheckOptions)
    def check(
        self, texts: Texts, *, sources: Texts | None = None, threshold: float | None = None, **keywords: Any
    ) -> list[Checked]:
        """Judge texts as `rewrite` judges its own. With `sources`, each is taken as a rewrite of its source.

        What is less likely to be fine than `threshold` is a finding.
        """
        if threshold is not None:
            check_number("threshold", threshold, 0, 1)
        options, texts = _with_examples(CheckOptions(**keywords)), listed(texts)
        options.refuse(_ONLY_FOR_WRITING, "check writes nothing")
        if sources is not None and len(sources := listed(sources)) != len(texts):
            raise InputError(f"Give one source for each text. There are {len(sources):,} and {len(texts):,}.")
        requests = make_requests([Input(text, {}) for text in texts], options, self._vocabulary, self._guides)
        runner_of = partial(Runner, scheduler=self._scheduler, batch_size=options.batch_size)
        reads_itself = self.can_chat and not (options.drafter or options.reader or isinstance(self._backbone, Rewriter))
        own = runner_of(self._backbone.packed) if reads_itself else None
        return Checker(own, runner_of, self._vocabulary, options, self._helpers).check(requests, sources, threshold)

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
        """As `stream`, for a caller that has checked its options already."""
        options = _with_examples(options) if isinstance(options, CheckOptions) else options
        if output := options.output:
            check_output(output)
            if isinstance(inputs, os.PathLike) and output.resolve() == Path(inputs).resolve():
                raise InputError("The output would replace the input. Choose another --output.")
        rows = read_inputs(in_sheet(inputs, options.sheet), self._vocabulary, options.text_column, options.template)
        if not isinstance(options, GenerateOptions) and any(row.history for row in rows):
            raise InputError(f"Only generate takes a conversation. Give {options.task} its texts as strings.")
        requests = make_requests(rows, options, self._vocabulary, self._guides)
        make = partial(self._task, options.replace(steer=None, progress=None))  # workers get this
        local = make() if options.workers is None else None

        def identify(task: Task | Workers) -> Identity:
            left_alone = _left_to_defaults(options, self._hardware["dtype"])
            return Identity.of(task.identity(), left_alone, requests, [row.columns for row in rows])

        def events() -> Generator[Event, None, None]:
            with ExitStack() as stack:
                if local is None:
                    stack.enter_context(connected(options.ray_address, options.workers or 0))
                worker = local or Workers(make, options.workers or 0, use_gpus=self._hardware["device"] != "cpu")
                if output is None:
                    found = run_rows(worker, requests, rows)
                else:
                    found = FileRun(worker, requests, rows, identify(worker), output, options.overwrite).events()
                yield from _counted(found, len(requests), options.progress) if options.progress else found

        return Stream(
            events(),
            cancel=local.runner.cancel if local else lambda: None,
            fingerprint=lambda: identify(local or make()).fingerprint,
        )

    @property
    def _backbone(self) -> Backbone:
        with self._loading:
            self._loaded = self._loaded or load_backbone(self._vocabulary, **self._hardware)
            return self._loaded

    def _task(self, options: Options) -> Task:
        runner = AnyLoopRunner(self._backbone, self._scheduler, options.batch_size, options.trace)
        if runner.backbone.has_own_loop:
            check_own_loop(self.name, options)
        return _TASKS[options.task](runner, options, self._helpers)


def load(
    model: Name = defaults.MODEL,
    *,
    device: str | None = None,
    dtype: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    compile: bool = False,
    lazy: bool = False,
) -> Model:
    """Load a diffusion model, a masked or causal LM, or a trained denoiser from the Hub or a folder.

    With `lazy`, the weights load when they are first needed, so that a call's mistakes show before that wait.
    NAME@URL is a model behind an OpenAI-compatible endpoint, which can only generate.
    """
    hardware = {"device": device, "dtype": dtype, "device_map": device_map, "compile": compile}
    if parse_endpoint(os.fspath(model)):
        from dlmsteer.api.remote import RemoteModel  # which is a Model

        return RemoteModel(os.fspath(model), hardware)
    loaded = Model(os.fspath(model), hardware)
    if not lazy:
        _ = loaded._backbone.module
    return loaded


def _with_examples(options: C) -> C:
    if len(pairs := tuple(read_pairs(options.examples))) > _MAX_EXAMPLES:
        raise InputError(f"Give at most {_MAX_EXAMPLES} examples. A few short ones work best.")
    return options.replace(examples=pairs)


def _left_to_defaults(options: Options, dtype: str | None) -> set[str]:
    """Name the parts of a run's identity that the user did not choose, and that a release may therefore change."""
    chosen = {name: getattr(options, name) for name in options.model_fields_set} | {"dtype": dtype}
    tunable = ["dtype", "mode", "critic", "drafter", "reader", "verifier"]
    tunable += [] if options.chosen_preset.published else Config.model_fields
    names = {name for name in tunable if chosen.get(name) in (None, "auto")}
    return {"runs_on", *names, *(f"{name}_weights" for name in names)}


def _results(stream: Stream) -> list[Result]:
    results = []
    with stream:
        for event in stream:
            if event.result:
                results.append(event.result)
    return sorted(results, key=lambda result: (result.index, result.sample))


def _counted(events: Iterator[Event], total: int, progress: Callable[[int, int], object]) -> Iterator[Event]:
    progress(done := 0, total)
    for event in events:
        if event.result:
            progress(done := done + 1, total)
        yield event
