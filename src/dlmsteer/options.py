"""One typed record of options for each task, and `resolve`, which lays them over a model's preset.

Python's keywords, the flags, the server and recipes all make these records, so each option is checked in one place.
"""

import json
import math
import os
import re
import tomllib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self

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
    Record,
    Texts,
    Values,
)
from dlmsteer.errors import InputError, listing
from dlmsteer.io.disk import read_text
from dlmsteer.names import fold

LIKE = "like:"  # the name in like:FILE[@STRENGTH], whose file stands in the place of a class
MAX_SCHEMA_CHARACTERS = 100_000


class Spec(NamedTuple):
    """A parsed NAME=CLASS[@STRENGTH] string, as --steer and --guide take."""

    name: str
    label: str
    strength: float | None  # None: automatic
    away: bool  # whether it says -auto. A number has its own sign

    @property
    def source(self) -> str:
        """The attribute, file or folder that it names, without "guide:" or "prompt:"."""
        return re.sub(r"(?i)^(guide|prompt):", "", self.name)

    def applied(self, steering: Any) -> Any:
        """Return a `Steering` with this spec's strength and direction."""
        if self.strength is None:
            return -steering if self.away else steering
        return steering.at(self.strength)


def parse_spec(text: str, *, paths: bool = True) -> Spec:
    """Parse NAME=CLASS[@STRENGTH] or like:FILE[@STRENGTH]. Without `paths`, this never looks at the disk."""
    if paths and text.lower().startswith(LIKE):
        name = LIKE
        file = text[len(LIKE) :]
        has_strength = "@" in file and not os.path.isfile(file)  # noqa: PTH113 (never raises)
        label, at_sign, strength = file.rpartition("@") if has_strength else (file, "", "")
    else:
        # Both a path and a class may hold "=", so the name is the longest prefix that exists on disk.
        cuts = [index for index, character in enumerate(text) if character == "="] or [0]
        cut = max((index for index in cuts if paths and os.path.exists(text[:index])), default=cuts[0])  # noqa: PTH110
        name = text[:cut].strip()
        label, at_sign, strength = text[cut + 1 :].partition("@")
    if not (name and label):
        raise InputError(f"Cannot read {text!r}. Write ATTRIBUTE=CLASS[@STRENGTH], such as {_suggest_specs(text)}.")
    return Spec(name, label, *parse_strength(strength if at_sign else "auto", text))


def parse_strength(strength: str, text: str) -> tuple[float | None, bool]:
    """Return a `Spec`'s last two fields, from what follows the @ in `text`."""
    if fold(strength) in ("auto", "-auto"):
        return None, strength.startswith("-")
    try:
        return float(strength), False
    except ValueError:
        raise InputError(f"The strength in {text!r} must be a number such as 0.5, or auto or -auto.") from None


def _suggest_specs(text: str) -> str:
    """List the built-in targets that match an incomplete spec, such as politeness=polite for "polite"."""
    word = fold(text.partition("@")[0].strip("="))
    specs = []
    for name in defaults.BUILTINS:
        labels = tomllib.loads((files("dlmsteer") / f"attributes/builtin/{name}.toml").read_text(encoding="utf-8"))
        specs += [f"{name}={label}" for label in labels if word in (name, fold(label))]
    return listing(specs) or "sentiment=positive@0.5"


class Schema(str):
    """A JSON Schema as one line of JSON."""

    model: type[BaseModel] | None = None  # the class that it came from, whose validators may ask for more


def schema_text(given: Any) -> Schema:
    """Return a file's, a mapping's or a pydantic class's schema as one line of JSON. A text may be the JSON itself."""
    if isinstance(given, Schema):
        return given
    model = given if isinstance(given, type) and issubclass(given, BaseModel) else None
    if model:
        given = model.model_json_schema()
    elif isinstance(given, str | os.PathLike):
        given = _read_schema(given)
    if not isinstance(given, Mapping):
        raise InputError(f"A schema is a JSON object, a file that holds one, or a pydantic class, not {given!r:.60}.")
    try:
        text = Schema(json.dumps(dict(given), ensure_ascii=False, allow_nan=False))
        text.encode()  # fails on a lone surrogate
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The schema is not JSON: {error}.") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"A schema may have at most {MAX_SCHEMA_CHARACTERS:,} characters.")
    text.model = model
    return text


