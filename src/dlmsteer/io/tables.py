"""Opening a table, as users really save or hold one, and finding its columns."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw

from dlmsteer.errors import InputError, first_line, listing, warn
from dlmsteer.io.disk import lines_of, read_text
from dlmsteer.io.grids import GIVEN, LOOKAHEAD, OBVIOUS, KnownNames, column_key, read_delimited, repeated_name
from dlmsteer.io.rows import Row, TypedRow, column_names, is_blank
from dlmsteer.names import fold

TEXT_COLUMNS = ("text", "prompt", "sentence", "input", "content", "message", "review", "comment", "body", "smiles")
LABEL_COLUMNS = ("label", "class", "category", "style", "tone", "sentiment", "level", "target")
MAX_UNSTREAMED_BYTES = 200_000_000  # .json and .xlsx files are read whole

_FRAME_BATCH = 200  # rows made into objects at once. A frame may share one long text among all of its rows
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(totals?|sum|count)( rows)?:?( \(?\d+( \w+)?\)?)?")  # "Total: (12 rows)"
_FIGURE = re.compile(r"=.*|\W*|\W*\d[\d\W]*\w*")  # a formula, a dash, or a number with its unit


@dataclass(frozen=True)
class Table:
    """Column names, and the rows, which can be read once."""

    name: str  # for messages
    columns: list[str]
    rows: Iterator[Row]
    is_delimited: bool = False  # CSV or TSV, in whose cells a line break may be the \r\n of the system that saved it
    sheet: str | None = None  # of a workbook: the one that was read
    sheets: tuple[str, ...] = ()  # of a workbook: all that are visible

    def find(self, names: Iterable[str]) -> str | None:
        """Return the column for the first of the `names` that has one, in any letter case. Refuse an ambiguous one."""
        for name in names:
            matches = [column for column in self.columns if column_key(column) == column_key(name)]
            if not matches:
                continue
            if len(matches) > 1 and name not in matches:
                raise InputError(f"Several columns of {self.name} may be {name!r}: {listing(matches)}.")
            if repeated_name(matches[0]) in self.columns:
                raise InputError(f"The header of {self.name} repeats {matches[0]}. Give each column its own name.")
            return name if name in matches else matches[0]
        return None

    def column(self, given: str | None, obvious: Sequence[str], flag: str) -> str:
        """Return the column `given` by the user with `flag`, or else the first that has one of the `obvious` names."""
        column = self.find(obvious if given is None else [given])
        if column is None:
            wanted = f"obvious column for {flag}" if given is None else f"column {given!r}"
            raise InputError(
                f"There is no {wanted} in {self.name}. Its columns are: {listing(self.columns)}. "
                f"Name one with {flag}, or in Python with {flag.lstrip('-').replace('-', '_')}=. "
                "If that row is only a title, give a name from the header below it."
            )
        return column

    def text_column(self, given: str | None) -> str:
        return self.column(given, TEXT_COLUMNS, "--text-column")


@dataclass(frozen=True)
class Sheet:
    """A workbook's path with the name of one sheet. It can stand wherever a table's path does."""

    path: Path
    name: str

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def in_sheet(source: Any, sheet: str | None) -> Any:
    """Attach the choice of --sheet, if there is one, to a workbook's path."""
    if sheet is None:
        return source
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() != ".xlsx":
        raise InputError("Only an .xlsx file has sheets. Drop --sheet.")
    return Sheet(Path(source), sheet)


