"""Writing rows to a file or a data frame, with no value changed. No cell that a spreadsheet opens is a formula."""

import csv
import datetime
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw

from dlmsteer.errors import InputError
from dlmsteer.io.disk import as_text, to_line
from dlmsteer.io.rows import MAX_COLUMNS, Row, Separator, SheetNumber, TypedRow, column_names, source_of
from dlmsteer.names import choose

# A spreadsheet runs a CSV cell such as =A1, @SUM or -x unless ' is put first. '=A1 gets one too, so that it reads back.
_FORMULA = re.compile(r"'*\s*([=@]|[+-](?![\d.]+\Z))")
# "-1,200.5" or "+44 20 7946 0958" names nothing that could be run, and other programs need it as it is.
_FIGURE = re.compile(r"\s*([+-]\d(\s?[\d.,])*([eE][+-]?\d+)?%?|\+([\s()./-]*\d){7,})\s*")
_SHEET_ROWS = 1_048_575  # Excel's limit, as are the next two
_CELL_CHARACTERS = 32_767
_EXACT_DIGITS = 15
_TIME_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


def _write_json_lines(rows: Iterable[Row], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(map(to_line, rows))


def _write_delimited(rows: Iterable[Row], path: Path, separator: str | None = None) -> None:
    """Write CSV with the given separator, or else with that of the file that the rows came from."""
    rows = list(rows)
    names = column_names(rows)
    sources = [source_of(rows[0], name) for name in names]
    separator = separator or next((source for source in sources if isinstance(source, Separator)), ",")
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel knows UTF-8 only by a byte order mark
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_escaped, names))
        writer.writerows([_escaped(row.get(name)) for name in names] for row in rows)


def _escaped(cell: Any) -> Any:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    if cell is None or isinstance(cell, int | float | Decimal):
        return cell
    text = as_text(cell)
    return f"'{text}" if _FORMULA.match(text) and not _FIGURE.fullmatch(text) else text


def unescaped(cell: Any) -> Any:
    """Remove the apostrophe that `_escaped` put before a cell."""
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell) else cell


def make_frame(rows: Sequence[Row], library: str) -> Any:
    """Build a data frame. A column that came from a frame keeps its type."""
    library = choose(library, ("polars", "pandas", "pyarrow"), "library")
    if find_spec(library) is None:
        raise InputError(f"This needs {library}. Install it, or ask for polars.")
    columns = {}
    for name in column_names(rows):
        column = _column_from_frames(rows, name, library)
        columns[name] = _column_from_values([row.get(name) for row in rows], library) if column is None else column
    module = import_module(library)
    return module.table(columns) if library == "pyarrow" else module.DataFrame(columns)


def _column_from_frames(rows: Sequence[Any], name: str, library: str) -> Any:
    """Take a column from the input's data frames, with its type. Return None if it is from none, or cannot convert."""
    if not all(isinstance(source_of(row, name), nw.Series) for row in rows):
        return None
    with suppress(Exception):  # each library has its own errors for a type that it lacks
        pieces = []
        for _, group in groupby(rows, lambda row: id(row.sources[name])):  # Parquet is read as many frames
            same_frame = list(group)
            source = same_frame[0].sources[name]
            pieces.append(source[[row.position for row in same_frame]].alias(name).to_frame())
        column = nw.concat(pieces)[name]
        if column.implementation is nw.Implementation.from_string(library):
            return column.to_native().reset_index(drop=True) if library == "pandas" else column.to_native()
        if library != "pandas" and column.dtype not in (nw.Object, nw.Unknown):  # pandas makes floats of integers
            return column.to_polars() if library == "polars" else column.to_arrow()
    return None


def _column_from_values(values: list[Any], library: str) -> Any:
    """Build a column of one type. Values that no type holds exactly become text, or objects in pandas."""
    present = [value for value in values if value is not None]
    types = {str if isinstance(value, str) else type(value) for value in present}
    if types == {int, float} and all(isinstance(value, float) or abs(value) <= 2**53 for value in present):
        types = {float}  # which holds integers up to 2**53 exactly
        values = [None if value is None else float(value) for value in values]
    overflows_int64 = types == {int} and (min(present) < -(2**63) or max(present) >= 2**63)
    has_one_type = len(types) <= 1 and not overflows_int64
    if library == "pandas":
        dtype: Any = None if has_one_type else object
        if has_one_type and types and len(present) < len(values):  # beside a None, ints would become floats
            dtype = {int: "Int64", bool: "boolean"}.get(types.pop())
        return import_module("pandas").Series(values, dtype=dtype)
    column = _polars_column(values, has_one_type)
    return column if library == "polars" else column.to_arrow()


def _polars_column(values: list[Any], has_one_type: bool) -> Any:
    """Let polars infer a type, and fall back to text if that loses any value."""
    import polars as pl  # it is slow to import

    if has_one_type:
        with suppress(Exception, pl.exceptions.PanicException):
            column = pl.Series(values, strict=False)
            if column.null_count() == sum(value is None for value in values) and column.dtype != pl.Object:
                return column
    return pl.Series([None if value is None else as_text(value) for value in values], dtype=pl.String)


