"""Options that several commands share, in groups."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, is_dataclass, make_dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Option

import dlmsteer
from dlmsteer import defaults
from dlmsteer.config.resolving import SETTINGS, Setting
from dlmsteer.files.disk import read_text
from dlmsteer.text.words import literal

if TYPE_CHECKING:
    from dlmsteer.attributes.corpus import Example

_FILES, _HARDWARE = "Files", "Hardware"  # headings in --help
_TEXT_COLUMN = "The column of texts, if its name is not obvious."
_SHEET = "The sheet of an .xlsx file. Default: the visible one with the best header."
_DEVICE = "cpu, cuda, cuda:N or mps. Default: the best available."

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
BatchSize = Annotated[
    int | None, Option(help="Texts computed at once. Default: by their length.", rich_help_panel=_HARDWARE)
]
Preset = Annotated[
    str, Option(help="default, fast (approximate), best (slower, and reads better), or paper (as published).")
]
Critic = Annotated[
    str | None,
    Option(
        help=f"The causal model that rates how a text reads under --preset best, or none. Default: {defaults.CRITIC}."
    ),
]
Drafter = Annotated[
    str | None,
    Option(help=f"The chat model that paraphrases, or none. Default: --model if it chats, else {defaults.DRAFTER}."),
]
Verifier = Annotated[
    str | None,
    Option(help=f"The entailment model that checks a rewrite's claims, or none. Default: {defaults.VERIFIER}."),
]
TextColumn = Annotated[str | None, Option(help=_TEXT_COLUMN)]
LabelColumn = Annotated[str | None, Option(help="The column of labels, if its name is not obvious.")]
SheetName = Annotated[str | None, Option(help=_SHEET)]
Bins = Annotated[str | None, Option(help="Cuts a numeric label, as in negative,2.5,_,3.5,positive.")]
Device = Annotated[str | None, Option(help=_DEVICE)]


def phrases(item: str) -> list[str]:
    """Expand the name of a .txt file into its lines."""
    if not item.lower().endswith(".txt"):
        return [item]
    return [line.strip() for line in read_text(Path(item)).splitlines() if line.strip()]


def patterns(items: list[str] | None) -> list[str]:
    """Each item is a regular expression, or a .txt file of literal phrases."""
    return [item if phrases(item) == [item] else literal(phrases(item)) for item in items or [] if phrases(item)]


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take dataclasses of options: their fields become its flags."""
    own = inspect.signature(command).parameters
    groups = {
        name: p.annotation for name, p in own.items() if isinstance(p.annotation, type) and is_dataclass(p.annotation)
    }
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        built = {name: group(**{flag: values.pop(flag) for flag in flags[name]}) for name, group in groups.items()}
        command(**values, **built)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for name in own for p in flags.get(name, {name: own[name]}).values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


@dataclass
class CorpusOptions:
    corpus: Annotated[Path, Argument(help="Labelled texts: a table, or a folder per class.")]
    text_column: TextColumn = None
    label_column: LabelColumn = None
    group_column: Annotated[str | None, Option(help="Rows that share this column's value belong together.")] = None
    bins: Bins = None
    sheet: SheetName = None

    def read(self, *, labelled: bool = True) -> "Iterator[Example]":
        from dlmsteer.attributes.corpus import read_corpus
        from dlmsteer.files.tables import in_sheet

        options = asdict(self)
        return read_corpus(in_sheet(options.pop("corpus"), options.pop("sheet")), **options, labelled=labelled)


@dataclass
class ModelOptions:
    model: Annotated[
        str, Option(help="A diffusion model such as LLaDA or Dream, a masked or causal LM, or a folder from train.")
    ] = defaults.MODEL
    device: Annotated[str | None, Option(help=_DEVICE, rich_help_panel=_HARDWARE)] = None
    dtype: Annotated[
        str | None,
        Option(help="float32, bfloat16, float16, int8 or int4. Default: by hardware.", rich_help_panel=_HARDWARE),
    ] = None
    device_map: Annotated[
        str | None, Option(help="'auto' spreads the model over all GPUs.", rich_help_panel=_HARDWARE)
    ] = None
    compile: Annotated[
        bool, Option("--compile", help="Apply torch.compile to the feed-forward blocks.", rich_help_panel=_HARDWARE)
    ] = False

    def load(self) -> "dlmsteer.Model":
        """The weights load when they are first needed, so that mistakes show before that wait."""
        _import_libraries()
        return dlmsteer.load(**asdict(self), lazy=True)


@dataclass
class RunOptions:
    steer: Annotated[
        list[str] | None,
        Option(
            metavar="ATTRIBUTE=CLASS[@STRENGTH]",
            help="Repeatable. ATTRIBUTE is reading-level, politeness, toxicity, sentiment or a file from fit. "
            "A negative strength, or -auto, steers away. {COLUMN} as the class takes each row's from that column.",
        ),
    ] = None
    guide: Annotated[
        list[str] | None,
        Option(
            metavar="CLASSIFIER=LABEL[@STRENGTH]", help="Repeatable. Any sequence classifier: a Hub name or a folder."
        ),
    ] = None
    ban: Annotated[list[str] | None, Option(help="Repeatable. A word or phrase never to write, or a .txt of them.")] = (
        None
    )
    preset: Preset = "default"
    samples: Annotated[int, Option(help="Outputs for each input.")] = 1
    seed: Seed = 0
    show: Annotated[bool, Option("--show", help="Watch the text unmask.")] = False
    explain: Annotated[
        bool, Option("--explain", help="List the tokens that the bias favoured, or a rewrite's candidates.")
    ] = False
    input: Annotated[
        Path | None, Option(help="A .txt with one text a line, or any table that fit reads.", rich_help_panel=_FILES)
    ] = None
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", help="jsonl, csv, tsv, parquet or xlsx. A killed run resumes.", rich_help_panel=_FILES
        ),
    ] = None
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the output instead of resuming it.", rich_help_panel=_FILES)
    ] = False
    text_column: Annotated[str | None, Option(help=_TEXT_COLUMN, rich_help_panel=_FILES)] = None
    sheet: Annotated[str | None, Option(help=_SHEET, rich_help_panel=_FILES)] = None
    trace: Annotated[
        bool, Option("--trace", help="Give JSON that lists each step's tokens.", rich_help_panel=_FILES)
    ] = False
    batch_size: BatchSize = None
    workers: Annotated[
        int | None,
        Option(help="Share --input among so many Ray workers, each with a model.", rich_help_panel=_HARDWARE),
    ] = None
    ray_address: Annotated[
        str | None, Option(help="The cluster for --workers. Default: this machine.", rich_help_panel=_HARDWARE)
    ] = None


def _flag(name: str, setting: Setting) -> tuple[str, Any, None]:
    rules = setting.rules
    kind: Any = (*get_args(setting.field.type), setting.field.type)[0]  # of a union, its first member
    text = f"{rules.help} One of: {', '.join(rules.choices)}." if rules.choices else rules.help
    return name, Annotated[kind | None, Option(help=text, rich_help_panel=setting.group.title)], None


# A flag for each setting. None leaves the choice to the preset.
SettingOptions: Any = make_dataclass("SettingOptions", [_flag(*each) for each in SETTINGS.items()])


def _import_libraries() -> None:
    """torch and transformers make a million objects that stay. Searching them for garbage would take two seconds."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module("dlmsteer.api")
        gc.freeze()
        gc.enable()
