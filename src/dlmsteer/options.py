"""The NAME=CLASS[@STRENGTH] strings of --steer and --guide."""

import json
import math
import os
import re
import tomllib
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, model_validator

from dlmsteer import defaults
from dlmsteer.config import (
    MAX_NEW_TOKENS,
    PAPER,
    PRESETS,
    REVISION,
    SENTENCE_TOKENS,
    SIMPLEX,
    TIMING,
    TTA,
    VARIED_TEMPERATURE,
    About,
    Config,
    FamilyPresets,
    Preset,
    Texts,
    Values,
)
from dlmsteer.defaults import BUILTINS
from dlmsteer.errors import InputError, listing
from dlmsteer.io.disk import read_text
from dlmsteer.names import fold


class _Adjustable(Protocol):
    def at(self, strength: float) -> Self: ...

    def __neg__(self) -> Self: ...


T = TypeVar("T", bound=_Adjustable)
LIKE = "like:"  # the name in like:FILE[@STRENGTH], whose file stands in the place of a class


class Spec(NamedTuple):
    name: str
    label: str
    strength: float | None  # None: automatic
    away: bool  # for an automatic strength; a number has its own sign

    @property
    def source(self) -> str:
        """The attribute, file or folder that it names, with no method before it."""
        return re.sub(r"(?i)^(guide|prompt):", "", self.name)

    def applied(self, steering: T) -> T:
        if self.strength is None:
            return -steering if self.away else steering
        return steering.at(self.strength)


def parse_spec(text: str, *, paths: bool = True) -> Spec:
    """Both a path and a class may hold "=", so the name is the longest start that exists, if it may be a path."""
    cuts = [i for i, character in enumerate(text) if character == "="] or [0]
    cut = max((i for i in cuts if paths and os.path.exists(text[:i])), default=cuts[0])  # noqa: PTH110 (never raises)
    name, (label, at, strength) = text[:cut].strip(), text[cut + 1 :].partition("@")
    if paths and text.lower().startswith(LIKE):
        name, file = LIKE, text[len(LIKE) :]
        label, at, strength = (file, "", "") if "@" not in file or os.path.isfile(file) else file.rpartition("@")  # noqa: PTH113
    if not (name and label):
        raise InputError(f"Cannot read {text!r}. Write ATTRIBUTE=CLASS[@STRENGTH], such as {_examples(text)}.")
    if not at or fold(strength) in ("auto", "-auto"):
        return Spec(name, label, None, strength.startswith("-"))
    try:
        return Spec(name, label, float(strength), False)
    except ValueError:
        raise InputError(f"The strength in {text!r} must be a number such as 0.5, or auto or -auto.") from None


def _examples(text: str) -> str:
    """List the built-in targets whose attribute or class is the half that `text` gives."""
    half = fold(text.partition("@")[0].strip("="))
    found = []
    for name in BUILTINS:
        labels = tomllib.loads((files("dlmsteer") / f"styles/builtin/{name}.toml").read_text(encoding="utf-8"))
        found += [f"{name}={label}" for label in labels if half in (name, fold(label))]
    return listing(found) or "sentiment=positive@0.5"


# Reading what a user gives as `schema`.

MAX_SCHEMA_CHARACTERS = 100_000


class Schema(str):
    """A JSON Schema as one line of JSON."""

    model: type[BaseModel] | None = None  # the class that it came from, which may ask for more than it says


def schema_text(given: Any) -> Schema:
    """Return a file's, a mapping's or a pydantic class's schema as one line of JSON. A text may be the JSON itself."""
    if isinstance(given, Schema):
        return given
    model = given if isinstance(given, type) and issubclass(given, BaseModel) else None
    if model:
        given = model.model_json_schema()
    elif isinstance(given, str | os.PathLike):
        given = _read(given)
    if not isinstance(given, Mapping):
        raise InputError(f"A schema is a JSON object, a file that holds one, or a pydantic class, not {given!r:.60}.")
    try:
        text = Schema(json.dumps(dict(given), ensure_ascii=False, allow_nan=False))
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The schema is not JSON: {error}.") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"A schema may have at most {MAX_SCHEMA_CHARACTERS:,} characters.")
    text.model = model
    return text


