"""Writing rows in each format. No cell that a spreadsheet opens is a formula."""

import csv
import datetime
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any

from dlmsteer.errors import InputError
from dlmsteer.io.disk import as_text, to_line
from dlmsteer.io.tables.cells import Row, Separator, SheetNumber, TypedRow, source_of
from dlmsteer.io.tables.frames import column_names, make_frame
from dlmsteer.io.tables.grids import MAX_COLUMNS

# In CSV, only an apostrophe keeps such a cell from being run. One that has some already gets another, to be undone.
_FORMULA = re.compile(r"'*\s*([=@]|[+-](?![\d.]+\Z))")
# A signed number or a phone number names nothing that could be run, and other programs need it as it is.
_FIGURE = re.compile(r"\s*([+-]\d(\s?[\d.,])*([eE][+-]?\d+)?%?|\+([\s()./-]*\d){7,})\s*")
_SHEET_ROWS, _CELL_CHARACTERS, _EXACT_DIGITS = 1_048_575, 32_767, 15  # Excel's limits
_NARROWEST, _WIDEST, _FILTER_BUTTON = 12, 60, 4  # of a column, in characters
_FLAGGED = {"bg_color": "#FDE68A"}
_TIME_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


def unescaped(cell: Any) -> Any:
    """Return a cell of a CSV or TSV file that was written here to what it was."""
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell) else cell


def _escaped(cell: Any) -> Any:
    if cell is None or isinstance(cell, int | float | Decimal):
        return cell
    text = as_text(cell)
    return f"'{text}" if _FORMULA.match(text) and not _FIGURE.fullmatch(text) else text


def _write_json_lines(rows: Iterable[Row], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(map(to_line, rows))


def _write_delimited(rows: Iterable[Row], path: Path, separator: str | None = None) -> None:
    """Write CSV with the given separator, or else with that of the file that the rows came from."""
    names = column_names(rows := list(rows))
    sources = (source_of(row, name) for row in rows[:1] for name in row)
    separator = separator or next((each for each in sources if isinstance(each, Separator)), ",")
    # Excel knows UTF-8 only by its mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_escaped, names))
        writer.writerows([_escaped(row.get(name)) for name in names] for row in rows)


@contextmanager
def _through_memory(path: Path) -> Iterator[io.BytesIO]:
    """The libraries report a full disk in their own ways, so they never touch it."""
    yield (buffer := io.BytesIO())
    path.write_bytes(buffer.getbuffer())


def _write_parquet(rows: Iterable[Row], path: Path) -> None:
    def flat(row: Row) -> Row:
        """Lists and objects become JSON, unless they have a type from a frame."""
        cells = row | {name: as_text(cell) for name, cell in row.items() if isinstance(cell, list | tuple | dict)}
        return TypedRow(cells, row.sources, row.position) if isinstance(row, TypedRow) else cells

    with _through_memory(path) as buffer:
        make_frame([*map(flat, rows)], "polars").write_parquet(buffer)


@contextmanager
def new_workbook(path: Path) -> Iterator[Any]:
    import xlsxwriter  # it is slow to import, as openpyxl is

    with _through_memory(path) as buffer:
        yield (book := xlsxwriter.Workbook(buffer, {"in_memory": True}))
        book.set_properties({"created": datetime.datetime(2000, 1, 1)})  # so that equal rows give equal files
        book.close()


def write_text(sheet: Any, row: int, column: int, text: str, style: Any = None) -> None:
    """Write a text into a sheet as text, whatever it looks like."""
    if len(text) > _CELL_CHARACTERS:
        raise InputError(f"A cell of a sheet holds at most {_CELL_CHARACTERS:,} characters.")
    if text.startswith("<r>") and text.endswith("</r>"):  # in one piece, xlsxwriter would take it for its own XML
        sheet.write_rich_string(row, column, text[0], text[1], text[2:], *[style] * bool(style))
    else:
        sheet.write_string(row, column, text, style)


class _Exact(float):
    """xlsxwriter prints 16 digits, and a float may need 17."""

    def __format__(self, spec: str) -> str:
        return float.__repr__(self).removesuffix(".0").upper()


def _as_number(value: Any) -> SheetNumber | None:
    """Return how a sheet stores a value, unless only text can hold it."""
    for kind, style in _TIME_FORMATS.items():
        if isinstance(value, kind):
            from openpyxl.utils.datetime import to_excel

            fits = not getattr(value, "tzinfo", None) and getattr(value, "year", 1900) >= 1900
            return SheetNumber(value, number, style) if fits and (number := to_excel(value)) >= 0 else None
    if isinstance(value, float):
        fits = math.isfinite(value)
    else:
        fits = isinstance(value, int | Decimal) and len(Decimal(value).as_tuple().digits) <= _EXACT_DIGITS
    return SheetNumber(value, float(value), "General") if fits else None


def _width(name: str, rows: Iterable[Row]) -> int:
    """A number that does not fit shows as ####, so there is room for what its format adds."""
    cells = ((row.get(name), source_of(row, name)) for row in rows)
    needed = (
        len(as_text(cell)) + (len(source.format) if isinstance(source, SheetNumber) else 2) for cell, source in cells
    )
    return min(_WIDEST, max(_NARROWEST, len(as_text(name)) + _FILTER_BUTTON, *needed))


def _write_workbook(rows: Iterable[Row], path: Path) -> None:
    """The sheet is ready to be read: texts wrap, the header stays and filters, and rows that need review are yellow."""
    names = column_names(rows := list(rows))
    if len(rows) > _SHEET_ROWS or len(names) > MAX_COLUMNS:
        raise InputError(f"A sheet holds at most {_SHEET_ROWS:,} rows and {MAX_COLUMNS:,} columns.")
    with new_workbook(path) as book:

        @cache
        def format_of(code: str = "General", *, is_flagged: bool) -> Any:
            look = {"num_format": code, "text_wrap": True, "valign": "top"}
            return book.add_format(look | (_FLAGGED if is_flagged else {}))

        sheet, bold = book.add_worksheet(), book.add_format({"bold": True})
        sheet.freeze_panes(1, 0)
        if names:
            sheet.autofilter(0, 0, len(rows), len(names) - 1)
        for column, name in enumerate(names):
            sheet.set_column(column, column, _width(name, rows))
            write_text(sheet, 0, column, as_text(name), bold)
        for line, row in enumerate(rows, 1):
            style = partial(format_of, is_flagged=(is_flagged := row.get("needs_review") is True))
            for column, name in enumerate(names):
                cell, source = row.get(name), source_of(row, name)
                if isinstance(cell, bool):
                    sheet.write_boolean(line, column, cell, style())
                elif stored := source if isinstance(source, SheetNumber) else _as_number(cell):
                    sheet.write_number(line, column, _Exact(stored.number), style(stored.format))
                elif cell is not None:
                    write_text(sheet, line, column, as_text(cell), style())
                elif is_flagged:
                    sheet.write_blank(line, column, None, style())


WRITERS: Mapping[str, Callable[[Iterable[Row], Path], None]] = {
    ".jsonl": _write_json_lines,
    ".csv": _write_delimited,
    ".tsv": partial(_write_delimited, separator="\t"),
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}
