"""Reading CSV and TSV, and plain lines that may have been meant as one of those."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from dlmsteer.errors import InputError, warn
from dlmsteer.io.disk import lines_of
from dlmsteer.io.tables.cells import MAX_TEXT_CHARACTERS, Row, Separator, TypedRow
from dlmsteer.io.tables.grids import LOOKAHEAD, MAX_COLUMNS, Cells, Header, Known, find_header, rows_under_header
from dlmsteer.io.tables.writing import unescaped
from dlmsteer.names import fold


def read_delimited(path: Path, known: Known) -> Iterator[Row]:
    """Read with the separator that gives the best header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    head = _head(path)

    def header(separator: str) -> Header:
        return find_header([next(csv.reader([line], delimiter=separator)) for line in head], known)

    separator = max("\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|", key=lambda each: header(each).merit)
    # A space after a separator belongs to the cell, unless the header has one after each too.
    after_separators = head[header(separator).row].rstrip(f"{separator} \r\n").split(separator)[1:]
    padded = bool(after_separators) and all(name.startswith(" ") for name in after_separators)
    quoted = True
    # Spreadsheets quote their TSV, but most programs write quotation marks as they are.
    if separator == "\t" and '"\t"' not in head[0]:
        try:
            cells = chain.from_iterable(_split(path, separator, quoted=True, padded=padded))
            quoted = not any("\t" in cell and re.search("[\r\n]", cell) for cell in cells)  # swallowed rows
        except InputError:
            quoted = False
    sources: dict[str, Separator] = {}  # all rows share it
    for row in rows_under_header(_split(path, separator, quoted=quoted, padded=padded), path, known, separator):
        if "version" in row and "finish_reason" in row:  # a run file
            row = {unescaped(name): unescaped(cell) for name, cell in row.items()}
        if not sources and path.suffix.lower() == ".csv":
            sources = dict.fromkeys(row, Separator(separator))
        yield TypedRow(row, sources)


def read_lines(path: Path, known: Known) -> Iterator[Row]:
    head = [line.strip() for line in _head(path) if line.strip()]
    has_header = any(fold(cell.strip('"')) in known for line in head[:1] for cell in re.split(r"[\t,;|]", line))
    if head and (has_header or all("\t" in line for line in head)):
        suffix = ".tsv" if "\t" in head[0] else ".csv"
        warn(f"{path} looks like a table, but each line of a .txt is one text. To read its columns, name it {suffix}.")
    for line in lines_of(path):
        yield {"text": line.strip()}


def _head(path: Path) -> list[str]:
    return [line[:10_000] for line in islice(lines_of(path), LOOKAHEAD)] or [""]


def _split(path: Path, separator: str, *, quoted: bool, padded: bool) -> Iterator[Cells]:
    quote = '"' if quoted else None
    reader = csv.reader(lines_of(path), delimiter=separator, quotechar=quote, skipinitialspace=padded, strict=True)
    done = 0
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise InputError(f"{path}, line {done + 1} is over the limit of {MAX_COLUMNS:,} columns. Drop some.")
            done = reader.line_num
            is_fence = len(cells) == 1 and re.fullmatch(r"```\w*", cells[0])  # of a table pasted from a chat
            yield [] if is_fence else cells
    except csv.Error as error:
        where = f"{path}, line {done + 1}"
        if "field limit" in str(error):
            hint = "Split it up" if reader.line_num == done + 1 else "Split it up, or close its quotation marks"
            raise InputError(
                f"{where}: a cell is over the limit of {MAX_TEXT_CHARACTERS:,} characters. {hint}."
            ) from None
        raise InputError(
            f"{where}: {error}. Check the quotation marks there: "
            'a cell that starts with " must end with one, and those inside it are doubled.'
        ) from None
