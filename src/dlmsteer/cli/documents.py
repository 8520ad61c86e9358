"""`rewrite FILE...`: whole documents, of which all that is not prose stays byte for byte."""

import difflib
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from typer import Exit

from dlmsteer.cli.display import tell
from dlmsteer.cli.options import ModelOptions
from dlmsteer.defaults import REWRITE_STATUSES
from dlmsteer.errors import InputError
from dlmsteer.io.disk import open_text
from dlmsteer.io.overwriting import Destination
from dlmsteer.options.tasks import Options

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
