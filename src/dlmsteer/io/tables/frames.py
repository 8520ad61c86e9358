"""Tables in memory: data frames of any library that narwhals knows, and Hugging Face data sets."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from typing import Any

import narwhals.stable.v2 as nw

from dlmsteer.errors import InputError, first_line, listing
from dlmsteer.io.disk import as_text
from dlmsteer.io.tables.cells import Row, TypedRow, source_of
from dlmsteer.names import choose

_BATCH = 200  # rows made into objects at once. A frame may share one long text among all of its rows


def frame_rows(source: Any) -> Iterator[Row] | None:
    """Return the rows of a data frame, a column of one or a data set, and None for anything else."""
    datasets = sys.modules.get("datasets")  # whoever has a data set has imported this
    if datasets and isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise InputError(
            f"This data set has the splits {listing(source)}. Pick one, as in data[{next(iter(source))!r}]."
        )
    if datasets and isinstance(source, datasets.Dataset | datasets.IterableDataset):
        names = {key: each.names for key, each in (source.features or {}).items() if hasattr(each, "names")}
        return (_with_class_names(row, names) for row in source.with_format(None))
    try:
        frame = nw.from_native(source, pass_through=True, allow_series=True)
    except nw.exceptions.NarwhalsError as error:
        raise InputError(f"Cannot read the data frame: {first_line(error)}") from None
    if isinstance(frame, nw.Series):
        return typed_rows(frame.alias("text").to_frame())
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    return typed_rows(frame) if isinstance(frame, nw.DataFrame) else None


def _with_class_names(row: Row, names: Mapping[str, Sequence[str]]) -> Row:
    """A data set numbers its classes, and gives -1 to a row with none."""
    return row | {key: own[row[key]] if row[key] in range(len(own)) else None for key, own in names.items()}


def typed_rows(frame: nw.DataFrame[Any]) -> Iterator[Row]:
    columns = {str(column.name): column for column in frame.clone().iter_columns()}  # the user may change theirs
    for start in range(0, len(frame), _BATCH):
        batch = [_values(column[start : start + _BATCH]) for column in columns.values()]
        for position, cells in enumerate(zip(*batch, strict=True), start):
            yield TypedRow(zip(columns, cells, strict=True), columns, position)


def _values(column: Any) -> list[Any]:
    """pandas has several kinds of missing value, and each becomes None."""
    return [None if gap else value for value, gap in zip(column.to_list(), column.is_null().to_list(), strict=True)]


def with_index_as_columns(source: Any) -> Any:
    """Make columns of the named levels of a pandas index, and leave anything else as it is."""
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(source, pandas.DataFrame | pandas.Series)):
        return source
    frame = source.to_frame("text") if isinstance(source, pandas.Series) else source
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else source


def rows_of_columns(columns: Mapping[Any, Any]) -> list[Row]:
    """Read a list of values per column. Any other mapping, such as {"text": "Hi"}, is one row."""
    if not all(hasattr(cells, "__len__") and not isinstance(cells, str | Mapping) for cells in columns.values()):
        return [dict(columns)]
    if len({*map(len, columns.values())}) > 1:
        lengths = listing(f"{name} has {len(cells):,}" for name, cells in columns.items())
        raise InputError(f"The columns of a table must have equally many values, but {lengths}.")
    lists = [cells.tolist() if hasattr(cells, "tolist") else cells for cells in columns.values()]
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*lists, strict=True)]


# From rows to a data frame, with no value changed on the way.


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
