"""Reading one sheet of an xlsx workbook, at a cost that the file's size bounds."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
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
from dlmsteer.io.grids import LOOKAHEAD, Cells, KnownNames, find_header, rows_under_header
from dlmsteer.io.rows import MAX_ROWS, Row, SheetError, SheetNumber, TypedRow
from dlmsteer.names import choose

MAX_UNPACKED = 200_000_000  # bytes of XML, and then characters of cells
_CELL_COST = 10  # what a cell, and next a row, count toward that limit, since an empty one takes time too
_ROW_COST = 100
_TAGS_PER_BYTE = 5  # a real sheet has under 2 XML tags for each packed byte
_FREE_TAGS = 200_000  # in a whole workbook, beyond that rate. More mark a zip bomb
_ADVICE = "Delete its unused rows and columns, or save it as CSV."
_CODE_FORMAT = re.compile(r'(?:"[^"]*"|\\.|[-0 ()/+])+')  # digits and fixed characters, as in 00000-0000


class Workbook(ExcelReader):
    """openpyxl's reader, which refuses to yield more than `MAX_UNPACKED` characters of cells in all."""

    def __init__(self, path: Path) -> None:
        warnings.filterwarnings("ignore", module="openpyxl")  # it lists the features that it would lose on saving
        self._path = path
        self._budget = MAX_UNPACKED
        file = io.BytesIO(path.read_bytes())
        with self._explaining_damage():
            _check_archive(file, path)
            super().__init__(file, read_only=True, data_only=True, keep_links=False)
            self.read()
        self._sheets = {sheet.title: sheet for sheet in self.wb.worksheets}
        if not self._sheets:
            raise InputError(f"There are no rows of data in {path}.")
        visible = [name for name, sheet in self._sheets.items() if sheet.sheet_state == "visible"]
        self.visible_sheets = tuple(visible or self._sheets)

    def choose_sheet(self, given: str | None, text_names: KnownNames) -> str:
        """Return the name of the given sheet, or else of the active one, unless another has the column of texts."""
        if given is not None:
            return choose(given, self._sheets, "sheet")
        ranks = {}
        for name in self.visible_sheets:
            head = list(islice(self._grid(name), LOOKAHEAD))
            ranks[name] = find_header(head, text_names).evidence if len(head) > 1 else -1  # no data: it comes last
        best = max(ranks, key=lambda name: (ranks[name], self._sheets[name] is self.wb.active))
        rivals = [name for name in ranks if name != best and ranks[name] == ranks[best]]
        if rivals:
            warn(f"Reading only the sheet {best!r} of {self._path}, not {listing(rivals)}. --sheet names another.")
        return best

    def rows(self, sheet: str, known: KnownNames) -> Iterator[Row]:
        """Yield a sheet's rows as plain values, which remember their number formats."""
        for row in rows_under_header(self._grid(sheet), self._path, known):
            numbers = {name: cell for name, cell in row.items() if isinstance(cell, SheetNumber)}
            yield TypedRow(row | {name: number.value for name, number in numbers.items()}, numbers)

    def _grid(self, sheet: str) -> Iterator[Cells]:
        """Yield each row as far as its last cell, from the first row that has a value."""
        return dropwhile(lambda cells: all(cell is None for cell in cells), self._cells(self._sheets[sheet]))

    def _cells(self, sheet: Any) -> Iterator[Cells]:
        sheet.reset_dimensions()  # the declared size may be anything
        with self._explaining_damage():
            for cells in sheet.iter_rows():
                values = [None if cell is EMPTY_CELL else _cell_value(cell) for cell in cells]
                characters = sum(len(value) for value in values if isinstance(value, str))
                self._budget -= _ROW_COST + _CELL_COST * len(values) + characters
                if self._budget < 0:
                    raise InputError(f"The cells of {self._path} are over the limit for a workbook. {_ADVICE}")
                yield values

    def read_strings(self) -> None:
        """Read the shared strings as they are stored.

        This overrides openpyxl's method, which deletes "x005F_", and so makes a literal "_x000D_" look like an escape.
        """
        part = self.package.find(SHARED_STRINGS)
        if part is None:
            return
        namespace = f"{{{SHEET_MAIN_NS}}}"
        with self.archive.open(part.PartName.removeprefix("/")) as content:
            for _, node in iterparse(content):
                if node.tag == f"{namespace}si":  # a string: a text <t>, or runs <r> that each have one
                    pieces = [node, *node.findall(f"{namespace}r")]
                    self.shared_strings.append("".join(piece.findtext(f"{namespace}t", "") for piece in pieces))
                    node.clear()

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # a damaged file raises whatever zlib, the XML parser or openpyxl met first
            raise InputError(
                f"Cannot read {self._path} as a workbook: {first_line(error)}. "
                "Save it as .xlsx again, with no password."
            ) from None


def _check_archive(file: BinaryIO, path: Path) -> None:
    """Refuse a workbook that would take too long to parse. Unpacking alone is quick."""
    with zipfile.ZipFile(file) as archive:
        parts = [part for part in archive.infolist() if not part.filename.startswith("xl/media/")]
        if sum(part.file_size for part in parts) > MAX_UNPACKED:
            raise InputError(f"{path} is over the limit of {MAX_UNPACKED // 10**6} MB once unpacked. {_ADVICE}")
        excess_tags = 0
        for part in parts:
            tags = rows = 0
            with archive.open(part) as content:
                while chunk := content.read(1 << 20):
                    tags += chunk.count(b"<")
                    rows += chunk.count(b"</c></row>")
            if rows > MAX_ROWS + 1:  # and a header
                raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows for a workbook. {_ADVICE}")
            excess_tags += max(0, tags - _TAGS_PER_BYTE * part.compress_size)
            if excess_tags > _FREE_TAGS:
                raise InputError(f"{path} unpacks to far more than a workbook of its size holds. {_ADVICE}")


def _cell_value(cell: Any) -> Any:
    """Return a cell's text or truth value, or a `SheetNumber` for a number, a date or a time."""
    value = cell.value
    if isinstance(value, str):
        return SheetError(value) if cell.data_type == "e" else unescape(value)
    if value is None or isinstance(value, bool):
        return value
    number_format = cell.number_format
    if isinstance(value, int | float):
        return SheetNumber(_padded_code(value, number_format) or value, value, number_format)
    is_midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    is_date = is_midnight and is_datetime(number_format) == "date"
    return SheetNumber(value.date() if is_date else value, to_excel(value), number_format)


def _padded_code(number: float, number_format: str) -> str | None:
    """Return the text of a number that its format pads with zeros, such as 02134 for the format 00000."""
    if number < 0 or number % 1 or len(number_format) > 255 or not _CODE_FORMAT.fullmatch(number_format):
        return None
    parts = re.findall(r'"[^"]*"|\\.|.', number_format)  # each is a 0, or fixed text
    zeros = parts.count("0")
    if zeros < 2:
        return None
    digits = str(int(number)).zfill(zeros)
    leading = len(digits) - zeros + 1  # the first 0 takes the digits that the others cannot
    digit_groups = iter([digits[:leading], *digits[leading:]])
    return "".join(next(digit_groups) if part == "0" else part.strip('"').removeprefix("\\") for part in parts)
