"""Small files that unpack to a great deal, and input past a limit, are read or refused under a cap."""

import json
import subprocess
import sys
import zipfile

import polars as pl
import pytest
import xlsxwriter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")

# Each file gets 2 GB and a minute of processor time beyond what is in use, and the process dies if it needs more.
READER = """
import json, pathlib, resource, sys, time
import psutil
from dlmsteer import InputError
from dlmsteer.tasks.runs.inputs import read_inputs

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2 * 10**9, -1))
for name in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 60, -1))
    try:
        outcome = "Read " + "|".join(row.text for row in read_inputs(pathlib.Path(name), None))
    except InputError as error:
        outcome = str(error)
    print(json.dumps([pathlib.Path(name).name, outcome[:500]]), flush=True)
"""
SHEET, STRINGS = "xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"


def workbook(part=SHEET, before="</sheetData>", pieces=(), cell=None):
    """Return what makes a workbook of one prompt, with another `cell`, or with `pieces` of XML put into a part."""

    def make(path):
        with xlsxwriter.Workbook(plain := path.with_suffix(".zip")) as book:
            sheet = book.add_worksheet()
            sheet.write_column(0, 0, ["text", "Hello"])
            if cell:
                sheet.write(*cell)
        with (
            zipfile.ZipFile(plain) as source,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target,
        ):
            for name in source.namelist():
                content = source.read(name).decode()
                at = content.index(before) if name == part else 0
                with target.open(name, "w") as file:
                    for piece in (content[:at], *(pieces if name == part else ()), content[at:]):
                        file.write(piece.encode())

    return make


def text(start, piece, times):
    return lambda path: path.write_text(start + piece * times)


def parquet(cell, rows):
    return lambda path: pl.select(text=pl.repeat(cell, rows, dtype=pl.Categorical)).write_parquet(path)


MEGABYTE = "a" * 10**6
FILES = {
    "far-space.xlsx": (workbook(cell=("XFC1048570", " ")), "Read Hello"),
    "far-word.xlsx": (workbook(cell=("XFC1048570", "note")), "Read Hello|"),
    "far-row.xlsx": (workbook(pieces=['<row r="99999999999"><c><v>1</v></c></row>']), "over the limit"),
    "far-columns.xlsx": (workbook(pieces=['<row><c r="XFD3"/></row>' * 20_000]), "over the limit"),
    "long-string.xlsx": (workbook(STRINGS, "Hello", [MEGABYTE] * 201), "200 MB once unpacked"),
    "many-strings.xlsx": (workbook(STRINGS, "</sst>", ["<si/>" * 10**6] * 10), "unpacks to far more"),
    "wide-row.xlsx": (workbook(pieces=["<row>", "<c/>" * 10**7, "</row>"]), "unpacks to far more"),
    "rows.xlsx": (workbook(pieces=["<row><c><v>1</v></c></row>" * 10**5] * 11), "1,000,000 rows"),
    "broken.xlsx": (workbook(pieces=["<row><c>"]), "Cannot read"),
    "line.csv": (text("text\n", MEGABYTE, 51), "line 2 is over the limit"),
    "line.jsonl": (text('{"text": "', MEGABYTE, 51), "line 1 is over the limit"),
    "columns.csv": (text("text", ",a", 10**6), "16,384 columns"),
    "cells.csv": (text("text" + ",a" * 4000 + "\n", "I\n", 10**5), "20,000,000 cells"),
    "rows.csv": (text("text\n", "I\n", 1_000_001), "1,000,000 rows"),
    "shared-text.parquet": (parquet(MEGABYTE[:100_000], 500_000), "500,000,000 characters"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (make, _) in FILES.items():
        make(folder / name)
    command = [sys.executable, "-c", READER, *(folder / name for name in FILES)]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=600)
    for path in folder.iterdir():
        path.unlink()
    return dict(map(json.loads, ran.stdout.splitlines())), f"Status {ran.returncode}: {ran.stderr[-2000:]}"


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_it_is_read_or_refused_under_a_cap(outcomes, name):
    found, crash = outcomes
    assert FILES[name][1] in found.get(name, crash)
