"""Templates, which turn a row into a prompt."""

import re
from itertools import islice
from string import Formatter

from dlmsteer.errors import InputError
from dlmsteer.io.tables import Row, cell_text
from dlmsteer.names import choose
from dlmsteer.text.sentences import sentence_ends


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