def _write_parquet(rows: Iterable[Row], path: Path) -> None:
    """Write Parquet. Lists and objects become JSON, unless they have a type from a frame."""
    flat_rows = []
    for row in rows:
        flat = row | {name: as_text(cell) for name, cell in row.items() if isinstance(cell, list | tuple | dict)}
        flat_rows.append(TypedRow(flat, row.sources, row.position) if isinstance(row, TypedRow) else flat)
    buffer = io.BytesIO()  # polars has its own error for a full disk, so it never touches the file
    make_frame(flat_rows, "polars").write_parquet(buffer)
    path.write_bytes(buffer.getbuffer())


def _write_workbook(rows: Iterable[Row], path: Path) -> None:
    """Write a sheet for review: texts wrap, the header stays and filters, and rows that need review are yellow."""
    rows = list(rows)
    names = column_names(rows)
    if len(rows) > _SHEET_ROWS or len(names) > MAX_COLUMNS:
        raise InputError(f"A sheet holds at most {_SHEET_ROWS:,} rows and {MAX_COLUMNS:,} columns.")
    with new_workbook(path) as book:

        @cache
        def cell_format(number_format: str, is_flagged: bool) -> Any:
            colour = {"bg_color": "#FDE68A"} if is_flagged else {}
            return book.add_format({"num_format": number_format, "text_wrap": True, "valign": "top", **colour})

        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        if names:
            sheet.autofilter(0, 0, len(rows), len(names) - 1)
        bold = book.add_format({"bold": True})
        for column, name in enumerate(names):
            sheet.set_column(column, column, _column_width(name, rows))
            write_text(sheet, 0, column, as_text(name), bold)
        for line, row in enumerate(rows, 1):
            is_flagged = row.get("needs_review") is True
            general = cell_format("General", is_flagged)
            for column, name in enumerate(names):
                cell = row.get(name)
                source = source_of(row, name)
                number = source if isinstance(source, SheetNumber) else _as_sheet_number(cell)
                if isinstance(cell, bool):
                    sheet.write_boolean(line, column, cell, general)
                elif number:
                    sheet.write_number(line, column, _ExactFloat(number.number), cell_format(number.format, is_flagged))
                elif cell is not None:
                    write_text(sheet, line, column, as_text(cell), general)
                elif is_flagged:
                    sheet.write_blank(line, column, None, general)


@contextmanager
def new_workbook(path: Path) -> Iterator[Any]:
    """Yield an xlsxwriter workbook, which is saved to `path` when the block ends."""
    import xlsxwriter  # it is slow to import

    buffer = io.BytesIO()  # xlsxwriter has its own error for a full disk, so it never touches the file
    book = xlsxwriter.Workbook(buffer, {"in_memory": True})
    yield book
    book.set_properties({"created": datetime.datetime(2000, 1, 1)})  # so that equal rows give equal files
    book.close()
    path.write_bytes(buffer.getbuffer())


def write_text(sheet: Any, row: int, column: int, text: str, style: Any = None) -> None:
    """Write a text into a sheet as text, whatever it looks like."""
    if len(text) > _CELL_CHARACTERS:
        raise InputError(f"A cell of a sheet holds at most {_CELL_CHARACTERS:,} characters.")
    if text.startswith("<r>") and text.endswith("</r>"):  # in one piece, xlsxwriter would take it for its own XML
        pieces = [text[0], text[1], text[2:]]  # a rich string needs at least three
        sheet.write_rich_string(row, column, *pieces, *([style] if style else []))
    else:
        sheet.write_string(row, column, text, style)


class _ExactFloat(float):
    """A float that prints all its digits. xlsxwriter prints 16, and a float may need 17."""

    def __format__(self, spec: str) -> str:
        return float.__repr__(self).removesuffix(".0").upper()


def _as_sheet_number(value: Any) -> SheetNumber | None:
    """Return how a sheet stores a value as a number, or None if only text can hold it."""
    for kind, number_format in _TIME_FORMATS.items():
        if isinstance(value, kind):
            from openpyxl.utils.datetime import to_excel  # it is slow to import

            fits = not getattr(value, "tzinfo", None) and getattr(value, "year", 1900) >= 1900 and to_excel(value) >= 0
            return SheetNumber(value, to_excel(value), number_format) if fits else None
    if isinstance(value, float):
        fits = math.isfinite(value)
    else:
        fits = isinstance(value, int | Decimal) and len(Decimal(value).as_tuple().digits) <= _EXACT_DIGITS
    return SheetNumber(value, float(value), "General") if fits else None


def _column_width(name: str, rows: Iterable[Row]) -> int:
    """Return a width from 12 to 60 characters that fits the column's cells."""
    width = max(12, len(as_text(name)) + 4)  # the filter's button takes 4
    for row in rows:
        source = source_of(row, name)
        margin = len(source.format) if isinstance(source, SheetNumber) else 2  # or a number may show as ####
        width = max(width, len(as_text(row.get(name))) + margin)
    return min(width, 60)


WRITERS: Mapping[str, Callable[[Iterable[Row], Path], None]] = {
    ".jsonl": _write_json_lines,
    ".csv": _write_delimited,
    ".tsv": partial(_write_delimited, separator="\t"),
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}
