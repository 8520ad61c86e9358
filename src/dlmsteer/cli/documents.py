"""`rewrite FILE...`: whole documents, of which all that is not prose stays byte for byte."""

import difflib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Exit, Option

from dlmsteer.cli.display import out, plain, tell
from dlmsteer.cli.options import (
    AsJson,
    ModelOptions,
    SheetName,
    TextColumn,
    banned,
    flags_of,
    grouped,
    patterns,
)
from dlmsteer.defaults import REWRITE_STATUSES
from dlmsteer.errors import InputError
from dlmsteer.io.disk import Destination, open_text
from dlmsteer.options import CheckOptions, Options, parse_spec

if TYPE_CHECKING:
    from dlmsteer import Result


class File(NamedTuple):
    path: Path
    text: str  # with its own line ends, and its byte order mark
    format: str


def names_a_file(text: str) -> bool:
    """Say whether an argument is meant as a file: it is spelt like a path, or is at most a slip away from one."""
    if re.fullmatch(r"(?!\w+://)(?=\S*+$)(.*/.*|.*\.[^\W\d]\w*)", text):
        return True
    try:
        return bool(difflib.get_close_matches(Path(text).name, os.listdir(Path(text).parent), cutoff=0.85))  # noqa: PTH208
    except OSError:
        return False


def read_document(path: Path, format: str | None) -> File:
    from dlmsteer.text.formats import MOST_CHARACTERS, format_of

    if not os.path.isfile(path):  # noqa: PTH113 (it never raises, however long the text)
        raise InputError(
            f"There is no file {str(path)[:80]}. Check its name. "
            "A text goes in quotes, or on standard input (-) if it looks like the name of a file."
        )
    if path.stat().st_size > 4 * MOST_CHARACTERS:
        raise InputError(f"{path} is over the limit of {MOST_CHARACTERS:,} characters. Split it.")
    format = format or format_of(path)
    with open_text(path, newline="", encoding="utf-8") as file:
        return File(path, file.read(), format)


def rewrite_files(
    paths: Sequence[Path], options: Options, model: ModelOptions, *, diff: bool, in_place: bool, doubted: bool
) -> None:
    """Rewrite documents. One that is written over takes only the changes that passed, unless `doubted` is set."""
    output = options.output
    options.refuse(("samples", "trace", "workers", "template", "text_column", "sheet"), "A document has one rewrite")
    if output and (in_place or len(paths) > 1):
        raise InputError("--output takes one document, and not --in-place as well.")
    if len(paths) > 1 and not (diff or in_place):
        raise InputError("For several documents, add --diff or --in-place. To give one text, put it in quotes.")
    # Each destination is noted before anything is read, so that no edit can fall between the two.
    destinations = {path: Destination(output or path) for path in paths if output or in_place}
    if output and output.exists() and not options.overwrite:
        raise InputError(f"{output} exists. Choose another, or add --overwrite.")
    files = [read_document(path, getattr(options, "format", None)) for path in dict.fromkeys(paths)]
    in_place = in_place or bool(output and output.exists() and output.samefile(paths[0]))
    only_reached = in_place and not doubted
    loaded = model.load()
    needs_review = False
    for path, text, format in files:
        *_, last = loaded.run([text], options.replace(output=None, format=format, trace=only_reached))
        result = last.result
        if not result or result.text is None:
            raise InputError(f"{path}: {result and result.error}")
        status = result.rewrite_status or "unchecked"
        reason = result.review_reason or REWRITE_STATUSES[status]
        tell(f"{path}: {status}: {reason}", "yellow" if result.needs_review else "green")
        needs_review |= bool(result.needs_review)
        new = _reached(result) if only_reached else result.text
        if path in destinations and not (in_place and new == text):
            with destinations[path].replacing() as partial:
                partial.write_bytes(new.encode())
        if new != result.text:
            tell(f"{path}: the doubted changes are not written. To take them, apply the diff, or add --accept-doubted.")
        if diff or only_reached:
            _print(_unified(path, text if diff else new, result.text))
        elif not destinations:
            _print(new)
    if only_reached and needs_review:
        raise Exit(1)


def _reached(result: "Result") -> str:
    """Return the input with only those rewrites that passed every check."""
    text = result.input
    for passage in reversed(result.passages or ()):
        if passage.status == "reached" and passage.start is not None:
            text = text[: passage.start] + passage.text + text[passage.start + len(passage.source) :]
    return text


def _print(text: str) -> None:
    sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    sys.stdout.flush()


