"""Opening a table of any format, and finding its columns."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw

from dlmsteer.errors import InputError, first_line, listing, warn
from dlmsteer.io.disk import lines_of, read_text
from dlmsteer.io.tables.cells import Row, is_blank
from dlmsteer.io.tables.delimited import read_delimited, read_lines
from dlmsteer.io.tables.frames import frame_rows, typed_rows
from dlmsteer.io.tables.grids import GIVEN, OBVIOUS, Known, column_key, repeat_of
from dlmsteer.names import fold

# Formats whose rows name their own columns: JSON, JSON Lines and Parquet.


def _parse_json(text: str, path: Path, line: int = 1) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        found = text[error.pos :].partition("\n")[0][:30]
        raise InputError(
            f"{where} is not valid JSON: {error.msg}, but found {repr(found) if found else 'the end'}."
        ) from None
    except (RecursionError, ValueError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else "has a number with too many digits"
        raise InputError(f"The JSON from line {line} of {path} {cause}. Put that value in quotation marks.") from None


def _as_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict | str):
        raise InputError(f'{where} must be an object such as {{"text": "..."}}, not {str(value)[:60]}.')
    return value if isinstance(value, dict) else {"text": value}


def read_json_lines(path: Path, known: Known) -> Iterator[Row]:
    for number, line in enumerate(lines_of(path), 1):
        if number == 1 and line.startswith("["):
            raise InputError(f"{path} holds a JSON array, not one object a line. Rename it to .json.")
        if line.strip():
            yield _as_row(_parse_json(line.rstrip(), path, number), f"{path}, line {number}")


def read_json(path: Path, known: Known) -> Iterator[Row]:
    """Read a list of rows, a list of values per column, or a list of texts per class."""
    data = _from_pandas(_parse_json(read_text(path), path), known)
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


def _from_pandas(data: Any, known: Known) -> Any:
    """Turn each layout of pandas' `to_json` into a list of rows, and leave any other as it is."""
    if not (isinstance(data, dict) and data):
        return data
    if data.keys() == {"schema", "data"}:
        return data["data"]
    if data.keys() - {"index"} == {"columns", "data"}:
        with suppress(TypeError, ValueError):
            return [dict(zip(map(str, data["columns"]), cells, strict=True)) for cells in data["data"]]
    if not all(isinstance(each, dict) for each in data.values()):
        return data
    inner = list(dict.fromkeys(chain(*data.values())))
    if all(map(str.isdigit, data)) or any(fold(key) in known for key in inner):
        return list(data.values())
    return [{name: cells.get(key) for name, cells in data.items()} for key in inner]


def _has_label_column(lists: dict[str, list[Any]]) -> bool:
    """Equally long lists are columns, not classes, if one holds only single words and another holds sentences."""
    wordy = {any(" " in str(value) for value in values) for values in lists.values()}
    return len({len(values) for values in lists.values()}) == 1 and len(wordy) == 2


def read_parquet(path: Path, known: Known) -> Iterator[Row]:
    import polars as pl  # it is slow to import

    try:
        for batch in pl.scan_parquet(path, glob=False).collect_batches(chunk_size=10_000):
            yield from typed_rows(nw.from_native(batch))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


TEXT_COLUMNS = ("text", "prompt", "sentence", "input", "content", "message", "review", "comment", "body", "smiles")
LABEL_COLUMNS = ("label", "class", "category", "style", "tone", "sentiment", "level", "target")

MAX_UNSTREAMED_BYTES = 200_000_000  # .json and .xlsx files are read whole
_LOOKAHEAD = 50  # rows in which the keys of JSON objects are looked for
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(totals?|sum|count)( rows)?:?( \(?\d+( \w+)?\)?)?")
_FIGURE = re.compile(r"=.*|\W*|\W*\d[\d\W]*\w*")  # a formula, a dash, or a number with its unit


@dataclass(frozen=True)
class Sheet:
    """Stands wherever a table's path does."""

    path: Path
    name: str

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def in_sheet(source: Any, sheet: str | None) -> Any:
    if sheet is None:
        return source
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() != ".xlsx":
        raise InputError("Only an .xlsx file has sheets. Drop --sheet.")
    return Sheet(Path(source), sheet)


_READERS: dict[str, Callable[[Path, Known], Iterator[Row]]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".parquet": read_parquet,
    ".txt": read_lines,
}


