"""A table's rows: the values in their cells, how those read as text, and templates that are filled from them."""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from string import Formatter
from typing import Any

from dlmsteer.errors import InputError
from dlmsteer.io.disk import as_text
from dlmsteer.names import choose
from dlmsteer.text.sentences import sentence_ends

Row = dict[str, Any]

MAX_TEXT_CHARACTERS = 1_000_000
MAX_ROWS = 1_000_000  # of a run's input, and of a workbook
MAX_COLUMNS = 16_384  # as in Excel


class SheetError(str):
    """A workbook's error cell, such as #N/A. It is copied to the output, but reads as blank for a text or a label."""


@dataclass(frozen=True, slots=True)
class SheetNumber:
    """A workbook's cell that is stored as a number, as dates and times are too."""

    value: Any  # what it means: a date, or the text 02134
    number: float  # what the sheet stores
    format: str  # how the sheet shows it, such as "00000" or "yyyy-mm-dd"

    def __str__(self) -> str:
        return cell_text(self.value)


class Separator(str):
    """What stood between the cells of the .csv file that a row came from."""


class TypedRow(Row):
    """A row of plain values, with `sources` that say how each was stored, so that an output can store it alike.

    A column's source is a `SheetNumber`, a `Separator`, or a frame's whole column, in which this row has a `position`.
    """

    __slots__ = ("position", "sources")

    def __init__(self, values: Any, sources: Mapping[str, Any], position: int = 0) -> None:
        super().__init__(values)
        self.sources = sources
        self.position = position

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain dict, so that a whole frame does not travel with each of its rows."""
        return dict, (dict(self),)


def source_of(row: Mapping[str, Any], column: str) -> Any:
    """Return how a cell was stored, as `TypedRow` describes it, or None."""
    return row.sources.get(column) if isinstance(row, TypedRow) else None


def column_names(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the keys of all rows, in order of first appearance."""
    return list(dict.fromkeys(chain.from_iterable(rows)))


def is_missing(value: Any) -> bool:
    """Say whether a value is None, NaN, or pandas' NA or NaT."""
    if value is None or value is getattr(sys.modules.get("pandas"), "NA", None):
        return True
    return not hasattr(value, "__len__") and bool(value != value)  # only NaN and NaT differ from themselves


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


def check_text(text: str) -> str:
    """Return the text, unless it is too long or is not valid Unicode."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"A text is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Split it up.")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise InputError(f"The text {text[:30]!a} is not valid Unicode: it has a lone surrogate. Save it as UTF-8.")
    return text


class Template:
    """Text in which `{column}` stands for a cell, `{column:50w}` for its first 50 words, and `:2s` for sentences."""

    def __init__(self, spec: str) -> None:
        advice = "Write {column}, or {column:50w} for its first 50 words, and double a literal brace."
        try:
            self._parts = list(Formatter().parse(spec))
        except ValueError as error:
            raise InputError(f"Cannot read the template: {error}. {advice}") from None
        self.fields = [field for _, field, _, _ in self._parts if field is not None]
        has_conversion = any(conversion for *_, conversion in self._parts)  # as in {text!r}
        has_bad_limit = any(limit and not re.fullmatch(r"[1-9]\d{0,5}[ws]", limit) for _, _, limit, _ in self._parts)
        if has_conversion or has_bad_limit or not self.fields or "" in self.fields:
            raise InputError(f"Cannot read the template {spec!r}. {advice}")

    def fill(self, row: Row) -> str:
        """Return the prompt, which is empty if all of its cells are."""
        prompt = ""
        has_content = False
        for literal, field, limit, _ in self._parts:
            cell = "" if field is None else cell_text(row[choose(field, row, "column in the template,")])
            prompt += literal + (_shortened(cell, limit) if limit else cell)
            has_content |= bool(cell)
        return prompt if has_content else ""


def _shortened(text: str, limit: str) -> str:
    """Keep the first words or sentences of a text, for a limit such as "50w" or "2s"."""
    count = int(limit[:-1])
    if limit.endswith("w"):
        return " ".join(text.split()[:count])
    end = next(islice(sentence_ends(text), count - 1, None), len(text))
    return text[:end]
