"""Reading users' tables as they really save or hold them, and writing ours."""

from dlmsteer.io.tables.cells import Row, cell_text, check_text
from dlmsteer.io.tables.reading import (
    LABEL_COLUMNS,
    TEXT_COLUMNS,
    Table,
    in_sheet,
    read_table,
    table_of,
    without_totals,
)

__all__ = [
    "LABEL_COLUMNS",
    "TEXT_COLUMNS",
    "Row",
    "Table",
    "cell_text",
    "check_text",
    "in_sheet",
    "read_table",
    "table_of",
    "without_totals",
]
