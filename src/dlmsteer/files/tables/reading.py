"""Opening a table of any format, and finding its columns."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from dlmsteer.errors import InputError, listing
from dlmsteer.files.tables.cells import Row, is_blank
from dlmsteer.files.tables.grids import read_delimited, read_workbook
from dlmsteer.files.tables.keyed import read_json, read_json_lines, read_lines, read_parquet
from dlmsteer.text.names import fold

TEXT_COLUMNS = ("text", "prompt", "sentence", "input", "content", "message", "review", "comment", "body", "smiles")
LABEL_COLUMNS = ("label", "class", "category", "style", "tone", "sentiment", "level", "target")

MAX_UNSTREAMED_BYTES = 200_000_000  # .json and .xlsx files are read whole
_LOOKAHEAD = 50  # rows in which the keys of JSON objects are looked for
_READERS: dict[str, Callable[[Path, Collection[str]], Iterator[Row]]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
    ".txt": read_lines,
}


@dataclass(frozen=True)
class Table:
    """Column names, and the non-empty rows, which can be read once."""

    path: Path
    columns: list[str]
    rows: Iterator[Row]

    def find(self, names: Iterable[str]) -> str | None:
        """Return the column that the first matching name means."""
        for name in names:
            matches = [column for column in self.columns if fold(column) == fold(name)]
            if len(matches) > 1 and name not in matches:
                raise InputError(f"{self.path} has several columns that {name!r} may mean: {listing(matches)}.")
            if matches:
                return matches[0] if len(matches) == 1 else name
        return None

    def column(self, given: str | None, obvious: Sequence[str], flag: str) -> str:
        """Return the column that the user named with `flag`, or else one with an obvious name."""
        found = self.find(obvious if given is None else [given])
        if found is None:
            wanted = f"obvious column for {flag}" if given is None else f"column {given!r}"
            raise InputError(
                f"{self.path} has no {wanted}. Its columns are: {listing(self.columns)}. Name one with {flag}."
            )
        return found

    def text_column(self, given: str | None) -> str:
        return self.column(given, TEXT_COLUMNS, "--text-column")


def read_table(path: Path, expected: Iterable[str | None] = ()) -> Table:
    """Open a table. The `expected` column names, with the obvious ones, tell a header from a title."""
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a table." if path.is_dir() else f"{path} does not exist.")
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise InputError(f"Cannot read {path}: the file name must end in one of {listing(_READERS)}.")
    if suffix in (".json", ".xlsx") and path.stat().st_size > MAX_UNSTREAMED_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_UNSTREAMED_BYTES // 10**6} MB for {suffix} files. "
            "Save it as CSV, JSON Lines or Parquet, which have no limit."
        )
    known = {fold(name) for name in (*TEXT_COLUMNS, *LABEL_COLUMNS, *expected) if name}
    rows = (row for row in _READERS[suffix](path, known) if not all(map(is_blank, row.values())))
    head = list(islice(rows, _LOOKAHEAD))
    if not head:
        raise InputError(f"{path} has no rows of data.")
    return Table(path, list(dict.fromkeys(chain.from_iterable(head))), chain(head, rows))
