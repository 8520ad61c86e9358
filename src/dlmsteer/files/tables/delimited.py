"""Reading CSV and TSV, and plain lines that may have been meant as one of those."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from dlmsteer.errors import InputError, warn
from dlmsteer.files.disk import open_text
from dlmsteer.files.tables.cells import MAX_TEXT_CHARACTERS, Row
from dlmsteer.files.tables.grids import LOOKAHEAD, Cells, find_header, rows_under_header
from dlmsteer.text.names import fold


def read_delimited(path: Path, known: Collection[str]) -> Iterator[Row]:
    """Read with the separator that gives the best header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
    head = _head(path)

    def merit(separator: str) -> tuple[int, int]:
        return find_header([next(csv.reader([line], delimiter=separator)) for line in head], known)[0]

    separator = max("\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|", key=merit)
    quoted = True
    # Spreadsheets quote their TSV, but most programs write quotation marks as they are.
    if separator == "\t" and '"\t"' not in head[0]:
        try:
            cells = chain.from_iterable(_split(path, separator, quoted=True))
            quoted = not any("\n" in cell and "\t" in cell for cell in cells)  # that would be swallowed rows
        except InputError:
            quoted = False
    return rows_under_header(_split(path, separator, quoted=quoted), path, known, separator)


def read_lines(path: Path, known: Collection[str]) -> Iterator[Row]:
    head = [line.strip() for line in _head(path) if line.strip()]
    has_header = any(fold(cell.strip('"')) in known for line in head[:1] for cell in re.split(r"[\t,;|]", line))
    if head and (has_header or all("\t" in line for line in head)):
        suffix = ".tsv" if "\t" in head[0] else ".csv"
        warn(f"{path} looks like a table, but each line of a .txt is one text. To read its columns, name it {suffix}.")
    with open_text(path) as file:
        for line in file:
            yield {"text": line.strip()}


def _head(path: Path) -> list[str]:
    with open_text(path) as file:
        return [line[:10_000] for line in islice(file, LOOKAHEAD)] or [""]


def _split(path: Path, separator: str, *, quoted: bool) -> Iterator[Cells]:
    with open_text(path) as file:
        quote = '"' if quoted else None
        reader = csv.reader(file, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
        done = 0
        try:
            for cells in reader:
                done = reader.line_num
                is_fence = len(cells) == 1 and re.fullmatch(r"```\w*", cells[0])  # of a table pasted from a chat
                if not is_fence:
                    yield cells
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