def _read_schema(given: str | os.PathLike[str]) -> Any:
    """Parse JSON that is given inline, or as the name of a file."""
    is_inline = isinstance(given, str) and given.lstrip().startswith("{")
    if not (is_inline or os.path.isfile(given)):  # noqa: PTH113 (never raises)
        raise InputError(f"There is no schema file {os.fspath(given)!r:.200}.")
    try:
        return json.loads(str(given) if is_inline else read_text(Path(given)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"The schema{'' if is_inline else f' in {given}'} is not JSON: {error}.") from None


FILES = "Files"  # this and the next two are headings in --help-all
HARDWARE = "Hardware"
MORE = "More options"
TEXT_COLUMN = "The column of texts, if its name is not obvious."
SHEET = "The sheet of an .xlsx file. Default: the active one, unless another has the texts."

_MODES = ("auto", "edit", "paraphrase")
_FORMATS = ("markdown", "mdx", "html", "mail", "text")
_STEER = About(
    f"Repeatable. ATTRIBUTE is {', '.join(defaults.BUILTINS)} or a file from fit. "
    "A negative strength, or -auto, steers away. {COLUMN} as the class takes each row's from that column. "
    "like:FILE writes like the text in that file.",
    metavar="ATTRIBUTE=CLASS[@STRENGTH]",
)
_GUIDE = About("Repeatable. Any sequence classifier: a Hub name or a folder.", metavar="CLASSIFIER=LABEL[@STRENGTH]")
_COMPARED_ATTRIBUTE = About(
    f"Repeatable. Compare the classes of {', '.join(defaults.BUILTINS)} or a file from fit. "
    "ATTRIBUTE=CLASS adds only that class.",
    metavar="ATTRIBUTE[@STRENGTH]",
)
_COMPARED_GUIDE = About("Repeatable. Compare the labels of a sequence classifier.", metavar="CLASSIFIER[@STRENGTH]")
_PRESET = About("fast is approximate, best tries more texts, paper is as published.", choices=[*PRESETS])


class BaseOptions(Record):
    """The options of every call, whether it writes or only checks. One that is None counts as not given."""

    noun = "setting"
    task: ClassVar[str]
    everyday: ClassVar[tuple[str, ...]] = ()  # the settings that --help shows

    # A steering, a string or a list of them, or a function of an input's index and a sample's number that returns one.
    steer: Annotated[Any, _STEER] = None
    style: Annotated[str | None, About('A target in words, such as "a formal business letter".')] = None
    guide: Annotated[Texts, _GUIDE] = ()
    ban: Annotated[Texts, About("Repeatable. A word or phrase never to write, or a .txt of them.")] = ()
    preset: Annotated[str, _PRESET] = "default"
    seed: Annotated[int, About("The same seed gives the same result.", between=(0, math.inf))] = 0
    batch_size: Annotated[int | None, About("Texts computed at once. Default: by length.", HARDWARE, (1, 4096))] = None

    @model_validator(mode="before")
    @classmethod
    def _without_nones(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value is not None or name not in cls.model_fields}

    @property
    def given(self) -> dict[str, Any]:
        """The sampler's settings that the user chose."""
        return {name: getattr(self, name) for name in Config.model_fields if name in self.model_fields_set}

    @property
    def chosen_preset(self) -> Preset:
        return PRESETS[self.preset]

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Raise an error for the first of these options that was given, since it would be ignored."""
        for name in names:
            if name in self.model_fields_set and getattr(self, name) != ():
                raise InputError(f"{reason}, so it has no use for {name}. Drop it.")


class Options(BaseOptions, Config):
    """The options of every task that writes. A setting that is not given comes from the preset."""

    samples: Annotated[int, About("Outputs for each input.", between=(1, 10_000))] = 1
    output: Annotated[Path | None, About("jsonl, csv, tsv, parquet or xlsx. A killed run resumes.")] = None
    overwrite: Annotated[bool, About("Replace the output instead of resuming it.")] = False
    text_column: Annotated[str | None, About(TEXT_COLUMN)] = None
    sheet: Annotated[str | None, About(SHEET, FILES)] = None
    template: Annotated[str | None, About("Builds each input from a row, as in 'Continue: {text:50w}'.", FILES)] = None
    trace: Annotated[bool, About("Give JSON that lists each step's tokens.", FILES)] = False
    workers: Annotated[int | None, About("Share --input among so many Ray workers.", HARDWARE, (1, 10_000))] = None
    ray_address: Annotated[str | None, About("The cluster for --workers. Default: this machine.", HARDWARE)] = None
    progress: Callable[[int, int], object] | None = None  # takes the outputs done, and their total

    @model_validator(mode="after")
    def _has_workers_for_its_cluster(self) -> Self:
        if self.ray_address and self.workers is None:
            raise InputError("Say how many models the cluster should run, with --workers.")
        return self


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
        About("The judge under --checked: diffusion (the default), a chat model, or NAME@URL.", MORE),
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


class CheckOptions(BaseOptions):
    task = "check"

    keep: Annotated[Texts, About("Repeatable. Protect a word, a regular expression, or each line of a .txt.")] = ()
    describe: Annotated[str | None, About("Words for the style of --steer, in place of its class's name.", MORE)] = None
    examples: Annotated[Any, About("A table of up to 8 rewrites, with columns before and after.", metavar="FILE")] = ()
    flip: Annotated[bool | None, About("Let opinions be reversed. Default: only for positive/negative.", MORE)] = None
    drafter: Annotated[
        str | None,
        About("diffusion, a chat model or NAME@URL. Default: --model if it chats, else what suits the style."),
    ] = None
    reader: Annotated[str | None, About("The judge: diffusion (the default), a chat model, NAME@URL or none.")] = None
    verifier: Annotated[str | None, About("An entailment model that also looks for contradictions.", MORE)] = None
    format: Annotated[
        str | None, About("How to read the texts. Default: by suffix, or else as a comment.", MORE, None, _FORMATS)
    ] = None
    key_env: Annotated[str | None, About("The variable that holds the API key for NAME@URL.", MORE)] = None
    # Each takes the sources and the texts, and gives each text its probability of passing, alone or with a reason.
    checks: Annotated[Sequence[Callable[..., Any]], BeforeValidator(lambda fn: [fn] if callable(fn) else fn)] = ()


class RewriteOptions(CheckOptions, Options):
    task = "rewrite"

    mode: Annotated[str, About("edit only swaps words, and paraphrase checks nothing.", choices=_MODES)] = "auto"


class CompareOptions(BaseOptions, Config):
    """In a comparison, each class that `steer`, `guide` or `style` stands for gets a text of its own."""

    task = "compare"
    everyday = ("temperature",)

    steer: Annotated[Any, _COMPARED_ATTRIBUTE] = None
    guide: Annotated[Texts, BeforeValidator(lambda it: str(it) if isinstance(it, Path) else it), _COMPARED_GUIDE] = ()


TASK_OPTIONS = {record.task: record for record in (GenerateOptions, RewriteOptions, InfillOptions)}


class Traits(Protocol):
    """What `resolve` needs to know of a model."""

    process: str
    can_cache: bool
    block: int | None  # the block size of a block-causal model, and 1 for a causal one

    @property
    def presets(self) -> FamilyPresets: ...


def resolve(options: Options, model: Traits, task_defaults: Values | None = None) -> Config:
    """Return the settings that run: the model's preset, then the task's defaults, then what the user gave."""
    given = options.given
    process = "simplex" if model.process == "masked" and options.simplex else model.process
    if process == model.process:  # and else a masked model is to run as a simplex denoiser
        values = _preset_values(options.chosen_preset, model, task_defaults or {})
    else:
        values = _simplex_values(options.chosen_preset, model.presets)
    _refuse_ignored_settings(options, model, process)
    if model.block:
        values["cache"] = model.can_cache  # the KV cache is exact under block-causal attention
    if "lookahead" in given:  # which asks for a canvas that grows
        values.pop("whole_canvas", None)
    if process == "masked" and given.keys() & REVISION:
        values |= REVISION
    values["temperature"] = choose_temperature(options, values.get("temperature", Config.default("temperature")))
    preset_length = values.get("max_new_tokens", Config.default("max_new_tokens"))
    values["max_new_tokens"] = max(preset_length, options.min_new_tokens)
    if options.sentences:
        values["max_new_tokens"] = min(MAX_NEW_TOKENS, options.min_new_tokens + SENTENCE_TOKENS * options.sentences)
    config = Config(**values | given)
    if options.refresh and not config.cache:
        raise InputError("refresh says how much of the cache to recompute, so it needs --cache.")
    if options.refresh_ahead is not None and not (config.cache and config.refresh):
        raise InputError("refresh_ahead limits what --refresh recomputes, so it needs --cache and --refresh.")
    if config.cache and not model.can_cache:
        raise InputError("This model does not support the cache. Use --no-cache.")
    return config


def choose_temperature(options: Options, preset_temperature: float, steering_limit: float | None = None) -> float:
    """Return the user's temperature, or else the preset's, raised for several samples and capped by the steering."""
    if "temperature" in options.given:
        return options.temperature
    temperature = max(preset_temperature, VARIED_TEMPERATURE) if options.samples > 1 else preset_temperature
    return min(temperature, steering_limit or math.inf)


def _refuse_ignored_settings(options: Options, model: Traits, process: str) -> None:
    """Refuse each setting that has no effect on this model under this diffusion process."""
    asked = [name for name in options.given if name != "simplex" or options.simplex]  # --no-simplex asks for nothing
    if process != model.process:
        options.refuse(("self_condition", "tta_details"), "This model was not trained as a simplex denoiser")
    for_other_processes = [name for name in asked if process not in Config.about(name).processes]
    options.refuse(for_other_processes, f"This model uses the {process} process")
    if model.block:
        bidirectional = ["block_size", "lookahead", "whole_canvas", "refresh", "refresh_ahead", *REVISION]
        parallel = ["steps", "order", "mask_window", "threshold", "eos_last"] if model.block == 1 else []
        unit = "one token" if model.block == 1 else f"a block of {model.block} tokens"
        options.refuse(bidirectional + parallel, f"This model writes {unit} at a time and never looks ahead")
    timing = [name for name in asked if Config.about(name).section == TIMING]
    if process == "masked" and timing and not options.given.keys() & REVISION:
        raise InputError(f"{min(timing)} acts on revision, which a masked model does only with --allocation.")


def _preset_values(preset: Preset, model: Traits, task_defaults: Values) -> dict[str, Any]:
    """Return what a preset changes for this model. A task changes nothing in the papers' settings."""
    if preset.published:
        return dict(PAPER[model.process])
    values = {**model.presets.default, **(model.presets.fast if preset.approximate else {})}
    if not model.can_cache:
        values.pop("cache", None)
    return {**values, **task_defaults}


def _simplex_values(preset: Preset, family: FamilyPresets) -> dict[str, Any]:
    """Return what a preset changes for a masked LM that runs as a simplex denoiser."""
    if family.simplex is None:
        raise InputError("simplex needs a masked language model with no chat template, as FacebookAI/roberta-base is.")
    if preset.published:
        return {**TTA, **family.simplex}
    return {**SIMPLEX, **family.simplex, "max_new_tokens": family.default["max_new_tokens"], "int8": preset.approximate}
