"""Formats in which the header must be found: CSV, TSV and xlsx."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import fastexcel

from dlmsteer.errors import InputError, first_line, listing, warn
from dlmsteer.files.disk import open_text
from dlmsteer.files.tables.cells import MAX_TEXT_CHARACTERS, Row, cell_text, is_blank
from dlmsteer.text.names import fold

Cells = Sequence[Any]

_LOOKAHEAD = 50  # rows searched for the header
_TOTAL = re.compile(r"(grand |sub)?totals?:?")


def read_workbook(path: Path, known: Collection[str]) -> Iterator[Row]:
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


def read_delimited(path: Path, known: Collection[str]) -> Iterator[Row]:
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