@dataclass(frozen=True)
class Table:
    """Column names, and the rows, which can be read once."""

    name: str  # for messages
    columns: list[str]
    rows: Iterator[Row]
    is_delimited: bool = False  # so the line breaks in its cells are those of the system that saved it
    sheet: str | None = None  # of a workbook: the one that was read,
    sheets: tuple[str, ...] = ()  # and all that are visible

    @classmethod
    def of_file(cls, path: Path, found: Iterable[Row]) -> "Table":
        """Leave out a file's empty rows, and take the names of the columns from the first of the others."""
        rows = (row for row in found if not all(map(is_blank, row.values())))
        head = list(islice(rows, _LOOKAHEAD))
        if not head:
            raise InputError(f"{path} has no rows of data.")
        return cls(str(path), _columns(head), chain(head, rows), is_delimited=path.suffix.lower() in (".csv", ".tsv"))

    def find(self, names: Iterable[str]) -> str | None:
        """Return the column that the first matching name means."""
        for name in names:
            matches = [column for column in self.columns if column_key(column) == column_key(name)]
            if len(matches) > 1 and name not in matches:
                raise InputError(f"Several columns of {self.name} may be {name!r}: {listing(matches)}.")
            if matches and repeat_of(matches[0]) in self.columns:
                raise InputError(f"The header of {self.name} repeats {matches[0]}. Give each column its own name.")
            if matches:
                return matches[0] if len(matches) == 1 else name
        return None

    def column(self, given: str | None, obvious: Sequence[str], flag: str) -> str:
        """Return the column that the user named with `flag`, or else one with an obvious name."""
        found = self.find(obvious if given is None else [given])
        if found is None:
            wanted = f"obvious column for {flag}" if given is None else f"column {given!r}"
            raise InputError(
                f"There is no {wanted} in {self.name}. Its columns are: {listing(self.columns)}. Name one with {flag}."
            )
        return found

    def text_column(self, given: str | None) -> str:
        return self.column(given, TEXT_COLUMNS, "--text-column")


def table_of(source: Any, expected: Iterable[str | None] = ()) -> Table | None:
    """Open a path, a data frame or a sequence of rows, and return None for anything else.

    A table in memory keeps its empty rows, so that results line up with it.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, os.PathLike):
        return read_table(source, expected)
    if (rows := frame_rows(source)) is not None:
        head = list(islice(rows, _LOOKAHEAD))
        if not head:
            raise InputError("The data frame has no rows.")
        return Table("the data frame", _columns(head), chain(head, rows))
    if isinstance(source, Sequence) and source and all(isinstance(row, Mapping) for row in source):
        listed = [{str(name): cell for name, cell in row.items()} for row in source]
        return Table("the list of rows", _columns(listed), iter(listed))
    return None


def read_table(file: os.PathLike[str], expected: Iterable[str | None] = ()) -> Table:
    """Open a file's non-empty rows. The `expected` column names, with the obvious ones, tell a header from a title."""
    path = Path(file)
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a table." if path.is_dir() else f"{path} does not exist.")
    suffix = path.suffix.lower()
    if suffix not in (*_READERS, ".xlsx"):
        raise InputError(f"Cannot read {path}: the file name must end in one of {listing(_READERS)}, .xlsx.")
    if suffix in (".json", ".xlsx") and path.stat().st_size > MAX_UNSTREAMED_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_UNSTREAMED_BYTES // 10**6} MB for {suffix} files. "
            "Save it as CSV, JSON Lines or Parquet, which are streamed."
        )
    known = {column_key(name): GIVEN for name in expected if name}
    known |= dict.fromkeys((*TEXT_COLUMNS, *LABEL_COLUMNS), OBVIOUS)
    if suffix == ".xlsx":
        from dlmsteer.io.tables.workbooks import read_workbook  # openpyxl is slow to import

        return read_workbook(path, known, file.name if isinstance(file, Sheet) else None)
    return Table.of_file(path, _READERS[suffix](path, known))


def _columns(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


def without_totals(table: Table) -> Iterator[Row]:
    """Leave out each row that has a word such as Total, and nothing else but figures, and a last row that starts so.

    They are no examples. A run keeps them, since it returns every row.
    """
    skipped = 0
    end: Row = {}
    for row, following in pairwise(chain(table.rows, [end])):
        if len(row) > 1 and (_is_totals(row.values()) or (following is end and _is_totals([*row.values()][:1]))):
            skipped += 1
        else:
            yield row
    if skipped:
        warn(f"Skipped {'the row' if skipped == 1 else f'{skipped:,} rows'} of totals in {table.name}.")


def _is_totals(cells: Iterable[object]) -> bool:
    found = False
    for cell in cells:
        if not isinstance(cell, str) or is_blank(cell):
            continue
        if len(cell) > 100 or not ((is_word := _TOTAL.fullmatch(cell.strip())) or _FIGURE.fullmatch(cell.strip())):
            return False
        found = found or bool(is_word)
    return found
