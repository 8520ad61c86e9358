"""The commands on whole documents: `rewrite FILE...`, which keeps all but prose byte for byte, and `check`."""

import difflib
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from dlmsteer.cli.display import out, plain, print_json, tell
from dlmsteer.cli.options import AsJson, ModelOptions, SheetName, TextColumn, flags_of, keywords_of
from dlmsteer.defaults import REWRITE_STATUSES
from dlmsteer.errors import InputError
from dlmsteer.io.disk import Destination, open_text
from dlmsteer.names import choose
from dlmsteer.options import CheckOptions, RewriteOptions, parse_spec

if TYPE_CHECKING:
    from dlmsteer import Result

Finding = dict[str, Any]

_CHECK_FLAGS = ("steer", "style", "guide", "ban", "keep", "describe", "flip", "reader", "verifier", "format", "key_env")
CheckFlags: Any = flags_of(CheckOptions, [*_CHECK_FLAGS, "batch_size"])


def names_a_file(text: str) -> bool:
    """Say whether an argument is meant as a file: it is spelt like a path, or is a typo away from a file's name."""
    if re.fullmatch(r"(?!\w+://)(?=\S*+$)(.*/.*|.*\.[^\W\d]\w*)", text):  # no URL or space, and a slash or suffix
        return True
    try:
        return bool(difflib.get_close_matches(Path(text).name, os.listdir(Path(text).parent), cutoff=0.85))  # noqa: PTH208
    except OSError:
        return False


def _read_document(path: Path, format: str | None) -> tuple[str, str]:
    """Return a document's text, with its own line ends and byte order mark, and its format."""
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
        return file.read(), format


