"""Tables in memory: data frames of any library that narwhals knows, and Hugging Face data sets."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import narwhals.stable.v2 as nw
import polars as pl

from dlmsteer.errors import InputError, first_line, listing
from dlmsteer.files.tables.cells import Row
from dlmsteer.text.names import choose

_BATCH = 10_000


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
        return ({"text": value} for value in _values(frame))
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    return _rows(frame) if isinstance(frame, nw.DataFrame) else None


def _with_class_names(row: Row, names: Mapping[str, Sequence[str]]) -> Row:
    """A data set numbers its classes, and gives -1 to a row with none."""
    return row | {key: own[row[key]] if row[key] in range(len(own)) else None for key, own in names.items()}


def _rows(frame: nw.DataFrame[Any]) -> Iterator[Row]:
    for start in range(0, len(frame), _BATCH):
        for cells in zip(*map(_values, frame[start : start + _BATCH].iter_columns()), strict=True):
            yield dict(zip(map(str, frame.columns), cells, strict=True))


def _values(column: Any) -> list[Any]:
    """pandas has several kinds of missing value, and each becomes None."""
    return [None if gap else value for value, gap in zip(column.to_list(), column.is_null().to_list(), strict=True)]


def columns_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def make_frame(rows: Sequence[Row], library: str) -> Any:
    library = choose(library, ("polars", "pandas", "pyarrow"), "library")
    if find_spec(library) is None:
        raise InputError(f"This needs {library}. Install it, or ask for polars.")
    if library == "polars":  # which makes text of a column of mixed types only when told to
        return pl.DataFrame(columns_of(rows), strict=False)
    return nw.from_dict(columns_of(rows), backend=nw.Implementation.from_string(library)).to_native()  # type: ignore[arg-type]
