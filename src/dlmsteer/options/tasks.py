"""One record of options for each task. Python's keywords, the flags, the server and recipes all make these."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from dlmsteer import defaults
from dlmsteer.errors import InputError
from dlmsteer.options.presets import PRESETS, Preset
from dlmsteer.options.records import About, Texts
from dlmsteer.options.schemas import schema_text
from dlmsteer.options.settings import Config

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
