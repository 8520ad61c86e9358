"""From a call's rows and keywords to its requests, each with its own steering."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import combinations, product

import numpy as np

from dlmsteer.errors import InputError, warn
from dlmsteer.io.tables import cell_text
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose
from dlmsteer.options.specs import Spec, parse_spec
from dlmsteer.options.tasks import CheckOptions, GenerateOptions, Options
from dlmsteer.steering.attribute import Attribute, find_fitted, resolve_steering, steer_items
from dlmsteer.steering.base import Steering
from dlmsteer.steering.baselines import described
from dlmsteer.steering.bias import TokenBias
from dlmsteer.steering.constraints import WordBan, word_bans, word_inclusions
from dlmsteer.steering.grammars.structure import structures
from dlmsteer.steering.guidance import Guides
from dlmsteer.steering.ilrr import LikeText
from dlmsteer.tasks.results import Request
from dlmsteer.tasks.runs.inputs import Input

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
