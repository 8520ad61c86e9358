"""Reading one sheet of an xlsx workbook."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fastexcel

from dlmsteer.errors import InputError, first_line, listing, warn
from dlmsteer.files.tables.cells import Row
from dlmsteer.files.tables.grids import LOOKAHEAD, find_header, rows_under_header
from dlmsteer.text.names import choose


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


def read_workbook(path: Path, known: Collection[str], sheet: str | None = None) -> Iterator[Row]:
    """Read the named sheet, or else the visible one with the best header."""
    try:
        book = fastexcel.read_excel(path)
        names = book.sheet_names if sheet is None else [choose(sheet, book.sheet_names, "sheet")]
        loaded = [book.load_sheet(name, header_row=None, dtypes="string") for name in names]
        sheets = {each.name: each.to_polars() for each in [e for e in loaded if e.visible == "visible"] or loaded}
    except fastexcel.FastExcelError as error:
        raise InputError(f"Cannot read {path} as a workbook: {first_line(error)}") from None
    merit = {name: find_header(cells.head(LOOKAHEAD).rows(), known)[0] for name, cells in sheets.items()}
    best, *rivals = (name for name in sheets if merit[name] == max(merit.values()))
    if rivals:
        warn(f"Reading only the sheet {best!r} of {path}, not {listing(rivals)}. --sheet names another.")
    return rows_under_header(sheets[best].iter_rows(), path, known)
