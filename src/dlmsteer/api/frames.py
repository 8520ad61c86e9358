"""Results as a data frame."""

from collections.abc import Iterable
from typing import Any

from dlmsteer.io.tables.columns import make_frame
from dlmsteer.tasks.results import Result
from dlmsteer.tasks.runs.records import to_record


def to_frame(results: Iterable[Result], library: str = "polars") -> Any:
    """Return a row for each result, with a run file's columns and the input's others.

    `library` is "polars", "pandas" or "pyarrow".
    """
    rows = [to_record(each) for each in results]
    for row in rows:
        del row["version"]
    return make_frame(rows, library)
