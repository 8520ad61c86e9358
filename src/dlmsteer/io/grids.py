"""Reading a grid of cells, from a CSV file or a sheet, as named rows. Its header may have a title above it."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from dlmsteer.errors import InputError, listing, warn
from dlmsteer.io.disk import lines_of
from dlmsteer.io.rows import MAX_COLUMNS, MAX_TEXT_CHARACTERS, Row, Separator, TypedRow, cell_text, is_blank
from dlmsteer.io.writing import unescaped
from dlmsteer.names import fold

Cells = Sequence[Any]
KnownNames = Mapping[str, int]  # the column names that a header may have, each with its weight as evidence

LOOKAHEAD = 50  # rows in which the header is looked for
OBVIOUS = 1  # the weight of a usual name such as "review", which a cell of data may hold too
GIVEN = 2  # the weight of a name that the user gave


def column_key(name: str) -> str:
    """Reduce a column's name for matching, so that " Review:" is "review"."""
    return fold(name.strip().removesuffix(":"))


def repeated_name(name: str, number: int = 2) -> str:
    """Return what a column is called when the header has its name again."""
    return f"{name} (repeat {number})"


class Header(NamedTuple):
    row: int  # its index in the grid
    evidence: int  # the total weight of its known names
    width: int  # how many names it has, up to the usual number of filled cells in a row
    is_under_full_row: bool = False  # so the title above it could have been the header


def find_header(rows: Sequence[Cells], known: KnownNames) -> Header:
    """Find the header: the first row that is as full as most are, unless another has more of the known names."""
    grid = [["" if is_blank(cell) else cell_text(cell)[:200] for cell in cells] for cells in rows]
    filled = [list(filter(None, cells)) for cells in grid]
    widths = Counter(len(cells) for cells in filled if cells)
    usual_width = max(widths, key=lambda width: (widths[width], width), default=0)
    full_rows = [row for row, cells in enumerate(filled) if len(cells) >= usual_width and not _is_caption(cells)]
    first_full = full_rows[0] if full_rows else 0
    best = Header(first_full, 0, min(len(filled[first_full]), usual_width))
    for row in [first_full, *range(len(rows))]:  # the first full row comes first, to win a tie
        weights = [known.get(name, 0) for name in set(map(column_key, filled[row]))]
        if sum(weights) <= best.evidence:
            continue
        # A row with one name is a title, unless the data starts right under it, as under pandas' ",text".
        is_wide = len(filled[row]) >= min(usual_width, 2) or (row == first_full - 1 and len(rows[row]) >= usual_width)
        if is_wide and (row <= first_full or GIVEN in weights or _looks_like_header(grid[row:], known)):
            best = Header(row, sum(weights), min(len(filled[row]), usual_width), row > first_full)
    return best


def _is_caption(cells: Sequence[str]) -> bool:
    """Recognise a row such as `Exported:,2026-01-02`. A header has a colon after every name, or after none."""
    return bool(cells) and cells[0].endswith(":") and (len(cells) == 1 or not cells[-1].endswith(":"))


def _looks_like_header(grid: Sequence[Sequence[str]], known: KnownNames) -> bool:
    """Say whether the first row is a header, and not data that happens to hold a word such as "review".

    A header has no figure, no sentence, and no value that comes again in its column. It needs two known names, or one
    that stands above texts of several words.
    """
    signs = 0
    for name, *below in zip_longest(*grid, fillvalue=""):
        is_sentence = len(name.split()) > 3 or name.endswith((".", "!", "?"))
        if name and (is_sentence or re.fullmatch(r"[\W\d]+", name) or fold(name) in map(fold, below)):
            return False
        if column_key(name) in known:
            signs += 2 if any(" " in cell for cell in below) else 1
    return signs >= 2


def rows_under_header(grid: Iterator[Cells], path: Path, known: KnownNames, separator: str = "") -> Iterator[Row]:
    """Yield the non-empty rows by name. If a `separator` split them, check that no text was cut or rows joined."""
    head = list(islice(grid, LOOKAHEAD))
    if all(is_blank(cell) for cells in head for cell in cells):
        return
    header = find_header(head, known)
    below = head[header.row + 1 :]
    names = _unique_names(head[header.row])
    while separator and names and not names[-1] and _is_mostly_blank(below, len(names) - 1):
        names.pop()  # the lines end in a separator, so a cell past it has been pushed there
    shown = listing(filter(None, names))
    if header.is_under_full_row:
        warn(f"Took row {header.row + 1} ({shown}) as the header of {path}, and what is above it as a title.")
    row = None
    joined_rows = []
    for number, cells in enumerate(chain(below, grid), header.row + 2):  # counted from 1, as users do
        if all(map(is_blank, cells)):
            continue
        if separator and not all(map(is_blank, cells[len(names) :])):
            raise InputError(
                f"{path}, row {number} has more cells than the header ({shown}). "
                "Put quotation marks around text that contains the separator, or give the last column a name."
            )
        if separator and _holds_several_rows(cells, separator):
            joined_rows.append(number)
        row = {}
        for column, (name, cell) in enumerate(zip_longest(names, cells, fillvalue="" if separator else None), 1):
            if name or not is_blank(cell):
                row[name or f"(column {column})"] = cell
        yield row
    if row is None:
        raise InputError(f"{path} has no rows of data below its header ({shown}). The first row names the columns.")
    if joined_rows:
        numbers = listing(joined_rows, 5)
        warn(f'{path}, row {numbers} looks like several rows in one cell. Check for a stray " at its start.')