def table_of(source: Any, expected: Iterable[str | None] = ()) -> Table | None:
    """Open a path, a data frame or a sequence of rows, and return None for anything else.

    A table in memory keeps its empty rows, so that results line up with it.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, os.PathLike):
        return read_table(source, expected)
    if isinstance(source, Sequence) and source and all(isinstance(row, Mapping) for row in source):
        listed = [{str(name): cell for name, cell in row.items()} for row in source]
        return Table("the list of rows", column_names(listed), iter(listed))
    rows = frame_rows(source)
    return None if rows is None else _streamed_table("the data frame", rows)


def read_table(file: os.PathLike[str], expected: Iterable[str | None] = ()) -> Table:
    """Open a file's non-empty rows. The `expected` column names, with the obvious ones, tell a header from a title."""
    path = Path(file)
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a table." if path.is_dir() else f"{path} does not exist.")
    if suffix in (".json", ".xlsx") and path.stat().st_size > MAX_UNSTREAMED_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_UNSTREAMED_BYTES // 10**6} MB for {suffix} files. "
            "Save it as CSV, JSON Lines or Parquet, which are streamed."
        )
    known = {column_key(name): GIVEN for name in expected if name}
    known |= dict.fromkeys(TEXT_COLUMNS + LABEL_COLUMNS, OBVIOUS)
    details: dict[str, Any] = {}
    match suffix:
        case ".csv" | ".tsv":
            rows = read_delimited(path, known)
            details = {"is_delimited": True}
        case ".xlsx":
            from dlmsteer.io.workbooks import Workbook  # openpyxl is slow to import

            book = Workbook(path)
            text_names = {name: weight for name, weight in known.items() if name not in LABEL_COLUMNS}
            sheet = book.choose_sheet(file.name if isinstance(file, Sheet) else None, text_names)
            rows = book.rows(sheet, known)
            details = {"sheet": sheet, "sheets": book.visible_sheets}
        case ".json":
            rows = _read_json(path, known)
        case ".jsonl" | ".ndjson":
            rows = _read_json_lines(path)
        case ".parquet":
            rows = _read_parquet(path)
        case ".txt":
            rows = _read_lines(path, known)
        case _:
            suffixes = ".csv, .tsv, .json, .jsonl, .ndjson, .parquet, .txt, .xlsx"
            raise InputError(f"Cannot read {path}: the file name must end in one of {suffixes}.")
    filled_rows = (row for row in rows if not all(map(is_blank, row.values())))
    return replace(_streamed_table(str(path), filled_rows), **details)


def _streamed_table(name: str, rows: Iterator[Row]) -> Table:
    """Make a table whose columns are the keys of its first rows."""
    head = list(islice(rows, LOOKAHEAD))
    if not head:
        raise InputError(f"There are no rows of data in {name}.")
    return Table(name, column_names(head), chain(head, rows))


def without_totals(table: Table) -> Iterator[Row]:
    """Yield a table's rows, less a spreadsheet's rows of totals such as "Total, 120", which are not data."""
    skipped = 0
    for row, next_row in pairwise(chain(table.rows, [None])):
        assert row is not None
        cells = list(row.values())
        # In the last row, "Total" in the first cell is enough.
        if len(cells) > 1 and (_are_totals(cells) or (next_row is None and _are_totals(cells[:1]))):
            skipped += 1
        else:
            yield row
    if skipped:
        warn(f"Skipped {'the row' if skipped == 1 else f'{skipped:,} rows'} of totals in {table.name}.")


def _are_totals(cells: Iterable[object]) -> bool:
    """Say whether cells hold a word such as Total, and nothing else but figures."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    if any(len(text) > 100 for text in texts):  # prose, on which the patterns would be slow
        return False
    others = [text for text in texts if not _TOTAL.fullmatch(text)]
    return len(others) < len(texts) and all(map(_FIGURE.fullmatch, others))


def _read_lines(path: Path, known: KnownNames) -> Iterator[Row]:
    """Read one text a line, with a warning if the file seems to be a table."""
    head = [line.strip() for line in islice(lines_of(path), LOOKAHEAD) if line.strip()]
    first_cells = re.split(r"[\t,;|]", head[0][:10_000]) if head else []
    has_header = any(fold(cell.strip('"')) in known for cell in first_cells)
    if head and (has_header or all("\t" in line for line in head)):
        suffix = ".tsv" if "\t" in head[0] else ".csv"
        warn(f"{path} looks like a table, but each line of a .txt is one text. To read its columns, name it {suffix}.")
    return ({"text": line.strip()} for line in lines_of(path))


def _read_parquet(path: Path) -> Iterator[Row]:
    import polars as pl  # it is slow to import

    try:
        for batch in pl.scan_parquet(path, glob=False).collect_batches(chunk_size=10_000):
            yield from _typed_rows(nw.from_native(batch))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def _read_json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines_of(path), 1):
        if number == 1 and line.startswith("["):
            raise InputError(f"{path} holds a JSON array, not one object a line. Rename it to .json.")
        if line.strip():
            yield _as_row(_parse_json(line.rstrip(), path, number), f"{path}, line {number}")


def _read_json(path: Path, known: KnownNames) -> Iterator[Row]:
    data = _parse_json(read_text(path), path)
    items = _items_of_object(data, known) if isinstance(data, dict) else data
    if not isinstance(items, list):
        raise InputError(f"{path} must hold a list of objects, or an object with a list of texts per class.")
    for number, item in enumerate(items, 1):
        yield _as_row(item, f"{path}, item {number}")


def _items_of_object(data: dict[str, Any], known: KnownNames) -> Any:
    """Return the rows that a JSON object holds, or None. `orient` names the layouts of pandas' `to_json`."""
    values = list(data.values())
    if data.keys() == {"schema", "data"}:  # orient="table"
        return data["data"]
    if data.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        with suppress(TypeError, ValueError):
            return [dict(zip(map(str, data["columns"]), cells, strict=True)) for cells in data["data"]]
    if all(isinstance(value, dict) for value in values):
        inner_keys = column_names(values)
        if all(map(str.isdigit, data)) or any(fold(key) in known for key in inner_keys):  # orient="index"
            return values
        return [{name: cells.get(key) for name, cells in data.items()} for key in inner_keys]  # orient="columns"
    if not all(isinstance(value, list) for value in values):
        return None
    if len(values) == 1 and not all(isinstance(item, str) for item in values[0]):  # such as {"data": [rows]}
        return values[0]
    # Equally long lists are columns, not classes, if one holds only single words and another holds sentences.
    has_sentences = [any(" " in str(item) for item in items) for items in values]
    has_label_column = len(set(map(len, values))) == 1 and any(has_sentences) and not all(has_sentences)
    if has_label_column or any(fold(key) in known for key in data):
        return rows_of_columns(data)
    return [{"text": text, "label": label} for label, texts in data.items() for text in texts]


