"""Streaming the rows of users' tables, as they really save them."""

from dlmsteer.tables.cells import Row, cell_text, check_text
from dlmsteer.tables.reading import LABEL_COLUMNS, read_table

__all__ = ["LABEL_COLUMNS", "Row", "cell_text", "check_text", "read_table"]
