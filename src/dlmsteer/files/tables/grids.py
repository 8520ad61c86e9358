"""From a grid of cells to rows: finding the header, and naming the columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dlmsteer.errors import InputError, listing, warn
from dlmsteer.files.tables.cells import Row, cell_text, is_blank
from dlmsteer.text.names import fold

Cells = Sequence[Any]

LOOKAHEAD = 50  # rows searched for the header
UNNAMED = re.compile(r"\(column \d+\)")
_TOTAL = re.compile(r"(grand |sub)?totals?:?")


def repeat_of(name: str, number: int = 2) -> str:
    """Return what a column is called when the header has its name again."""
    return f"{name} (repeat {number})"


def find_header(rows: Sequence[Cells], known: Collection[str]) -> tuple[tuple[int, int], int]:
    """Return the header's merit and index. It is the first full row, or one with known names before or after a title.

    Known names alone cannot decide, since data holds words such as "review" too.
    """
    filled = [[fold(cell) for cell in cells if not is_blank(cell)] for cells in rows]
    if not (widths := Counter(len(cells) for cells in filled if cells)):
        return (0, 0), 0
    usual = max(widths, key=lambda width: (widths[width], width))
    full = [i for i, cells in enumerate(filled) if len(cells) >= usual and not cells[0].endswith(":")] or [0]
    named = [i for i, cells in enumerate(filled) if {*cells} & {*known}]
    index = next((i for i in named if len(filled[i]) >= min(usual, 2)), full[0])
    if index > full[0] and filled[index - 1]:
        index = full[0]
    if index not in named and index - 1 in named and len(rows[index - 1]) >= usual:  # some columns have no name
        index -= 1
    return (len({*filled[index]} & {*known}), min(len(filled[index]), usual)), index


def rows_under_header(
    rows: Iterator[Cells], path: Path, known: Collection[str], separator: str | None = None
) -> Iterator[Row]:
    """Where cells were split at a `separator`, check that it has not cut a text or joined rows."""
    head = list(islice(rows, LOOKAHEAD))
    if not head:
        return
    _, start = find_header(head, known)
    names = _names(head[start], head[start + 1 :], is_split=separator is not None)
    last: Row | None = None
    merged = []
    for number, cells in enumerate(chain(head[start + 1 :], rows), start + 2):
        if not all(map(is_blank, cells[len(names) :])):
            raise InputError(
                f"{path}, row {number} has more cells than the header ({listing(filter(None, names))}). "
                "Put quotation marks around text that contains the separator, or give the last column a name."
            )
        if all(map(is_blank, cells)):
            continue
        if separator and _holds_rows(cells, separator):
            merged.append(number)
        if last is not None:
            yield last
        last = {name: cell for name, cell in zip(names, chain(cells, [""] * len(names)), strict=False) if name}
    if merged:
        warn(f'{path}, row {listing(merged, 5)} looks like several rows in one cell. Check for a stray " at its start.')
    if last is None:
        return
    if len(last) > 1 and _TOTAL.fullmatch(fold(cell_text(next(iter(last.values()))))):
        warn(f"Skipped the row of totals at the end of {path}.")
    else:
        yield last


def _names(header: Cells, below: Sequence[Cells], is_split: bool) -> list[str]:
    """Give each column a name of its own. One with neither name nor values gets none, and is left out."""
    below = [cells for cells in below if not all(map(is_blank, cells))]
    uses = Counter(place for cells in below for place, cell in enumerate(cells) if not is_blank(cell))
    given = [cell_text(cell) for cell in header]
    while is_split and given and not given[-1] and 2 * uses[len(given) - 1] <= len(below):
        given.pop()  # a final separator, and a cell past it has been pushed there
    names = []
    for place, name in enumerate(given):
        if not name:
            names.append(f"(column {place + 1})" if uses[place] else "")
        else:
            names.append(repeat_of(name, given[: place + 1].count(name)) if name in given[:place] else name)
    return names


def _holds_rows(cells: Cells, separator: str) -> bool:
    """Say whether every line of a row could be a row itself. In prose, a space follows a comma."""
    lines = separator.join(cells).rstrip(separator).split("\n")
    if len(lines) == 1 or len(cells) == 1:
        return False
    tight = re.compile(rf"{re.escape(separator)}(?=[^ ])")
    return all(len(tight.findall(line)) >= len(cells) - 1 for line in lines)
