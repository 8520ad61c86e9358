"""From a grid of cells to rows with named columns, under a header that may have titles above it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from dlmsteer.errors import InputError, listing, warn
from dlmsteer.io.tables.cells import Row, cell_text, is_blank
from dlmsteer.names import fold

MAX_COLUMNS = 16_384  # as in Excel
Cells = Sequence[Any]
Known = Mapping[str, int]  # the names that a header may have, each with its weight as evidence

LOOKAHEAD = 50  # rows searched for the header
OBVIOUS, GIVEN = 1, 2  # data holds words such as "review" too, so a name that the user gave counts for more
_NUMBER = re.compile(r"[\W\d]+")  # or a date, or a price


def repeat_of(name: str, number: int = 2) -> str:
    """Return what a column is called when the header has its name again."""
    return f"{name} (repeat {number})"


def rows_under_header(rows: Iterator[Cells], path: Path, known: Known, separator: str | None = None) -> Iterator[Row]:
    """Where cells were split at a `separator`, check that it has not cut a text or joined rows."""
    head = list(islice(rows, LOOKAHEAD))
    if all(is_blank(cell) for cells in head for cell in cells):
        return
    _, start, under_full_title = find_header(head, known)
    names = _names(head[start], head[start + 1 :], is_split=separator is not None)
    header = listing(filter(None, names))
    if under_full_title:
        warn(f"Took row {start + 1} ({header}) as the header of {path}, and what is above it as a title.")
    is_empty, merged = True, []
    for number, cells in enumerate(chain(head[start + 1 :], rows), start + 2):
        if all(map(is_blank, cells)):
            continue
        if separator and len(cells) > len(names) and not all(map(is_blank, cells[len(names) :])):
            raise InputError(
                f"{path}, row {number} has more cells than the header ({header}). "
                "Put quotation marks around text that contains the separator, or give the last column a name."
            )
        if separator and _holds_rows(cells, separator):
            merged.append(number)
        row = dict(zip(names, chain(cells, repeat("" if separator else None)), strict=False))
        if "" in row or len(cells) > len(names):  # a column with no name may have its first value in any row
            row.pop("", None)
            stray = (place for place in range(len(cells)) if place >= len(names) or not names[place])
            row |= {_unnamed(place): cells[place] for place in stray if not is_blank(cells[place])}
        is_empty = False
        yield row
    if is_empty:
        raise InputError(f"{path} has no rows of data below its header ({header}). The first row names the columns.")
    if merged:
        warn(f'{path}, row {listing(merged, 5)} looks like several rows in one cell. Check for a stray " at its start.')


def _unnamed(place: int) -> str:
    return f"(column {place + 1})"


def _names(header: Cells, below: Sequence[Cells], is_split: bool) -> list[str]:
    """Give each column a name of its own. One with neither name nor values gets none, and is left out."""
    below = [cells for cells in below if not all(map(is_blank, cells))]
    uses = Counter(place for cells in below for place, cell in enumerate(cells) if not is_blank(cell))
    given = [cell_text(cell) for cell in header]
    while is_split and given and not given[-1] and 2 * uses[len(given) - 1] <= len(below):
        given.pop()  # a final separator, and a cell past it has been pushed there
    names, seen = [], Counter[str]()
    for place, name in enumerate(given):
        seen[name] += 1
        if not name:
            names.append(_unnamed(place) if uses[place] else "")
        else:
            names.append(repeat_of(name, seen[name]) if seen[name] > 1 else name)
    return names


def _holds_rows(cells: Cells, separator: str) -> bool:
    """Say whether every line of a row could be a row itself. In prose, a space follows a comma."""
    lines = separator.join(cells).rstrip(separator).split("\n")
    if len(lines) == 1 or len(cells) == 1:
        return False
    tight = re.compile(rf"{re.escape(separator)}(?=[^ ])")
    return all(len(tight.findall(line)) >= len(cells) - 1 for line in lines)


class Header(NamedTuple):
    merit: tuple[int, int]  # by which separators and sheets are compared
    row: int
    under_full_title: bool = False  # a row that could have been the header was passed over


def column_key(name: str) -> str:
    return fold(name.strip().removesuffix(":"))


def find_header(rows: Sequence[Cells], known: Known) -> Header:
    """The header is the first full row, unless one before it has known names, or a later one is clearly better."""
    texts = [["" if is_blank(cell) else cell_text(cell)[:200] for cell in cells] for cells in rows]
    filled = [[cell for cell in cells if cell] for cells in texts]
    if not (widths := Counter(len(cells) for cells in filled if cells)):
        return Header((0, 0), 0)
    usual = max(widths, key=lambda width: (widths[width], width))
    names = [{*map(fold if _is_caption(cells) else column_key, cells)} & known.keys() for cells in filled]
    weights = [sum(known[name] for name in found) for found in names]
    first = next((i for i, cells in enumerate(filled) if len(cells) >= usual and not _is_caption(cells)), 0)
    named = next((i for i, cells in enumerate(filled) if weights[i] and len(cells) >= min(usual, 2)), first)
    row = named if named <= first or not filled[named - 1] else first
    if row and not weights[row] and weights[row - 1] and len(rows[row - 1]) >= usual:  # some columns have no name
        row -= 1

    start = row
    for later in range(start + 1, len(rows)):
        better = weights[later] > weights[row] and (contrasts := _contrasts(texts, later))
        if better and weights[later] + any(contrasts) >= GIVEN:
            row = later
    # With no known name to go by, only the look of the columns is left.
    if not weights[row] and usual > 1 and len(rows) > row + 4:
        contrasts = _contrasts(texts, row + 1)
        if len(contrasts) >= usual and all(contrasts):
            row += 1
    return Header((weights[row], min(len(filled[row]), usual)), row, row > start)


def _is_caption(cells: Sequence[str]) -> bool:
    """Such as `Exported:,2026-01-02`. A header has a colon after every name, or after none."""
    return bool(cells) and cells[0].endswith(":") and (len(cells) == 1 or not cells[-1].endswith(":"))


def _contrasts(texts: Sequence[Sequence[str]], row: int) -> list[bool]:
    """Say whether each cell of a row stands out from its column. There are none if the row cannot be names."""
    contrasts = []
    for place, name in enumerate(texts[row]):
        if not name:
            continue
        below = [fold(cells[place]) for cells in texts[row + 1 :] if place < len(cells) and cells[place]]
        words = len(name.split())
        if words > 3 or _NUMBER.fullmatch(name) or name.endswith((".", "!", "?")) or fold(name) in below:
            return []
        are_classes = 2 * len({*below}) <= len(below)
        are_unlike = all(_NUMBER.fullmatch(cell) or len(cell.split()) > words for cell in below)
        contrasts.append(bool(below) and (are_classes or are_unlike))
    return contrasts