def _unique_names(header: Cells) -> list[str]:
    """Return the header's names, with a number on each repeat. A blank one stays empty."""
    names = []
    uses: Counter[str] = Counter()
    for name in map(cell_text, header):
        uses[name] += 1
        names.append(repeated_name(name, uses[name]) if name and uses[name] > 1 else name)
    return names


def _is_mostly_blank(rows: Sequence[Cells], column: int) -> bool:
    rows = [cells for cells in rows if not all(map(is_blank, cells))]
    filled = sum(column < len(cells) and not is_blank(cells[column]) for cells in rows)
    return filled <= len(rows) / 2


def _holds_several_rows(cells: Cells, separator: str) -> bool:
    """Say whether a stray quote has joined rows: every line has a row's separators, unspaced as prose's are not."""
    lines = separator.join(cells).rstrip(separator).split("\n")
    if len(lines) == 1 or len(cells) == 1:
        return False
    unspaced_separator = re.compile(rf"{re.escape(separator)}(?=[^ ])")
    return all(len(unspaced_separator.findall(line)) >= len(cells) - 1 for line in lines)


def read_delimited(path: Path, known: KnownNames) -> Iterator[Row]:
    """Read CSV or TSV, with the separator that gives the best header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    is_csv = path.suffix.lower() == ".csv"
    lines = [line[:10_000] for line in islice(lines_of(path), LOOKAHEAD)] or [""]
    headers = {
        separator: find_header([next(csv.reader([line], delimiter=separator)) for line in lines], known)
        for separator in (",\t;|" if is_csv else "\t,;|")
    }
    separator = max(headers, key=lambda candidate: (headers[candidate].evidence, headers[candidate].width))
    # A space after a separator belongs to the cell, unless the header has one after each too.
    later_names = lines[headers[separator].row].rstrip(f"{separator} \r\n").split(separator)[1:]
    padded = bool(later_names) and all(name.startswith(" ") for name in later_names)
    quoted = separator != "\t" or '"\t"' in lines[0] or _is_quoted_tsv(path, padded)
    sources: dict[str, Separator] = {}  # each row carries this along, so that an output CSV keeps the input's separator
    for row in rows_under_header(_split(path, separator, quoted, padded), path, known, separator):
        if "version" in row and "finish_reason" in row:  # our own output, where ' was put before each formula
            row = {unescaped(name): unescaped(cell) for name, cell in row.items()}
        if is_csv and not sources:
            sources = dict.fromkeys(row, Separator(separator))
        yield TypedRow(row, sources)


def _is_quoted_tsv(path: Path, padded: bool) -> bool:
    """Say whether quotation marks can enclose cells without swallowing rows.

    Spreadsheets quote their TSV, but most programs write quotation marks as they are.
    """
    try:
        cells = chain.from_iterable(_split(path, "\t", quoted=True, padded=padded))
        return not any("\t" in cell and re.search("[\r\n]", cell) for cell in cells)
    except InputError:
        return False


def _split(path: Path, separator: str, quoted: bool, padded: bool) -> Iterator[Cells]:
    """Yield each row's cells. `quoted`: " encloses a cell. `padded`: spaces after a separator are dropped."""
    quote = '"' if quoted else None
    reader = csv.reader(lines_of(path), delimiter=separator, quotechar=quote, skipinitialspace=padded, strict=True)
    line = 1  # where the next row starts
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise InputError(f"{path}, line {line} is over the limit of {MAX_COLUMNS:,} columns. Drop some.")
            line = reader.line_num + 1
            is_fence = len(cells) == 1 and re.fullmatch(r"```\w*", cells[0])  # of a table pasted from a chat
            yield [] if is_fence else cells
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{path}, line {line}: a cell is over the limit of {MAX_TEXT_CHARACTERS:,} characters. "
                "Split it up, or close its quotation marks."
            ) from None
        raise InputError(
            f"{path}, line {line}: {error}. Check the quotation marks there: "
            'a cell that starts with " must end with one, and those inside it are doubled.'
        ) from None
