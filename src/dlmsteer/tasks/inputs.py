"""The rows of an input file, and the templates that turn them into prompts."""

import re
from itertools import islice
from pathlib import Path
from string import Formatter
from typing import NamedTuple

from dlmsteer.errors import InputError
from dlmsteer.names import choose
from dlmsteer.sentences import sentence_ends
from dlmsteer.tables import Row, cell_text, read_table

MAX_ROWS = 1_000_000


class Input(NamedTuple):
    text: str
    columns: Row  # the row's other columns, which go into the output


class Template:
    """Text in which `{column}` stands for a cell, `{column:50w}` for its first 50 words, and `:2s` for sentences."""

    def __init__(self, spec: str) -> None:
        advice = "Write {column}, or {column:50w} for its first 50 words, and double a literal brace."
        try:
            self._parts = list(Formatter().parse(spec))
        except ValueError as error:
            raise InputError(f"Cannot read the template: {error}. {advice}") from None
        self.fields = [field for _, field, _, _ in self._parts if field is not None]
        odd = any(
            conversion or not re.fullmatch(r"([1-9]\d{0,5}[ws])?", limit or "")
            for _, _, limit, conversion in self._parts
        )
        if odd or not self.fields or not all(self.fields):
            raise InputError(f"Cannot read the template {spec!r}. {advice}")

    def fill(self, row: Row) -> str:
        """Return the prompt, which is empty if all of its cells are."""
        prompt, cells = "", ""
        for literal, field, limit, _ in self._parts:
            cell = "" if field is None else cell_text(row[choose(field, row, "column in the template,")])
            cell = _opening(cell, int(limit[:-1]), limit[-1]) if limit else cell
            prompt, cells = prompt + literal + cell, cells + cell
        return prompt if cells else ""


def _opening(text: str, count: int, unit: str) -> str:
    if unit == "w":
        return " ".join(text.split()[:count])
    return text[: next(islice(sentence_ends(text), count - 1, None), None)]


def read_inputs(path: Path, text_column: str | None = None, template: Template | None = None) -> list[Input]:
    if text_column and template:
        raise InputError("A template names its own columns, so drop --text-column.")
    table = read_table(path, template.fields if template else [text_column])
    column = None if template else table.text_column(text_column)
    inputs: list[Input] = []
    for row in table.rows:
        if len(inputs) == MAX_ROWS:
            raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Split it into several runs.")
        if template:
            inputs.append(Input(template.fill(dict.fromkeys(table.columns) | row), row))
        else:
            inputs.append(Input(cell_text(row.get(column or "")), {k: v for k, v in row.items() if k != column}))
    return inputs
