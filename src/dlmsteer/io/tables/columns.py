"""From rows to a data frame, with no value changed on the way."""

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from typing import Any

import narwhals.stable.v2 as nw

from dlmsteer.errors import InputError
from dlmsteer.io.disk import as_text
from dlmsteer.io.tables.cells import Row, source_of
from dlmsteer.names import choose


def column_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def make_frame(rows: Sequence[Row], library: str) -> Any:
    """A column that came from a frame keeps its type. One that no type can hold is text, or objects in pandas."""
    library = choose(library, ("polars", "pandas", "pyarrow"), "library")
    if find_spec(library) is None:
        raise InputError(f"This needs {library}. Install it, or ask for polars.")
    columns = {}
    for name in column_names(rows):
        column = _from_source(rows, name, library)
        columns[name] = _from_values([row.get(name) for row in rows], library) if column is None else column
    module = import_module(library)
    return module.table(columns) if library == "pyarrow" else module.DataFrame(columns)


def _from_source(rows: Sequence[Any], name: str, library: str) -> Any:
    """Take the rows' cells from the frames that they were read from, if `library` can have them as they are."""
    if not all(isinstance(source_of(row, name), nw.Series) for row in rows):
        return None
    runs = [list(run) for _, run in groupby(rows, lambda row: id(row.sources[name]))]
    with suppress(Exception):  # each library has its own errors for a type that it lacks
        pieces = [run[0].sources[name][[row.position for row in run]].alias(name).to_frame() for run in runs]
        column = nw.concat(pieces)[name]
        if column.implementation is nw.Implementation.from_string(library):
            return column.to_native().reset_index(drop=True) if library == "pandas" else column.to_native()
        if library != "pandas" and column.dtype not in (nw.Object, nw.Unknown):  # pandas makes floats of integers
            return column.to_polars() if library == "polars" else column.to_arrow()
    return None


def _from_values(values: list[Any], library: str) -> Any:
    present = [value for value in values if value is not None]
    kinds = {str if isinstance(value, str) else type(value) for value in present}
    if kinds == {int, float} and all(isinstance(value, float) or abs(value) <= 2**53 for value in present):
        kinds, values = {float}, [None if value is None else float(value) for value in values]
    is_wide = kinds == {int} and not -(2**63) <= min(present) <= max(present) < 2**63
    is_uniform = len(kinds) <= 1 and not is_wide
    if library == "pandas":
        pandas = import_module("pandas")
        nullable = {int: "Int64", bool: "boolean"}.get(next(iter(kinds), str)) if len(present) < len(values) else None
        return pandas.Series(values, dtype=nullable if is_uniform else object)
    column = _polars_column(values, is_uniform)
    return column if library == "polars" else column.to_arrow()


def _polars_column(values: list[Any], is_uniform: bool) -> Any:
    """Values that no one type holds whole become text."""
    import polars as pl  # it is slow to import

    if is_uniform:
        with suppress(Exception, pl.exceptions.PanicException):
            column = pl.Series(values, strict=False)
            if column.null_count() == sum(value is None for value in values) and column.dtype != pl.Object:
                return column
    return pl.Series([None if value is None else as_text(value) for value in values], dtype=pl.String)
