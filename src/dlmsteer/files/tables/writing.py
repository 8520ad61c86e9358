"""Writing rows in each format. No cell that a spreadsheet opens is a formula."""

import csv
import datetime
import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import xlsxwriter

from dlmsteer.errors import InputError
from dlmsteer.files.disk import to_line
from dlmsteer.files.tables.cells import Row
from dlmsteer.files.tables.frames import columns_of, make_frame

# In CSV, only an apostrophe keeps such a cell from being run. One that has some already gets another, to be undone.
_FORMULA = re.compile(r"'*\s*[=+\-@](?![\d.]+\Z)")
_SHEET_ROWS, _CELL_CHARACTERS, _EXACT_DIGITS = 1_048_575, 32_767, 15  # Excel's limits


def unescaped(cell: Any) -> Any:
    """Return a cell of a CSV or TSV file that was written here to what it was."""
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell) else cell


def _flat(rows: Iterable[Row]) -> list[Row]:
    """Lists and objects become JSON, and half of a surrogate pair an escape."""

    def cell(value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value

    return [{name: cell(value) for name, value in row.items()} for row in rows]


def _grid(rows: Iterable[Row]) -> list[tuple[Any, ...]]:
    columns = columns_of(_flat(rows))
    return [tuple(columns), *zip(*columns.values(), strict=True)]


def _write_json_lines(rows: Iterable[Row], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(map(to_line, rows))


def _write_delimited(rows: Iterable[Row], path: Path, separator: str) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel knows UTF-8 only by its mark
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows(
            [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells]
            for cells in _grid(rows)
        )


def _write_parquet(rows: Iterable[Row], path: Path) -> None:
    make_frame(_flat(rows), "polars").write_parquet(path)


def _write_workbook(rows: Iterable[Row], path: Path) -> None:
    grid = _grid(rows)
    if len(grid) - 1 > _SHEET_ROWS or any(len(str(cell)) > _CELL_CHARACTERS for cells in grid for cell in cells):
        raise InputError(f"A sheet holds at most {_SHEET_ROWS:,} rows, and a cell {_CELL_CHARACTERS:,} characters.")
    with xlsxwriter.Workbook(path) as book:
        book.set_properties({"created": datetime.datetime(2000, 1, 1)})  # so that equal rows give equal files
        sheet, bold = book.add_worksheet(), book.add_format({"bold": True})
        dates = {
            datetime.date: book.add_format({"num_format": "yyyy-mm-dd"}),
            datetime.datetime: book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
        }
        sheet.freeze_panes(1, 0)
        for row, cells in enumerate(grid):
            for column, cell in enumerate(cells):
                if type(cell) in dates and not getattr(cell, "tzinfo", None):
                    sheet.write_datetime(row, column, cell, dates[type(cell)])
                elif isinstance(cell, float) or (isinstance(cell, int) and abs(cell) < 10**_EXACT_DIGITS):
                    sheet.write(row, column, cell)
                elif cell is not None:
                    sheet.write_string(row, column, str(cell), bold if row == 0 else None)


WRITERS: Mapping[str, Callable[[Iterable[Row], Path], None]] = {
    ".jsonl": _write_json_lines,
    ".csv": partial(_write_delimited, separator=","),
    ".tsv": partial(_write_delimited, separator="\t"),
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}
