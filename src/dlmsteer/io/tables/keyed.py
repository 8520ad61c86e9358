"""Formats whose rows name their own columns: JSON, JSON Lines and Parquet."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw

from dlmsteer.errors import InputError, first_line
from dlmsteer.io.disk import lines_of, read_text
from dlmsteer.io.tables.cells import Row
from dlmsteer.io.tables.frames import typed_rows
from dlmsteer.io.tables.grids import Known
from dlmsteer.names import fold


def _parse_json(text: str, path: Path, line: int = 1) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        found = text[error.pos :].partition("\n")[0][:30]
        raise InputError(
            f"{where} is not valid JSON: {error.msg}, but found {repr(found) if found else 'the end'}."
        ) from None
    except (RecursionError, ValueError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else "has a number with too many digits"
        raise InputError(f"The JSON from line {line} of {path} {cause}. Put that value in quotation marks.") from None


def _as_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict | str):
        raise InputError(f'{where} must be an object such as {{"text": "..."}}, not {str(value)[:60]}.')
    return value if isinstance(value, dict) else {"text": value}


def read_json_lines(path: Path, known: Known) -> Iterator[Row]:
    for number, line in enumerate(lines_of(path), 1):
        if number == 1 and line.startswith("["):
            raise InputError(f"{path} holds a JSON array, not one object a line. Rename it to .json.")
        if line.strip():
            yield _as_row(_parse_json(line.rstrip(), path, number), f"{path}, line {number}")


def read_json(path: Path, known: Known) -> Iterator[Row]:
    """Read a list of rows, a list of values per column, or a list of texts per class."""
    data = _from_pandas(_parse_json(read_text(path), path), known)
    if isinstance(data, dict) and all(isinstance(values, list) for values in data.values()):
        if len(data) == 1 and not all(isinstance(value, str) for value in chain(*data.values())):
            [data] = data.values()
        elif not (any(fold(key) in known for key in data) or _has_label_column(data)):
            data = [{"text": text, "label": label} for label, texts in data.items() for text in texts]
        elif len({len(values) for values in data.values()}) == 1:
            data = [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]
    if not isinstance(data, list):
        raise InputError(f"{path} must hold a list of objects, or an object with a list of texts per class.")
    for number, value in enumerate(data, 1):
        yield _as_row(value, f"{path}, item {number}")


def _from_pandas(data: Any, known: Known) -> Any:
    """Turn each layout of pandas' `to_json` into a list of rows, and leave any other as it is."""
    if not (isinstance(data, dict) and data):
        return data
    if data.keys() == {"schema", "data"}:
        return data["data"]
    if data.keys() - {"index"} == {"columns", "data"}:
        with suppress(TypeError, ValueError):
            return [dict(zip(map(str, data["columns"]), cells, strict=True)) for cells in data["data"]]
    if not all(isinstance(each, dict) for each in data.values()):
        return data
    inner = list(dict.fromkeys(chain(*data.values())))
    if all(map(str.isdigit, data)) or any(fold(key) in known for key in inner):
        return list(data.values())
    return [{name: cells.get(key) for name, cells in data.items()} for key in inner]


def _has_label_column(lists: dict[str, list[Any]]) -> bool:
    """Equally long lists are columns, not classes, if one holds only single words and another holds sentences."""
    wordy = {any(" " in str(value) for value in values) for values in lists.values()}
    return len({len(values) for values in lists.values()}) == 1 and len(wordy) == 2


def read_parquet(path: Path, known: Known) -> Iterator[Row]:
    import polars as pl  # it is slow to import

    try:
        for batch in pl.scan_parquet(path, glob=False).collect_batches(chunk_size=10_000):
            yield from typed_rows(nw.from_native(batch))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from None