def _unified(path: Path, old: str, new: str) -> str:
    """Return a diff that `patch` and `git apply` take. The file's name is written as git writes it."""
    name = path.as_posix()
    quoted = json.dumps(name, ensure_ascii=False)
    header = (quoted if "\\" in quoted else name) + ("\t" if " " in name else "")
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
    lines = difflib.unified_diff(before, after, header, header)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


# The linter. Its verdicts are cached by content, so that a run on unchanged files loads no model.

Finding = dict[str, Any]

_NAMES = ("steer", "style", "guide", "ban", "keep", "describe", "flip", "reader", "verifier", "format", "key_env")
CheckFlags: Any = flags_of(CheckOptions, [*_NAMES, "batch_size"])


@grouped
def check(
    files: Annotated[list[Path], Argument(help="Documents, or tables with --text-column or --source-column.")],
    *,
    flags: CheckFlags,
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="Report what is less likely than this to be fine. Higher is stricter.")
    ] = None,
    text_column: TextColumn = None,
    source_column: Annotated[str | None, Option(help="Check each text as a rewrite of this column's.")] = None,
    sheet: SheetName = None,
    as_json: AsJson = False,
    use_cache: Annotated[bool, Option("--cache/--no-cache", help="Reuse the verdicts on unchanged files.")] = True,
    model: ModelOptions,
) -> None:
    """Report the passages that miss a style, and change nothing. The exit status is 1 if there are any."""
    read = {"keep": patterns(flags.keep), "ban": banned(flags.ban)}
    keywords: dict[str, Any] = CheckOptions(**vars(flags) | read).model_dump(exclude_unset=True)
    keywords["threshold"] = threshold
    if not (flags.steer or flags.style or flags.guide or flags.ban):
        raise InputError("Say what to check for, with --steer or --style.")
    loaded, findings = cache(model.load), list[Finding]()

    def verdicts(**call: Any) -> list[list[Finding]]:
        def compute() -> list[list[Finding]]:
            return [[asdict(each) for each in result.findings] for result in loaded().check(**keywords | call)]

        return _cached(keywords | call, flags, model, compute) if use_cache else compute()

    for path in files:
        if text_column or source_column:
            findings += _in_table(path, sheet, text_column, source_column, verdicts)
            continue
        _, text, format = read_document(path, flags.format)
        findings += [
            {"file": str(path), **_place(text, each), **each} for each in verdicts(texts=[text], format=format)[0]
        ]
    if as_json:
        print(json.dumps(findings, ensure_ascii=False, indent=2))
    else:
        for each in findings:
            out.print(plain("{file}:{line}:{column}: {reason}".format(**each)), soft_wrap=True)
    tell(f"{len(findings):,} finding(s) in {len(files):,} file(s).", "yellow" if findings else "green")
    raise Exit(1 if findings else 0)


def _in_table(
    path: Path, sheet: str | None, text_column: str | None, source_column: str | None, verdicts: Callable[..., Any]
) -> Iterator[Finding]:
    """A finding's line is the number of its row of data, and its column counts within the cell."""
    from dlmsteer.io.tables import cell_text, in_sheet, table_of
    from dlmsteer.names import choose

    table = table_of(in_sheet(path, sheet), [text_column, source_column])
    assert table
    rows = list(table.rows)
    source = source_column and choose(source_column, table.columns, "column")
    column = table.text_column(text_column or table.find(["output", "rewrite"]))
    if column == source:
        raise InputError(f"Name the column of rewrites in {path}, with --text-column.")
    texts = [cell_text(row.get(column)) for row in rows]
    found = verdicts(texts=texts, sources=[cell_text(row.get(source)) for row in rows] if source else None)
    for number, (text, own) in enumerate(zip(texts, found, strict=True), 1):
        yield from ({"file": str(path), **_place(text, each), "line": number, **each} for each in own)


def _place(text: str, finding: Finding) -> Finding:
    lines = re.split(r"\r\n?|\n", text[: finding["start"]].removeprefix("\ufeff"))
    return {"line": len(lines), "column": len(lines[-1]) + 1, "text": text[finding["start"] : finding["end"]]}


def _cached(key: object, flags: Any, model: ModelOptions, compute: Callable[[], list[list[Finding]]]) -> Any:
    """Keep verdicts by `key`, and by the content of each file or folder that an option names."""
    from dlmsteer.digests import path_digest, release_digest
    from dlmsteer.io.storage import cached_json

    names = [parse_spec(each).source for each in [*(flags.steer or []), *(flags.guide or [])]]
    names += [flags.reader, flags.verifier, model.model]
    files = [path_digest(name) for name in names if name]
    return cached_json("checks", [release_digest(), key, asdict(model), files], compute)