def rewrite_files(
    paths: Sequence[Path], options: RewriteOptions, model: ModelOptions, *, diff: bool, in_place: bool, doubted: bool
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
    documents = {path: _read_document(path, options.format) for path in paths}
    in_place = in_place or bool(output and output.exists() and output.samefile(paths[0]))
    only_reached = in_place and not doubted
    loaded = model.load()
    needs_review = False
    for path, (text, format) in documents.items():
        *_, last = loaded.run([text], options.replace(output=None, format=format, trace=only_reached))
        result = last.result
        if not result or result.text is None:
            raise InputError(f"{path}: {result and result.error}")
        status = result.rewrite_status or "unchecked"
        reason = result.review_reason or REWRITE_STATUSES[status]
        tell(f"{path}: {status}: {reason}", "yellow" if result.needs_review else "green")
        needs_review |= bool(result.needs_review)
        new = _with_reached_passages(result) if only_reached else result.text
        if path in destinations and not (in_place and new == text):
            with destinations[path].replacing() as partial:
                partial.write_bytes(new.encode())
        if new != result.text:
            tell(f"{path}: the doubted changes are not written. To take them, apply the diff, or add --accept-doubted.")
        if diff or only_reached:
            _print_verbatim(_unified_diff(path, text if diff else new, result.text))
        elif not destinations:
            _print_verbatim(new)
    if only_reached and needs_review:
        raise Exit(1)


def _with_reached_passages(result: "Result") -> str:
    """Return the input with only those rewrites that passed every check."""
    text = result.input
    for passage in reversed(result.passages or ()):
        if passage.status == "reached" and passage.start is not None:
            text = text[: passage.start] + passage.text + text[passage.start + len(passage.source) :]
    return text


def _print_verbatim(text: str) -> None:
    sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    sys.stdout.flush()


def _unified_diff(path: Path, old: str, new: str) -> str:
    """Return a diff that `patch` and `git apply` take. The file's name is written as git writes it."""
    name = path.as_posix()
    quoted = json.dumps(name, ensure_ascii=False)
    header = (quoted if "\\" in quoted else name) + ("\t" if " " in name else "")
    splitter = re.compile(r"[^\n]*\n|[^\n]+")  # str.splitlines would split at other characters too
    lines = difflib.unified_diff(splitter.findall(old), splitter.findall(new), header, header)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def check(
    files: Annotated[list[Path], Argument(help="Documents, or tables with --text-column or --source-column.")],
    *,
    flags: CheckFlags,
    threshold: Annotated[float | None, Option(min=0, max=1, help="Report what is less likely to be fine.")] = None,
    text_column: TextColumn = None,
    source_column: Annotated[str | None, Option(help="Check each text as a rewrite of this column's.")] = None,
    sheet: SheetName = None,
    as_json: AsJson = False,
    use_cache: Annotated[bool, Option("--cache/--no-cache", help="Reuse the verdicts on unchanged files.")] = True,
    model: ModelOptions,
) -> None:
    """Report the passages that miss a style, and change nothing. The exit status is 1 if there are any."""
    keywords = CheckOptions(**keywords_of(flags)).model_dump(exclude_unset=True)
    keywords["threshold"] = threshold
    if not (flags.steer or flags.style or flags.guide or flags.ban):
        raise InputError("Say what to check for, with --steer or --style.")
    load_once = cache(model.load)

    def find(**inputs: Any) -> list[list[Finding]]:
        """Return each text's findings. They are cached by content, so a run on unchanged files loads no model."""
        from dlmsteer.io.storage import cached_json

        def compute() -> list[list[Finding]]:
            return [list(map(asdict, checked.findings)) for checked in load_once().check(**keywords | inputs)]

        return cached_json("checks", _cache_key(keywords | inputs, model), compute) if use_cache else compute()

    findings = []
    for path in files:
        if text_column or source_column:
            texts, sources = _read_columns(path, sheet, text_column, source_column)
            for index, in_row in enumerate(find(texts=texts, sources=sources)):
                # The line is the number of the row of data, and the column counts within the cell.
                findings += [_located(finding, path, texts[index]) | {"line": index + 1} for finding in in_row]
        else:
            text, format = _read_document(path, flags.format)
            findings += [_located(finding, path, text) for finding in find(texts=[text], format=format)[0]]
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            out.print(plain("{file}:{line}:{column}: {reason}".format(**finding)), soft_wrap=True)
    tell(f"{len(findings):,} finding(s) in {len(files):,} file(s).", "yellow" if findings else "green")
    raise Exit(1 if findings else 0)


def _read_columns(
    path: Path, sheet: str | None, text_column: str | None, source_column: str | None
) -> tuple[list[str], list[str] | None]:
    """Return a table's texts, and their sources if a column of those is named."""
    from dlmsteer.io.rows import cell_text
    from dlmsteer.io.tables import in_sheet, table_of

    table = table_of(in_sheet(path, sheet), [text_column, source_column])
    assert table
    rows = list(table.rows)
    source_column = source_column and choose(source_column, table.columns, "column")
    text_column = table.text_column(text_column or table.find(["output", "rewrite"]))
    if text_column == source_column:
        raise InputError(f"Name the column of rewrites in {path}, with --text-column.")
    texts = [cell_text(row.get(text_column)) for row in rows]
    return texts, [cell_text(row.get(source_column)) for row in rows] if source_column else None


def _located(finding: Finding, path: Path, text: str) -> Finding:
    """Add to a finding its file, its line and column in `text`, and the characters that it is about."""
    lines_before = re.split(r"\r\n?|\n", text[: finding["start"]].removeprefix("\ufeff"))
    position = {"file": str(path), "line": len(lines_before), "column": len(lines_before[-1]) + 1}
    return position | {"text": text[finding["start"] : finding["end"]]} | finding


def _cache_key(keywords: dict[str, Any], model: ModelOptions) -> list[object]:
    """Return all that a check's verdicts depend on, with the content of each file or folder that an option names."""
    from dlmsteer.digests import path_digest

    names = [parse_spec(spec).source for spec in [*keywords.get("steer", []), *keywords.get("guide", [])]]
    names += [keywords.get("reader", ""), keywords.get("verifier", ""), model.model]
    return [keywords, asdict(model), [path_digest(name) for name in names if name]]