def _read(given: str | os.PathLike[str]) -> Any:
    is_inline = isinstance(given, str) and given.lstrip().startswith("{")
    if not (is_inline or os.path.isfile(given)):  # noqa: PTH113 (never raises)
        raise InputError(f"There is no schema file {os.fspath(given)!r:.200}.")
    try:
        return json.loads(str(given) if is_inline else read_text(Path(given)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"The schema{'' if is_inline else f' in {given}'} is not JSON: {error}.") from None


# One record of options for each task. Python's keywords, the flags, the server and recipes all make these.

FILES, HARDWARE, MORE = "Files", "Hardware", "More options"  # headings in --help-all
TEXT_COLUMN = "The column of texts, if its name is not obvious."
SHEET = "The sheet of an .xlsx file. Default: the active one, unless another has the texts."

_FORMATS = ("markdown", "mdx", "html", "mail", "text")
_STEER = About(
    f"Repeatable. ATTRIBUTE is {', '.join(defaults.BUILTINS)} or a file from fit. "
    "A negative strength, or -auto, steers away. {COLUMN} as the class takes each row's from that column. "
    "like:FILE writes like the text in that file.",
    metavar="ATTRIBUTE=CLASS[@STRENGTH]",
)
_GUIDE = About("Repeatable. Any sequence classifier: a Hub name or a folder.", metavar="CLASSIFIER=LABEL[@STRENGTH]")
_PRESET = About("fast is approximate, best tries more texts, paper is as published.", choices=[*PRESETS])


class Options(Config):
    """What every task takes. A setting that is left out, or is None, comes from the preset."""

    task: ClassVar[str]
    everyday: ClassVar[tuple[str, ...]] = ()  # the settings that --help shows

    # A steering, a string or a list of them, or a function of an input's index and a sample's number that returns one.
    steer: Annotated[Any, _STEER] = None
    style: Annotated[str | None, About('A target in words, such as "a formal business letter".')] = None
    guide: Annotated[Texts, _GUIDE] = ()
    ban: Annotated[Texts, About("Repeatable. A word or phrase never to write, or a .txt of them.")] = ()
    preset: Annotated[str, _PRESET] = "default"
    samples: Annotated[int, About("Outputs for each input.", between=(1, 10_000))] = 1
    seed: Annotated[int, About("The same seed gives the same result.", between=(0, math.inf))] = 0
    output: Annotated[Path | None, About("jsonl, csv, tsv, parquet or xlsx. A killed run resumes.")] = None
    overwrite: Annotated[bool, About("Replace the output instead of resuming it.")] = False
    text_column: Annotated[str | None, About(TEXT_COLUMN)] = None
    sheet: Annotated[str | None, About(SHEET, FILES)] = None
    template: Annotated[str | None, About("Builds each input from a row, as in 'Continue: {text:50w}'.", FILES)] = None
    trace: Annotated[bool, About("Give JSON that lists each step's tokens.", FILES)] = False
    batch_size: Annotated[int | None, About("Texts computed at once. Default: by length.", HARDWARE, (1, 4096))] = None
    workers: Annotated[int | None, About("Share --input among so many Ray workers.", HARDWARE, (1, 10_000))] = None
    ray_address: Annotated[str | None, About("The cluster for --workers. Default: this machine.", HARDWARE)] = None
    progress: Callable[[int, int], object] | None = None  # takes the outputs done, and their total

    @model_validator(mode="before")
    @classmethod
    def _without_nones(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value is not None or name not in cls.model_fields}

    @model_validator(mode="after")
    def _has_workers_for_its_cluster(self) -> Self:
        if self.ray_address and self.workers is None:
            raise InputError("Say how many models the cluster should run, with --workers.")
        return self

    @property
    def given(self) -> dict[str, Any]:
        """The settings that the user chose."""
        return {name: getattr(self, name) for name in Config.model_fields if name in self.model_fields_set}

    @property
    def chosen_preset(self) -> Preset:
        return PRESETS[self.preset]

    def refuse(self, names: tuple[str, ...], reason: str) -> None:
        """Refuse by name the first of these options that was given, since it would be ignored."""
        for name in names:
            if name in self.model_fields_set and getattr(self, name) != ():
                raise InputError(f"{reason}, so it has no use for {name}. Drop it.")


class SearchOptions(Options):
    critic: Annotated[
        str | None, About(f"The model that rates texts under --preset best, or none. Default: {defaults.CRITIC}.", MORE)
    ] = None
    scorer: Callable[[list[str]], Any] | None = None


# pydantic's records have a deprecated method of this name, which nothing here calls.
warnings.filterwarnings("ignore", 'Field name "schema" in "GenerateOptions"', UserWarning)


class GenerateOptions(SearchOptions):
    task = "generate"
    everyday = ("max_new_tokens", "sentences", "temperature")

    include: Annotated[Texts, About("Repeatable. A word or phrase that the output must have.")] = ()
    system: Annotated[str | None, About("A system message, for chat models.")] = None
    chat: Annotated[bool | None, About("Use the chat template. Default: if there is one.", MORE)] = None
    checked: Annotated[bool, About("Draw again until a reader model passes the text, and it repeats no other.")] = False
    reader: Annotated[
        str | None,
        About(f"The judge under --checked: a chat model, or NAME@URL. Default: {defaults.DRAFTER}.", MORE),
    ] = None
    key_env: Annotated[str | None, About("The variable that holds the API key for NAME@URL.", MORE)] = None
    # A file, a mapping or a pydantic class. The record holds its JSON.
    schema: Annotated[
        Any, BeforeValidator(schema_text), About("Write JSON that follows this JSON Schema.", metavar="FILE")
    ] = None
    regex: Annotated[str | None, About("Write text that matches this pattern whole.", metavar="PATTERN")] = None
    stop: Texts = ()
    logprobs: Annotated[int | None, About(between=(0, 20))] = None  # how many of the likeliest tokens come with each

    @property
    def is_structured(self) -> bool:
        return self.schema is not None or self.regex is not None

    @model_validator(mode="after")
    def _has_one_grammar(self) -> Self:
        if self.schema is not None and self.regex is not None:
            raise InputError("Give a schema or a regex, and not both. A schema's strings can have a pattern.")
        return self


class InfillOptions(SearchOptions):
    task = "infill"


class CheckOptions(Options):
    task = "check"

    keep: Annotated[Texts, About("Repeatable. Protect a word, a regular expression, or each line of a .txt.")] = ()
    describe: Annotated[str | None, About("Words for the style of --steer, in place of its class's name.", MORE)] = None
    examples: Annotated[Any, About("A table of up to 8 rewrites, with columns before and after.", metavar="FILE")] = ()
    flip: Annotated[bool | None, About("Let opinions be reversed. Default: only for positive/negative.", MORE)] = None
    drafter: Annotated[
        str | None,
        About(f"diffusion, a chat model, NAME@URL or none. Default: --model if it chats, else {defaults.DRAFTER}."),
    ] = None
    reader: Annotated[str | None, About(f"The chat model that judges, or none. Default: {defaults.DRAFTER}.")] = None
    verifier: Annotated[
        str | None, About(f"The entailment model that checks the meaning, or none. Default: {defaults.VERIFIER}.")
    ] = None
    format: Annotated[
        str | None, About("How to read the texts. Default: by suffix, or else as a comment.", MORE, None, _FORMATS)
    ] = None
    key_env: Annotated[str | None, About("The variable that holds the API key for NAME@URL.", MORE)] = None
    # Each takes the sources and the texts, and gives each text its probability of passing, alone or with a reason.
    checks: Annotated[
        Sequence[Callable[..., Any]], BeforeValidator(lambda each: [each] if callable(each) else each)
    ] = ()


class RewriteOptions(CheckOptions):
    task = "rewrite"

    mode: Annotated[
        str,
        About(
            "edit only changes words in place, and paraphrase checks nothing.", choices=("auto", "edit", "paraphrase")
        ),
    ] = "auto"


TASK_OPTIONS = {each.task: each for each in (GenerateOptions, RewriteOptions, InfillOptions)}


# From a task's options and a model's presets to the `Config` that runs.


class Traits(Protocol):
    """What presets need to know of a model."""

    process: str
    can_cache: bool
    block: int | None

    @property
    def presets(self) -> FamilyPresets: ...


def resolve(options: Options, model: Traits, task_defaults: Values | None = None) -> Config:
    """Lay the settings that were given over the model's preset, and refuse those that it would ignore."""
    given, process = options.given, model.process
    if process == "masked" and options.simplex:
        process, values = "simplex", _simplex_preset(options.chosen_preset, model.presets)
        options.refuse(("self_condition", "tta_details"), "This model was not trained as a simplex denoiser")
    else:
        values = _preset(options.chosen_preset, model, task_defaults or {})
    if options.samples > 1 and "temperature" in values:
        values["temperature"] = max(values["temperature"], VARIED_TEMPERATURE)
    asked = [name for name in given if name != "simplex" or options.simplex]  # switched off, it asks nothing
    unusable = tuple(name for name in asked if process not in Config.about(name).processes)
    options.refuse(unusable, f"This model uses the {process} process")
    if model.block:
        _refuse_two_way_settings(options, model.block)
        values["cache"] = model.can_cache  # it is exact
    if "lookahead" in given:  # which asks for blocks that grow
        values.pop("whole_canvas", None)
    if process == "masked":
        if given.keys() & REVISION:
            values |= REVISION
        elif idle := [name for name in asked if Config.about(name).section == TIMING]:
            raise InputError(f"{min(idle)} acts on revision, which a masked model does only with --allocation.")
    config = Config(**{**values, "max_new_tokens": _length(options, values), **given})
    if options.refresh and not config.cache:
        raise InputError("refresh says how much of the cache to recompute, so it needs --cache.")
    if options.refresh_ahead is not None and not (config.cache and config.refresh):
        raise InputError("refresh_ahead limits what --refresh recomputes, so it needs --cache and --refresh.")
    if config.cache and not model.can_cache:
        raise InputError("This model does not support the cache. Use --no-cache.")
    return config


def _refuse_two_way_settings(options: Options, block: int) -> None:
    unusable = ("block_size", "lookahead", "whole_canvas", "refresh", "refresh_ahead", *REVISION)
    if block == 1:
        unusable += ("steps", "order", "threshold", "eos_last")
    unit = "one token" if block == 1 else f"a block of {block} tokens"
    options.refuse(unusable, f"This model writes {unit} at a time and never looks ahead")


def _preset(preset: Preset, model: Traits, task_defaults: Values) -> dict[str, Any]:
    if preset.published:
        return dict(PAPER[model.process])
    values = {**model.presets.default, **(model.presets.fast if preset.approximate else {})}
    if not model.can_cache:
        values.pop("cache", None)
    return {**values, **task_defaults}


def _simplex_preset(preset: Preset, family: FamilyPresets) -> dict[str, Any]:
    if family.simplex is None:
        raise InputError(
            "simplex needs a masked language model with no chat template, such as FacebookAI/roberta-base."
        )
    if preset.published:
        return {**TTA, **family.simplex}
    own = {"max_new_tokens": family.default["max_new_tokens"], "int8": preset.approximate}
    return {**SIMPLEX, **family.simplex, **own}


def _length(options: Options, preset: Values) -> int:
    """The preset's length gives way to a number of sentences, and to a least length that is over it."""
    if options.sentences:
        return min(MAX_NEW_TOKENS, options.min_new_tokens + SENTENCE_TOKENS * options.sentences)
    return max(preset.get("max_new_tokens", Config.default("max_new_tokens")), options.min_new_tokens)
