"""Options that several commands share, in groups."""

import functools
import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, is_dataclass, make_dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand

import dlmsteer
from dlmsteer import defaults
from dlmsteer.config import Config
from dlmsteer.io.disk import read_text
from dlmsteer.options import HARDWARE, SHEET, TEXT_COLUMN, Options
from dlmsteer.text.words import literal

# Help pages: the everyday options under --help, and all of them, under headings, with --help-all.


class GroupedCommand(TyperCommand):
    """An option with a `rich_help_panel` is not an everyday one, and stands under that heading."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {"Arguments": [], "Options": []})
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            heading = getattr(parameter, "rich_help_panel", None)
            if (record := parameter.get_help_record(ctx)) and (not heading or ctx.meta.get("all")):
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


HelpAll = Annotated[bool, Option("--help-all", callback=_show_all, is_eager=True, help="Show every option.")]


if TYPE_CHECKING:
    from dlmsteer.io.corpus import Example

_FLAG_TYPES: dict[str, Any] = {"steer": list[str], "examples": Path, "schema": str}  # where Python takes more
_DEVICE = "cpu, cuda, cuda:N or mps. Default: the best available."

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
TextColumn = Annotated[str | None, Option(help=TEXT_COLUMN)]
SheetName = Annotated[str | None, Option(help=SHEET)]
Device = Annotated[str | None, Option(help=_DEVICE)]


def phrases(item: str) -> list[str]:
    """Expand the name of a .txt file into its lines."""
    if not item.lower().endswith(".txt"):
        return [item]
    return [line.strip() for line in read_text(Path(item)).splitlines() if line.strip()]


def banned(items: list[str] | None) -> list[str]:
    """Each item is a word or phrase, or a .txt file of them."""
    return [phrase for item in items or [] for phrase in phrases(item)]


def patterns(items: list[str] | None) -> list[str]:
    """Each item is a regular expression, or a .txt file of literal phrases."""
    return [item if phrases(item) == [item] else literal(phrases(item)) for item in items or [] if phrases(item)]


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take dataclasses of options: their fields become its flags. It also gets --help-all."""
    own = inspect.signature(command).parameters
    groups = {
        name: p.annotation for name, p in own.items() if isinstance(p.annotation, type) and is_dataclass(p.annotation)
    }
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def wrapper(help_all: bool, **values: Any) -> None:
        built = {name: group(**{flag: values.pop(flag) for flag in flags[name]}) for name, group in groups.items()}
        command(**values, **built)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for name in own for p in flags.get(name, {name: own[name]}).values()]
    parameters.append(inspect.Parameter("help_all", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=HelpAll))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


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
    model: Annotated[
        str, Option(help="A diffusion model such as LLaDA or Dream, a masked or causal LM, or a folder from train.")
    ] = defaults.MODEL
    device: Device = None
    dtype: Annotated[
        str | None,
        Option(help="float32, bfloat16, float16, int8 or int4. Default: by hardware.", rich_help_panel=HARDWARE),
    ] = None
    device_map: Annotated[
        str | None, Option(help="'auto' spreads the model over all GPUs.", rich_help_panel=HARDWARE)
    ] = None
    compile: Annotated[
        bool, Option("--compile", help="Apply torch.compile to the feed-forward blocks.", rich_help_panel=HARDWARE)
    ] = False

    def load(self) -> "dlmsteer.Model":
        """The weights load when they are first needed, so that mistakes show before that wait."""
        _import_libraries()
        return dlmsteer.load(**asdict(self), lazy=True)


def flags_of(record: type[Options], names: Iterable[str] | None = None) -> Any:
    """Return a dataclass with a flag for each of the record's fields that has help, or for those named.

    Each is None unless it is typed, so that the record knows what the user chose.
    """
    fields = []
    for name in sorted(names or record.model_fields, key=Config.model_fields.__contains__):
        about, field = record.about(name), record.model_fields[name]
        is_setting = name in Config.model_fields
        kind: Any = list[str] if field.default == () else (*get_args(field.annotation), field.annotation)[0]
        spellings = ["--output", "-o"] if name == "output" else []
        if field.default is False and not is_setting:  # no preset turns it on, so it needs no --no- form
            spellings = [f"--{name.replace('_', '-')}"]
        text = f"{about.help} One of: {', '.join(about.choices)}." if about.choices else about.help
        text += f" Default: {field.default}." if field.default and not is_setting else ""
        section = None if name in record.everyday else about.section
        metavar = about.metavar or ("TEXT" if kind == list[str] else None)
        option = Option(*spellings, help=text, metavar=metavar, rich_help_panel=section)
        if about.help:
            fields.append((name, Annotated[_FLAG_TYPES.get(name, kind) | None, option], None))
    return make_dataclass("Flags", fields)


def _import_libraries() -> None:
    """torch and transformers make a million objects that stay. Searching them for garbage would take two seconds."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module("dlmsteer.api")
        gc.freeze()
        gc.enable()
