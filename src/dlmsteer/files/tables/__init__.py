"""Streaming the rows of users' tables, as they really save them."""

from dlmsteer.files.tables.cells import Row, cell_text, check_text
from dlmsteer.files.tables.reading import LABEL_COLUMNS, TEXT_COLUMNS, Table, read_table

__all__ = ["LABEL_COLUMNS", "TEXT_COLUMNS", "Row", "Table", "cell_text", "check_text", "read_table"]
