"""Reading one sheet of an xlsx workbook, at a cost that the file's size bounds."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, BinaryIO

from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from dlmsteer.errors import InputError, first_line, listing, warn
from dlmsteer.io.tables.cells import MAX_ROWS, Row, SheetError, SheetNumber, TypedRow
from dlmsteer.io.tables.grids import LOOKAHEAD, Cells, Known, find_header, rows_under_header
from dlmsteer.io.tables.reading import LABEL_COLUMNS, Table
from dlmsteer.names import choose

MAX_UNPACKED = 200_000_000  # bytes of XML, and then characters of cells
_CELL_COST, _ROW_COST = 10, 100  # in characters, since an empty one takes time too
_FREE_TAGS, _TAGS_PER_BYTE = 200_000, 5  # a real sheet has under 2 XML tags for each packed byte
_ADVICE = "Delete its unused rows and columns, or save it as CSV."
_CODE_FORMAT = re.compile(r'(?:"[^"]*"|\\.|[-0 ()/+])+')  # digits and fixed characters, as in 00000-0000


def read_workbook(path: Path, known: Known, sheet: str | None) -> Table:
    """Read the named sheet, or else the active one, unless another has the column of texts."""
    warnings.filterwarnings("ignore", module="openpyxl")  # it lists the features that it would lose on saving
    file = io.BytesIO(path.read_bytes())
    with _as_workbook(path):
        _check_archive(file, path)
        book = _Workbook(file, path)
    sheets = {each.title: each for each in book.wb.worksheets}
    visible = [name for name, each in sheets.items() if each.sheet_state == "visible"] or list(sheets)
    wanted = {name: weight for name, weight in known.items() if name not in LABEL_COLUMNS}
    merit = {}
    for name in visible if sheet is None else [choose(sheet, sheets, "sheet")]:
        head = list(islice(book.grid(sheets[name]), LOOKAHEAD))
        merit[name] = (len(head) > 1, find_header(head, wanted).merit[0])
    if not merit:
        raise InputError(f"{path} has no rows of data.")
    best = max(merit, key=lambda name: (merit[name], sheets[name] is book.wb.active))
    rivals = [name for name in merit if name != best and merit[name] == merit[best]]
    if rivals:
        warn(f"Reading only the sheet {best!r} of {path}, not {listing(rivals)}. --sheet names another.")
    rows = map(_typed, rows_under_header(book.grid(sheets[best]), path, known))
    return replace(Table.of_file(path, rows), sheet=best, sheets=tuple(visible))


def _typed(row: Row) -> Row:
    numbers = {name: cell for name, cell in row.items() if isinstance(cell, SheetNumber)}
    return TypedRow(row | {name: cell.value for name, cell in numbers.items()}, numbers)


@contextmanager
def _as_workbook(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged file raises whatever zlib, the XML parser or openpyxl met first
        raise InputError(
            f"Cannot read {path} as a workbook: {first_line(error)}. Save it as .xlsx again, with no password."
        ) from None


def _check_archive(file: BinaryIO, path: Path) -> None:
    """Refuse what would take too long to parse. Unpacking alone is quick."""
    with zipfile.ZipFile(file) as archive:
        parts = [part for part in archive.infolist() if not part.filename.startswith("xl/media/")]
        if sum(part.file_size for part in parts) > MAX_UNPACKED:
            raise InputError(f"{path} is over the limit of {MAX_UNPACKED // 10**6} MB once unpacked. {_ADVICE}")
        spare_tags = _FREE_TAGS
        for part in parts:
            tags = rows = 0
            with archive.open(part) as content:
                while chunk := content.read(1 << 20):
                    tags, rows = tags + chunk.count(b"<"), rows + chunk.count(b"</c></row>")
            if rows > MAX_ROWS + 1:
                raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows for a workbook. {_ADVICE}")
            if (spare_tags := spare_tags - max(0, tags - _TAGS_PER_BYTE * part.compress_size)) < 0:
                raise InputError(f"{path} unpacks to far more than a workbook of its size holds. {_ADVICE}")


class _Workbook(ExcelReader):
    def __init__(self, file: BinaryIO, path: Path) -> None:
        super().__init__(file, read_only=True, data_only=True, keep_links=False)
        self._path, self._budget = path, MAX_UNPACKED
        self.read()

    def read_strings(self) -> None:
        """openpyxl's own version deletes "x005F_", after which an escape and a text that looks like one are alike."""
        if (part := self.package.find(SHARED_STRINGS)) is None:
            return
        item, run, text = (f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("si", "r", "t"))
        with self.archive.open(part.PartName[1:]) as content:
            for _, node in iterparse(content):
                if node.tag == item:
                    self.shared_strings.append("".join(each.findtext(text, "") for each in (node, *node.findall(run))))
                    node.clear()

    def grid(self, sheet: Any) -> Iterator[Cells]:
        """Yield each row as far as its last cell, from the first row that has a value."""
        return dropwhile(lambda cells: all(cell is None for cell in cells), self._rows(sheet))

    def _rows(self, sheet: Any) -> Iterator[Cells]:
        sheet.reset_dimensions()  # the declared size may be anything
        with _as_workbook(self._path):
            for cells in sheet.iter_rows():
                characters = sum(len(cell.value) for cell in cells if cell is not EMPTY_CELL and _is_text(cell))
                self._budget -= _ROW_COST + _CELL_COST * len(cells) + characters
                if self._budget < 0:
                    raise InputError(f"The cells of {self._path} are over the limit for a workbook. {_ADVICE}")
                yield [None if cell is EMPTY_CELL else _content(cell) for cell in cells]


def _is_text(cell: Any) -> bool:
    return isinstance(cell.value, str)


def _content(cell: Any) -> Any:
    value = cell.value
    if _is_text(cell):
        return SheetError(value) if cell.data_type == "e" else unescape(value)
    if value is None or isinstance(value, bool):
        return value
    style = cell.number_format
    if isinstance(value, int | float):
        return SheetNumber(_as_code(value, style) or value, value, style)
    is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time() and is_datetime(style) == "date"
    return SheetNumber(value.date() if is_day else value, to_excel(value), style)


def _as_code(number: float, style: str) -> str | None:
    """Return the text of a number that its format pads with zeros, such as a postcode."""
    if number < 0 or number % 1 or len(style) > 255 or not _CODE_FORMAT.fullmatch(style):
        return None
    parts = re.findall(r'"[^"]*"|\\.|.', style)
    if (places := parts.count("0")) < 2:
        return None
    digits = str(int(number)).zfill(places)
    first = len(digits) - places + 1  # the first place takes the digits that the others cannot
    fill = iter([digits[:first], *digits[first:]])
    return "".join(next(fill) if part == "0" else part.strip('"').removeprefix("\\") for part in parts)
