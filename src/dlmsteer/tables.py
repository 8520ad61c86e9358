"""Streaming the rows of users' tables: CSV, TSV, JSON, JSON Lines, Parquet, xlsx and plain lines."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl

from dlmsteer.errors import InputError, first_line, listing, warn
from dlmsteer.files import open_text, read_text
from dlmsteer.names import fold

Row = dict[str, Any]
Cells = Sequence[Any]

TEXT_COLUMNS = ("text", "prompt", "sentence", "input", "content", "message", "review", "comment", "body")
LABEL_COLUMNS = ("label", "class", "category", "style", "tone", "sentiment", "level", "target")

MAX_TEXT_CHARACTERS = 1_000_000
MAX_UNSTREAMED_BYTES = 200_000_000  # .json and .xlsx files are read whole
_LOOKAHEAD = 50  # rows searched for the header, or for the keys of JSON objects
_TOTAL = re.compile(r"(grand |sub)?totals?:?")


@dataclass(frozen=True)
class Table:
    """Column names, and the non-empty rows, which can be read once."""

    path: Path
    columns: list[str]
    rows: Iterator[Row]

    def find(self, names: Iterable[str]) -> str | None:
        """Return the column that the first matching name means."""
        for name in names:
            matches = [column for column in self.columns if fold(column) == fold(name)]
            if len(matches) > 1 and name not in matches:
                raise InputError(f"{self.path} has several columns that {name!r} may mean: {listing(matches)}.")
            if matches:
                return matches[0] if len(matches) == 1 else name
        return None

    def column(self, given: str | None, obvious: Sequence[str], flag: str) -> str:
        """Return the column that the user named with `flag`, or else one with an obvious name."""
        found = self.find(obvious if given is None else [given])
        if found is None:
            wanted = f"obvious column for {flag}" if given is None else f"column {given!r}"
            raise InputError(
                f"{self.path} has no {wanted}. Its columns are: {listing(self.columns)}. Name one with {flag}."
            )
        return found

    def text_column(self, given: str | None) -> str:
        return self.column(given, TEXT_COLUMNS, "--text-column")


def read_table(path: Path, expected: Iterable[str | None] = ()) -> Table:
    """Open a table. The `expected` column names, with the obvious ones, tell a header from a title."""
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a table." if path.is_dir() else f"{path} does not exist.")
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise InputError(f"Cannot read {path}: the file name must end in one of {listing(_READERS)}.")
    if suffix in (".json", ".xlsx") and path.stat().st_size > MAX_UNSTREAMED_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_UNSTREAMED_BYTES // 10**6} MB for {suffix} files. "
            "Save it as CSV, JSON Lines or Parquet, which have no limit."
        )
    known = {fold(name) for name in (*TEXT_COLUMNS, *LABEL_COLUMNS, *expected) if name}
    rows = (row for row in _READERS[suffix](path, known) if not all(map(is_blank, row.values())))
    head = list(islice(rows, _LOOKAHEAD))
    if not head:
        raise InputError(f"{path} has no rows of data.")
    return Table(path, list(dict.fromkeys(chain.from_iterable(head))), chain(head, rows))


def check_text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"A text is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Split it up.")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise InputError(f"The text {text[:30]!a} is not valid Unicode: it has a lone surrogate. Save it as UTF-8.")
    return text


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def cell_text(value: Any) -> str:
    """Return a cell as trimmed text, which is empty for a blank cell."""
    if isinstance(value, list | dict):
        raise InputError(f"Expected text but found {str(value)[:60]}. Give each value its own row or column.")
    if is_blank(value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _read_lines(path: Path, known: Collection[str]) -> Iterator[Row]:
    with open_text(path) as file:
        for line in file:
            yield {"text": line.strip()}


def _parse_json(text: str, path: Path, line: int = 1) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        found = text[error.pos :].partition("\n")[0][:30]
        raise InputError(
            f"{where} is not valid JSON: {error.msg}, but found {repr(found) if found else 'the end'}."
        ) from None


def _as_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict | str):
        raise InputError(f'{where} must be an object such as {{"text": "..."}}, not {str(value)[:60]}.')
    return value if isinstance(value, dict) else {"text": value}


def _read_json_lines(path: Path, known: Collection[str]) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if number == 1 and line.startswith("["):
                raise InputError(f"{path} holds a JSON array, not one object a line. Rename it to .json.")
            if line.strip():
                yield _as_row(_parse_json(line.rstrip(), path, number), f"{path}, line {number}")


def _read_json(path: Path, known: Collection[str]) -> Iterator[Row]:
    """Read a list of rows, a list of values per column, or a list of texts per class."""
    data = _parse_json(read_text(path), path)
    if isinstance(data, dict) and all(isinstance(values, list) for values in data.values()):
        if len(data) == 1 and not all(isinstance(value, str) for value in chain(*data.values())):
            [data] = data.values()
        elif not (any(fold(key) in known for key in data) or _has_label_column(data)):
            data = [{"text": text, "label": label} for label, texts in data.items() for text in texts]
        elif len({len(values) for values in data.values()}) == 1:
            data = [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]
    if not isinstance(data, list):
        raise InputError(f"{path} must hold a list of objects, or an object with a list of texts per class.")
    for number, value in enumerate(data, 1):
        yield _as_row(value, f"{path}, item {number}")


def _has_label_column(lists: dict[str, list[Any]]) -> bool:
    """Equally long lists are columns, not classes, if one holds only single words and another holds sentences."""
    wordy = {any(" " in str(value) for value in values) for values in lists.values()}
    return len({len(values) for values in lists.values()}) == 1 and len(wordy) == 2


def _read_parquet(path: Path, known: Collection[str]) -> Iterator[Row]:
    try:
        for batch in pl.scan_parquet(path, glob=False).collect_batches(chunk_size=10_000):
            yield from batch.iter_rows(named=True)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def _read_workbook(path: Path, known: Collection[str]) -> Iterator[Row]:
    """Read the sheet with the best header."""
    try:
        book = fastexcel.read_excel(path)
        sheets = {
            name: book.load_sheet(name, header_row=None, dtypes="string").to_polars() for name in book.sheet_names
        }
    except fastexcel.FastExcelError as error:
        raise InputError(f"Cannot read {path} as a workbook: {first_line(error)}") from None
    merit = {name: _find_header(sheet.head(_LOOKAHEAD).rows(), known)[0] for name, sheet in sheets.items()}
    best, *rivals = (name for name in sheets if merit[name] == max(merit.values()))
    if rivals:
        warn(f"Reading only the sheet {best!r} of {path}, not {listing(rivals)}.")
    return _rows_under_header(sheets[best].iter_rows(), path, known)


def _read_delimited(path: Path, known: Collection[str]) -> Iterator[Row]:
    """Read with the separator that gives the best header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    with open_text(path) as file:
        head = [line[:10_000] for line in islice(file, _LOOKAHEAD)]

    def merit(separator: str) -> tuple[int, int]:
        return _find_header([next(csv.reader([line], delimiter=separator)) for line in head], known)[0]

    separator = max("\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|", key=merit)
    quoted = True
    if separator == "\t":  # spreadsheets quote their TSV, but most programs write quotation marks as they are
        try:
            cells = chain.from_iterable(_split(path, separator, quoted=True))
            quoted = not any("\n" in cell and "\t" in cell for cell in cells)  # that would be swallowed rows
        except InputError:
            quoted = False
    return _rows_under_header(_split(path, separator, quoted=quoted), path, known)


