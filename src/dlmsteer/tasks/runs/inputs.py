"""What users give as inputs: texts, conversations, token ids, or a table."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from narwhals.typing import IntoFrame

from dlmsteer.errors import InputError, listing
from dlmsteer.io.rows import MAX_ROWS, Row, Template, cell_text, is_blank
from dlmsteer.io.tables import Table, frame_rows, rows_of_columns, table_of, with_index_as_columns, without_totals
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose

MAX_CELLS = 20_000_000  # a run's input is held in memory
MAX_CHARACTERS = 500_000_000
Inputs = str | os.PathLike[str] | IntoFrame | Iterable[str | Mapping[str, Any] | Sequence[Any]]
Pairs = str | os.PathLike[str] | IntoFrame | Iterable[Sequence[str]]

_NO_TEXT = "The row has no text."
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Input(NamedTuple):
    text: str
    columns: Row  # the row's other columns, which go into the output
    history: Sequence[tuple[str, str]] = ()  # the role and content of each earlier message
    error: str | None = None  # why the row has no usable text, so that it fails alone


def read_inputs(
    given: Inputs, vocabulary: Vocabulary, text_column: str | None = None, template: str | None = None
) -> list[Input]:
    """Read one input for each text, conversation, list of token ids or row."""
    if text_column and template:
        raise InputError("A template names its own columns, so drop --text-column.")
    parsed = None if template is None else Template(template)
    if isinstance(given, os.PathLike) or frame_rows(given) is not None:
        items: Any = with_index_as_columns(given)
    else:
        items = _as_list(given)
        if items and not (text_column or parsed) and all(map(_is_message, items)):
            return [_conversation(items)]
    table = table_of(items, parsed.fields if parsed else [text_column])
    if table:
        return _from_table(table, text_column, parsed)
    return [_from_item(item, parsed, vocabulary) for item in items]


def read_pairs(given: Pairs) -> list[tuple[str, str]]:
    """Return the examples of a style, each a text and its rewrite, from pairs or a table's columns before and after."""
    pairs: Any = rows_of_columns(given) if isinstance(given, Mapping) else given
    table = table_of(Path(given) if isinstance(given, str) else pairs, ["before", "after"])
    if table:
        before = table.find(["before"])
        after = table.find(["after"])
        if not (before and after):
            raise InputError(f"Examples need the columns before and after. Those given are: {listing(table.columns)}.")
        pairs = [(cell_text(row.get(before)), cell_text(row.get(after))) for row in without_totals(table)]
    pairs = [() if isinstance(pair, str) else tuple(pair) for pair in pairs]
    for pair in pairs:
        if len(pair) != 2 or not all(isinstance(text, str) and text.strip() for text in pair):
            raise InputError("Each example needs two texts: one before rewriting, and one after.")
    return [(before.strip(), after.strip()) for before, after in pairs]


def _as_list(given: Any) -> list[Any]:
    """List the inputs that are in memory. Among rows, a missing one becomes an empty row."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return [given]
    items = list(islice(rows_of_columns(given) if isinstance(given, Mapping) else given, MAX_ROWS + 1))
    if len(items) > MAX_ROWS:
        raise InputError(f"There are more than the limit of {MAX_ROWS:,} inputs. Split them up.")
    if any(isinstance(item, Mapping) for item in items):
        return [{} if is_blank(item) else item for item in items]
    return items


def _from_item(item: Any, template: Template | None, vocabulary: Vocabulary) -> Input:
    """Read a text, a conversation or a list of token ids."""
    if isinstance(item, str):
        return _from_text(item, template)
    if not isinstance(item, list | tuple):
        return Input("", {}, error=_NO_TEXT if is_blank(item) else f"Expected text but found {item!r:.60}.")
    if not (item and all(isinstance(token, int) for token in item)):
        return _conversation(item)
    if not all(0 <= token < len(vocabulary.texts) for token in item):
        raise InputError(f"A prompt's token ids must be this model's, from 0 to {len(vocabulary.texts) - 1}.")
    return _from_text(vocabulary.tokenizer.decode(item, skip_special_tokens=True), template)


def _from_text(text: str, template: Template | None) -> Input:
    """Put a text into the template. With none, an empty text asks for a sample with no prompt."""
    if template is None:
        return Input(text, {})
    return _from_row(template.fill({"text": text, "prompt": text, "input": text}), {})


def _from_row(text: str, columns: Row) -> Input:
    return Input(text, columns, error=None if text else _NO_TEXT)


def _from_table(table: Table, text_column: str | None, template: Template | None) -> list[Input]:
    """Take each row's text from its column, or from the template. The row keeps its other cells, for the output."""
    column = "" if template else table.text_column(text_column)
    column_of_field = {field: table.find([field]) for field in template.fields} if template else {}
    inputs = []
    for row in _rows_within_limits(table):
        if template:
            cells = dict.fromkeys(table.columns) | row  # a row of JSON may lack a column
            text = template.fill(cells | {field: cells[name] for field, name in column_of_field.items() if name})
        else:
            text = cell_text(row.pop(column, None))
        inputs.append(_from_row(re.sub(r"\r\n?", "\n", text) if table.is_delimited else text, row))
    return inputs


def _rows_within_limits(table: Table) -> list[Row]:
    rows = []
    cells = characters = 0
    for row in table.rows:
        rows.append(row)
        cells += len(row)
        characters += sum([len(cell) for cell in row.values() if isinstance(cell, str | bytes | list)])
        if len(rows) > MAX_ROWS or cells > MAX_CELLS or characters > MAX_CHARACTERS:
            raise InputError(
                f"There is more in {table.name} than the limit of {MAX_ROWS:,} rows, {MAX_CELLS:,} cells "
                f"and {MAX_CHARACTERS:,} characters. Split it up."
            )
    return rows


def _is_message(item: object) -> bool:
    return isinstance(item, Mapping) and item.keys() >= {"role", "content"}


def _conversation(messages: Sequence[Any]) -> Input:
    """Take the user's last message as the text, and the others as its history."""
    if not all(map(_is_message, messages)):
        raise InputError("A conversation is a list of messages, each with a role and a content.")
    turns = [(_ROLES[choose(str(message["role"]), _ROLES, "role")], message["content"]) for message in messages]
    spoken = [number for number, (role, _) in enumerate(turns) if role != "system"]
    if not spoken or turns[spoken[-1]][0] != "user":
        raise InputError("The last message must be the user's.")
    _, text = turns.pop(spoken[-1])
    return Input(text, {}, tuple(turns))
