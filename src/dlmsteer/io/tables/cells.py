"""The values in a table's cells."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dlmsteer.errors import InputError
from dlmsteer.io.disk import as_text

Row = dict[str, Any]

MAX_TEXT_CHARACTERS = 1_000_000
MAX_ROWS = 1_000_000  # of a run's input, and of a workbook


class SheetError(str):
    """A cell such as #N/A. It is carried along, but is neither a text nor a label."""


@dataclass(frozen=True, slots=True)
class SheetNumber:
    """A workbook's cell that is stored as a number, as dates and times are too."""

    value: Any  # what it means: a date, or the text 02134
    number: float
    format: str

    def __str__(self) -> str:
        return cell_text(self.value)


class Separator(str):
    """What stood between the cells of the .csv file that a row came from."""


class TypedRow(Row):
    """Plain values that remember how they were stored, so that a table of the same kind can have them as they were.

    A column's source is a `SheetNumber`, a `Separator`, or a frame's whole column, in which this row has a `position`.
    """

    __slots__ = ("position", "sources")

    def __init__(self, values: Any, sources: Mapping[str, Any], position: int = 0) -> None:
        super().__init__(values)
        self.sources, self.position = sources, position

    def __reduce__(self) -> tuple[Any, ...]:
        """A whole frame does not travel with each of its rows."""
        return dict, (dict(self),)


def source_of(row: Mapping[str, Any], name: str) -> Any:
    return row.sources.get(name) if isinstance(row, TypedRow) else None


def check_text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"A text is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Split it up.")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise InputError(f"The text {text[:30]!a} is not valid Unicode: it has a lone surrogate. Save it as UTF-8.")
    return text


def is_missing(value: Any) -> bool:
    """Say whether a value is None, NaN, or pandas' NA or NaT."""
    if value is None or value is getattr(sys.modules.get("pandas"), "NA", None):
        return True
    return not hasattr(value, "__len__") and bool(value != value)


def is_blank(value: Any) -> bool:
    return (not value or value.isspace()) if isinstance(value, str) else is_missing(value)


def cell_text(value: Any) -> str:
    """Return a cell as trimmed text, which is empty for a blank cell."""
    if isinstance(value, str):
        return "" if isinstance(value, SheetError) else value.strip()
    if isinstance(value, bytes):
        raise InputError(f"Expected text but found the bytes {value[:30]!r}. Decode them first.")
    if hasattr(value, "__len__"):
        raise InputError(f"Expected text but found {str(value)[:60]}. Give each value its own row or column.")
    if is_missing(value):
        return ""
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