def _split(path: Path, separator: str, *, quoted: bool) -> Iterator[Cells]:
    with open_text(path) as file:
        reader = csv.reader(
            file, delimiter=separator, quotechar='"' if quoted else None, skipinitialspace=True, strict=True
        )
        done = 0
        try:
            for cells in reader:
                done = reader.line_num
                if not (
                    len(cells) == 1 and re.fullmatch(r"```\w*", cells[0])
                ):  # the fence of a table pasted from a chat
                    yield cells
        except csv.Error as error:
            raise InputError(
                f"{path}, line {done + 1}: {error}. Check the quotation marks there: "
                'a cell that starts with " must end with one, and those inside it are doubled.'
            ) from None


def _find_header(rows: Sequence[Cells], known: Collection[str]) -> tuple[tuple[int, int], int]:
    """Return the header's merit and index. It is the first full row, or one with known names before or after a title.

    Known names alone cannot decide, since data holds words such as "review" too.
    """
    filled = [[fold(cell) for cell in cells if not is_blank(cell)] for cells in rows]
    if not (widths := Counter(len(cells) for cells in filled if cells)):
        return (0, 0), 0
    usual = max(widths, key=lambda width: (widths[width], width))
    full = [i for i, cells in enumerate(filled) if len(cells) >= usual and not cells[0].endswith(":")] or [0]
    named = (i for i, cells in enumerate(filled) if len(cells) >= min(usual, 2) and {*cells} & {*known})
    index = next(named, full[0])
    if index > full[0] and filled[index - 1]:
        index = full[0]
    return (len({*filled[index]} & {*known}), min(len(filled[index]), usual)), index


def _rows_under_header(rows: Iterator[Cells], path: Path, known: Collection[str]) -> Iterator[Row]:
    head = list(islice(rows, _LOOKAHEAD))
    if not head:
        return
    _, start = _find_header(head, known)
    names = [cell_text(cell) for cell in head[start]]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"The header of {path} repeats {listing(repeated)}. Give each column its own name.")
    last: Row | None = None
    for number, cells in enumerate(chain(head[start + 1 :], rows), start + 2):
        if not all(map(is_blank, cells[len(names) :])):
            raise InputError(
                f"{path}, row {number} has more cells than the header ({listing(names)}). "
                "Put quotation marks around text that contains the separator."
            )
        if all(map(is_blank, cells)):
            continue
        if last is not None:
            yield last
        last = {name: cell for name, cell in zip(names, chain(cells, [""] * len(names)), strict=False) if name}
    if last is None:
        return
    if len(last) > 1 and _TOTAL.fullmatch(fold(cell_text(next(iter(last.values()))))):
        warn(f"Skipped the row of totals at the end of {path}.")
    else:
        yield last


_READERS: dict[str, Callable[[Path, Collection[str]], Iterator[Row]]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
    ".xlsx": _read_workbook,
    ".txt": _read_lines,
}
