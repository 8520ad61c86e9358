"""Visitors' own files: a table to review or to learn from, or a saved attribute."""

import hashlib
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dlmsteer import Attribute, InputError, Model, fit, load_attribute
from dlmsteer.errors import collecting_warnings, first_line, warn
from dlmsteer.io.rows import Row, TypedRow, cell_text, source_of
from dlmsteer.io.tables import Table, in_sheet, read_table
from dlmsteer.io.writing import WRITERS
from dlmsteer.names import choose, fold
from dlmsteer.server.service import check_fits

MAX_CHARACTERS = 20_000_000  # a small workbook or Parquet file can unpack to any size
MAX_CLASSES = 20
MAX_REVIEWED_ROWS = 1000
MAX_REVIEWED_CHARACTERS = 400_000  # a browser gives a page 5 MB to keep its review in
KEPT_UPLOADS = 256
KEPT_CHARACTERS = 200_000_000
_CELL_CHARACTERS = 20  # the size that an empty cell counts as
_CLASS_CHARACTERS = 1_000_000  # the size that one class's scores count as


@dataclass(frozen=True)
class Upload:
    """An attribute, or a table with its rows, that a visitor sent."""

    name: str
    key: str  # the same whenever its owner sends it, so that a review outlasts a restart
    size: int  # in characters
    attribute: Attribute | None = None
    table: Table = field(default_factory=lambda: Table("", [], iter(())))
    rows: tuple[Row, ...] = ()
    content: bytes = b""  # from which another sheet can be read
    owner: str = ""  # a secret of the page that sent it

    @classmethod
    def read(cls, name: str, content: bytes, owner: str, model: Model, sheet: str | None = None) -> "Upload":
        with _on_disk(name, content) as path:
            if path.suffix == ".safetensors":
                attribute = load_attribute(path, model)
                check_fits(attribute, model)
                warn(f"Loaded {name}, with the classes {', '.join(attribute.classes)}.")
                return cls(name, _key(owner, content), len(attribute.classes) * _CLASS_CHARACTERS, attribute)
            table = read_table(in_sheet(path, sheet))
            rows = []
            size = len(content)
            for row in table.rows:
                size += sum(len(str(cell)) + _CELL_CHARACTERS for cell in row.values())
                if size > MAX_CHARACTERS:
                    raise InputError(f"{name} is over this page's limit of {MAX_CHARACTERS:,} characters.")
                rows.append(row)
        key = _key(owner, content, path.suffix, table.sheet)
        return cls(name, key, size, None, replace(table, name=name), tuple(rows), content, owner)

    def obvious_column(self, names: Sequence[str]) -> str | None:
        """Return the one column that has one of these names."""
        try:
            return self.table.find(names)
        except InputError:  # several would do, so the visitor picks
            return None

    def fitted(self, model: Model, text_column: str, label_column: str) -> "Upload":
        """Count the table into an attribute, and tell which rows were used and whether they are enough."""
        if text_column == label_column:
            raise InputError("The texts and their labels must be in different columns.")
        labels = [fold(text) for text in map(cell_text, self._cells(label_column)) if text]
        distinct = len(set(labels))
        if distinct > MAX_CLASSES:
            raise InputError(
                f"{label_column} has {distinct:,} different values in {len(labels):,} rows, so it does not look like "
                f"labels. Pick a column with 2 to {MAX_CLASSES} classes, each of several texts."
            )
        table: Any = replace(self.table, rows=iter(self.rows))
        # It is never saved or shared, so even a few rows may count in full.
        attribute = fit(table, model, text_column=text_column, label_column=label_column, min_docs=1)
        report = attribute.describe(1)
        counts = {name: stats["texts"] for name, stats in report["classes"].items()}
        by_class = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        warn(f"Used {sum(counts.values()):,} of the {len(self.rows):,} rows of {self.name}: {by_class}.")
        for message in report["warnings"]:
            warn(message)
        return Upload(self.name, _key(self.key, text_column, label_column), len(counts) * _CLASS_CHARACTERS, attribute)

    def texts(self, column: str) -> list[str]:
        """Return a column's texts to review, with their outer spaces."""
        texts = [cell if type(cell) is str else cell_text(cell) for cell in self._cells(column)]
        if len(texts) > MAX_REVIEWED_ROWS or sum(map(len, texts)) > MAX_REVIEWED_CHARACTERS:
            raise InputError(
                f"This page reviews at most {MAX_REVIEWED_ROWS:,} rows and {MAX_REVIEWED_CHARACTERS:,} characters. "
                f"Split {self.name}, or give it to the command dlmsteer rewrite."
            )
        return texts

    def with_review(self, reviews: Sequence[Mapping[str, Any]], suffix: str) -> bytes:
        """Return a file of the rows in their own order, each followed by its review."""
        if len(reviews) != len(self.rows):
            raise InputError(f"{self.name} has {len(self.rows):,} rows, and the review has {len(reviews):,}.")
        suffix = choose(suffix, WRITERS, "format")
        with TemporaryDirectory() as folder:
            path = Path(folder, f"reviewed{suffix}")
            WRITERS[suffix](map(_with_review_columns, self.rows, reviews), path)
            return path.read_bytes()

    def _cells(self, column: str) -> list[Any]:
        column = column if column in self.table.columns else choose(column, self.table.columns, "column")
        return [row.get(column) for row in self.rows]


class Uploads:
    """An LRU cache of uploads. Only the page that sent one knows its key."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, Upload] = OrderedDict()

    def add(self, upload: Upload) -> None:
        self._kept[upload.key] = upload
        self._kept.move_to_end(upload.key)
        while len(self._kept) > KEPT_UPLOADS or sum(kept.size for kept in self._kept.values()) > KEPT_CHARACTERS:
            self._kept.popitem(last=False)

    def __getitem__(self, key: str) -> Upload:
        if key not in self._kept:
            raise InputError("The server no longer has your file. Upload it again, and your work here will stay.")
        self._kept.move_to_end(key)
        return self._kept[key]


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _with_review_columns(row: Row, review: Mapping[str, Any]) -> Row:
    """Append a review to a row. As in a run file, a column whose name is taken gets the prefix input_."""
    cells = {}
    sources = {}
    for name, cell in row.items():
        free = name
        while free in review or free in cells or (free != name and free in row):
            free = f"input_{free}"
        cells[free] = cell
        sources[free] = source_of(row, name)
    return TypedRow({**cells, **review}, sources, getattr(row, "position", 0))


@contextmanager
def _on_disk(name: str, content: bytes) -> Iterator[Path]:
    """Yield a temporary file with this content. Errors and warnings show `name`, and no path or parser's words."""
    with TemporaryDirectory() as folder, collecting_warnings() as warnings:
        suffix = re.search(r"\.[a-z]{1,12}\Z", name.lower())
        path = Path(folder, f"upload{suffix[0] if suffix else ''}")
        path.write_bytes(content)
        try:
            yield path
        except InputError as error:
            message = str(error)
            cause = error.__context__
            if cause and not isinstance(cause, InputError):
                message = message.replace(f": {first_line(cause)}", "").replace(f" ({first_line(cause)})", "")
            raise InputError(f"{message.replace(str(path), name).rstrip('.')}.") from None
    for message in warnings:
        warn(message.replace(str(path), name))
