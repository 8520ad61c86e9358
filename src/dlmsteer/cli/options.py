"""How functions become commands, and the groups of flags that several commands share."""

import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, is_dataclass, make_dataclass
from importlib import import_module
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Context, Exit, Option, Typer
from typer.core import TyperCommand

import dlmsteer
from dlmsteer import defaults
from dlmsteer.config import is_setting
from dlmsteer.io.disk import read_text
from dlmsteer.options import HARDWARE, SHEET, TEXT_COLUMN, BaseOptions
from dlmsteer.text.words import literal

if TYPE_CHECKING:
    from dlmsteer.io.corpus import Example

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
TextColumn = Annotated[str | None, Option(help=TEXT_COLUMN)]
SheetName = Annotated[str | None, Option(help=SHEET)]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. Default: the best available.")]

_FLAG_TYPES: dict[str, Any] = {"steer": list[str], "examples": Path, "schema": str}  # where Python takes more
_hardware = functools.partial(Option, rich_help_panel=HARDWARE)


def add_commands(app: Typer, *functions: Callable[..., None], **named: Callable[..., None]) -> None:
    """Add functions to `app` as commands, each under its own name or under its keyword."""
    for name, function in ({function.__name__: function for function in functions} | named).items():
        app.command(name.replace("_", "-"), cls=_TieredHelp)(_with_groups_expanded(function))


def _with_groups_expanded(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that each field of a parameter that is a dataclass becomes a flag. Add --help-all too."""
    groups: dict[str, Any] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(function).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)
    help_all = Annotated[bool, Option("--help-all", callback=_show_all, is_eager=True, help="Show every option.")]
    parameters.append(Parameter("help_all", Parameter.KEYWORD_ONLY, default=False, annotation=help_all))

    @functools.wraps(function)
    def command(help_all: bool, **values: Any) -> None:
        built = {}
        for name, group in groups.items():
            built[name] = group(**{flag: values.pop(flag) for flag in signature(group).parameters})
        function(**values, **built)

    keywords = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


class _TieredHelp(TyperCommand):
    """Shows an option that has a `rich_help_panel` only in --help-all, under that heading."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {"Arguments": [], "Options": []})
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            heading = getattr(parameter, "rich_help_panel", None)
            record = parameter.get_help_record(ctx)
            if record and (not heading or ctx.meta.get("all")):
                sections[heading or usual].append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


def _show_all(ctx: Context, wanted: bool) -> None:
    if wanted:
        ctx.meta["all"] = True
        print(ctx.get_help())
        raise Exit


def flags_of(record: type[BaseOptions], names: Iterable[str] | None = None) -> Any:
    """Return a dataclass with a flag for each of the record's fields that has help, or for those named.

    A flag is None unless it is typed, so that the record knows what the user chose.
    """
    ordered = sorted(names or record.model_fields, key=is_setting)
    return make_dataclass("Flags", [(name, _flag(record, name), None) for name in ordered if record.about(name).help])


def _flag(record: type[BaseOptions], name: str) -> Any:
    """Return the annotation that tells typer about one field of a record."""
    about = record.about(name)
    field = record.model_fields[name]
    kind: Any = (get_args(field.annotation) or [field.annotation])[0]  # the first type of a union
    if field.default == ():
        kind = list[str]
    spellings = ["--output", "-o"] if name == "output" else []
    if field.default is False and not is_setting(name):  # no preset turns it on, so it needs no --no- form
        spellings = [f"--{name.replace('_', '-')}"]
    text = f"{about.help} One of: {', '.join(about.choices)}." if about.choices else about.help
    if field.default and not is_setting(name):
        text += f" Default: {field.default}."
    section = None if name in record.everyday else about.section
    metavar = about.metavar or ("TEXT" if kind == list[str] else None)
    option = Option(*spellings, help=text, metavar=metavar, rich_help_panel=section)
    return Annotated[_FLAG_TYPES.get(name, kind) | None, option]


def keywords_of(flags: Any) -> dict[str, Any]:
    """Return the flags that were typed as the library's keywords, with the files of --ban and --keep read."""
    keywords = {name: value for name, value in vars(flags).items() if value is not None}
    if "ban" in keywords:
        keywords["ban"] = [phrase for item in flags.ban for phrase in _phrases(item)]
    if "keep" in keywords:
        keywords["keep"] = patterns(flags.keep)
    return keywords


def patterns(items: list[str] | None) -> list[str]:
    """Return a regular expression for each item, which is one already, or is a .txt file of literal phrases."""
    expanded = [(item, _phrases(item)) for item in items or []]
    return [item if phrases == [item] else literal(phrases) for item, phrases in expanded if phrases]


def _phrases(item: str) -> list[str]:
    """Return the lines of the file if `item` names a .txt file, and otherwise the item itself."""
    if not item.lower().endswith(".txt"):
        return [item]
    return [line.strip() for line in read_text(Path(item)).splitlines() if line.strip()]


@dataclass(kw_only=True)
class ColumnOptions:
    text_column: TextColumn = None
    label_column: Annotated[str | None, Option(help="The column of labels, if its name is not obvious.")] = None
    bins: Annotated[str | None, Option(help="Cuts a numeric label, as in negative,2.5,_,3.5,positive.")] = None
    sheet: SheetName = None


@dataclass
class CorpusOptions(ColumnOptions):
    corpus: Annotated[Path, Argument(help="Labelled texts: a table, or a folder per class.")]
    group_column: Annotated[str | None, Option(help="Rows that share this column's value belong together.")] = None

    def read(self, *, labelled: bool = True) -> "Iterator[Example]":
        from dlmsteer.io.corpus import read_corpus
        from dlmsteer.io.tables import in_sheet

        options = asdict(self)
        return read_corpus(in_sheet(options.pop("corpus"), options.pop("sheet")), **options, labelled=labelled)


@dataclass
class ModelOptions:
    model: Annotated[str, Option(help="A diffusion, masked or causal LM, or a folder from train.")] = defaults.MODEL
    device: Device = None
    dtype: Annotated[str | None, _hardware(help="float32, bfloat16, float16, int8, int4. Default: by device.")] = None
    device_map: Annotated[str | None, _hardware(help="'auto' spreads the model over all GPUs.")] = None
    compile: Annotated[bool, _hardware("--compile", help="Apply torch.compile to the feed-forward blocks.")] = False

    def load(self) -> "dlmsteer.Model":
        """Open the model. Its weights load when they are first needed, so that mistakes show before that wait."""
        if "torch" not in sys.modules:
            # torch and transformers make a million objects that stay. Searching them for garbage takes two seconds.
            gc.disable()
            import_module("dlmsteer.api")
            gc.freeze()
            gc.enable()
        return dlmsteer.load(**asdict(self), lazy=True)