def _parse_json(text: str, path: Path, line: int = 1) -> Any:
    """Parse JSON that starts at a `line` of a file. NaN and Infinity become None."""
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        excerpt = text[error.pos :].partition("\n")[0][:30]
        shown = repr(excerpt) if excerpt else "the end"
        raise InputError(f"{where} is not valid JSON: {error.msg}, but found {shown}.") from None
    except (RecursionError, ValueError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else "has a number with too many digits"
        raise InputError(f"The JSON from line {line} of {path} {cause}. Put that value in quotation marks.") from None


def _as_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict | str):
        raise InputError(f'{where} must be an object such as {{"text": "..."}}, not {str(value)[:60]}.')
    return value if isinstance(value, dict) else {"text": value}


def frame_rows(source: Any) -> Iterator[Row] | None:
    """Return the rows of any data frame or series that narwhals knows, or of a Hugging Face data set, or else None."""
    datasets = sys.modules.get("datasets")  # whoever has a data set has imported this
    if datasets and isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        example = f"data[{next(iter(source))!r}]"
        raise InputError(f"This data set has the splits {listing(source)}. Pick one, as in {example}.")
    if datasets and isinstance(source, datasets.Dataset | datasets.IterableDataset):
        return _dataset_rows(source)
    try:
        frame = nw.from_native(source, pass_through=True, allow_series=True)
    except nw.exceptions.NarwhalsError as error:
        raise InputError(f"Cannot read the data frame: {first_line(error)}") from None
    if isinstance(frame, nw.Series):
        frame = frame.alias("text").to_frame()
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    return _typed_rows(frame) if isinstance(frame, nw.DataFrame) else None


def _dataset_rows(dataset: Any) -> Iterator[Row]:
    """Yield rows with their classes' names. A data set numbers its classes, and gives -1 to a row with none."""
    features = dataset.features or {}
    class_names = {column: dict(enumerate(kind.names)) for column, kind in features.items() if hasattr(kind, "names")}
    for row in dataset.with_format(None):
        yield row | {column: names.get(row[column]) for column, names in class_names.items()}


def _typed_rows(frame: nw.DataFrame[Any]) -> Iterator[Row]:
    """Yield a frame's rows as Python values, with None for any missing one. Each notes its columns, to keep types."""
    columns = {str(column.name): column for column in frame.clone().iter_columns()}  # the user may change theirs
    for start in range(0, len(frame), _FRAME_BATCH):
        batch = []
        for column in columns.values():
            piece = column[start : start + _FRAME_BATCH]
            values_and_nulls = zip(piece.to_list(), piece.is_null().to_list(), strict=True)
            batch.append([None if is_null else value for value, is_null in values_and_nulls])
        for position, cells in enumerate(zip(*batch, strict=True), start):
            yield TypedRow(zip(columns, cells, strict=True), columns, position)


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
    if len(set(map(len, columns.values()))) > 1:
        lengths = listing(f"{name} has {len(cells):,}" for name, cells in columns.items())
        raise InputError(f"The columns of a table must have equally many values, but {lengths}.")
    lists = [cells.tolist() if hasattr(cells, "tolist") else cells for cells in columns.values()]
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*lists, strict=True)]
