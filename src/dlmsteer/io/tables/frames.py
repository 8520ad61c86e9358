"""Tables in memory: data frames of any library that narwhals knows, and Hugging Face data sets."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw

from dlmsteer.errors import InputError, first_line, listing
from dlmsteer.io.tables.cells import Row, TypedRow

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
