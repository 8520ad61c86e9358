"""Tables as people save them give the clean file's result, and a run gives their other cells back."""

import csv
import datetime as dt
import json
import resource
import uuid
from decimal import Decimal
from pathlib import Path

import openpyxl
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

import dlmsteer
from dlmsteer import InputError, SteeringWarning
from dlmsteer.io.tables import read_table
from dlmsteer.tasks.runs.inputs import read_inputs
from tests import tiny

SHORT = {"max_new_tokens": 2}
ROWS = [(text, label) for label, texts in [("good", tiny.GOOD), ("bad", tiny.BAD)] for text in texts[:3]]
CELLS = {  # the value, its format, and what JSON has
    "price": (19.5, "#,##0.00", 19.5),
    "count": (7, "General", 7),
    "tiny": (4.5e-12, "General", 4.5e-12),
    "huge": (6.02e23, "0.00E+00", 6.02e23),
    "share": (0.25, "0%", 0.25),
    "zip": (501, "00000", "00501"),
    "code": (42, '"A-"000\\-0', "A-004-2"),
    "paid": (False, "General", False),
    "day": (dt.datetime(2025, 7, 4), "d mmm yyyy", "2025-07-04"),
    "sent": (dt.datetime(2025, 7, 4, 8, 5, 1), "yyyy-mm-dd hh:mm:ss", "2025-07-04 08:05:01"),
    "opens": (dt.time(7, 45), "hh:mm", "07:45:00"),
    "took": (dt.timedelta(hours=30), "[h]:mm", "30:00:00"),
    "sum": ("=1+1", "General", "=1+1"),
    "digits": ("0012", "General", "0012"),
    "spaced": (" a b ", "General", " a b "),
}


def saved(rows, separator=",", newline="\n"):
    return "".join(separator.join(f'"{cell}"' for cell in row) + newline for row in rows)


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def typed(write):
    with xlsxwriter.Workbook("typed.xlsx", {"strings_to_formulas": False}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["text", *CELLS])
        sheet.write(1, 0, "The food")
        for column, (value, style, _) in enumerate(CELLS.values(), 1):
            sheet.write(1, column, value, book.add_format({"num_format": style}))
    return Path("typed.xlsx")


def test_a_workbooks_cells_keep_their_types_and_formats(model, typed):
    model.generate(typed, output="out.xlsx", **SHORT)
    cells = {name.value: cell for name, cell in openpyxl.load_workbook("out.xlsx").active.columns}
    for name, (value, style, _) in CELLS.items():
        assert (cells[name].value, type(cells[name].value), cells[name].number_format) == (value, type(value), style)
    assert cells["sum"].data_type == "s"


def test_a_workbooks_cells_keep_their_meaning_in_other_formats(model, typed):
    for name in ("out.jsonl", "out.csv", "out.parquet"):
        model.generate(typed, output=name, **SHORT)
    expected = {name: plain for name, (_, _, plain) in CELLS.items()}
    assert records("out.jsonl")[0].items() >= expected.items()
    assert next(read_table(Path("out.csv")).rows).items() >= {k: str(v) for k, v in expected.items()}.items()
    row = pl.read_parquet("out.parquet").select("zip", "day", "opens", "took", "tiny").row(0)
    assert row == ("00501", dt.date(2025, 7, 4), dt.time(7, 45), dt.timedelta(hours=30), 4.5e-12)


def test_awkward_values_survive_a_workbook(model, write):
    cells = {"xml": "<r>a & b</r>", "lines": "a\r\nb", "escape": "a_x000D_b", "float": 0.1 + 0.2}
    model.generate([{"text": "I", **cells}], output="out.xlsx", **SHORT)
    assert next(read_table(Path("out.xlsx")).rows).items() >= cells.items()


def test_a_parquet_files_columns_keep_their_types(model, write):
    given = pl.DataFrame(
        {
            "small": pl.Series([1, None], dtype=pl.Int8),
            "id": pl.Series([2**64 - 1, 3], dtype=pl.UInt64),
            "ratio": pl.Series([float("nan"), float("inf")], dtype=pl.Float32),
            "at": pl.Series([1_700_000_000_123_456_789, None]).cast(pl.Datetime("ns", "Asia/Tokyo")),
            "cost": [Decimal("1.10"), None],
            "kind": pl.Series(["a", "b"], dtype=pl.Enum(["b", "a"])),
            "tags": [["x"], []],
            "raw": [b"\xff", None],
        }
    )
    given.with_columns(text=pl.lit("I")).write_parquet("in.parquet")
    model.generate(Path("in.parquet"), output="out.parquet", samples=2, **SHORT)
    assert_frame_equal(pl.read_parquet("out.parquet").select(given.columns), given[[0, 0, 1, 1]])
    for name in ("out.xlsx", "out.csv", "out.jsonl"):
        model.generate(Path("in.parquet"), output=name, **SHORT)
        row = next(read_table(Path(name)).rows)
        assert (str(row["id"]), row["raw"]) == (str(2**64 - 1), "/w==")


def test_a_pandas_frame_comes_back_whole(model, write):
    keys = [uuid.UUID(int=5), uuid.UUID(int=6)]
    columns = {"id": pd.array([2**61 + 1, None], "Int64"), "key": keys, "kind": pd.Categorical(["a", "b"])}
    given = pd.DataFrame(columns | {"mixed": [1, "x"], "text": ["I", "We"]}, pd.Index([70, 30], name="ticket"))
    expected = given.reset_index().drop(columns="text").copy()
    results = model.generate(given, output="out.parquet", **SHORT)
    given.loc[70, "id"] = 0
    pd.testing.assert_frame_equal(dlmsteer.to_frame(results, "pandas")[expected.columns], expected)
    back = pl.read_parquet("out.parquet").select("ticket", "id", "key", "mixed")
    assert back.rows() == [(70, 2**61 + 1, str(keys[0]), "1"), (30, None, str(keys[1]), "x")]
    assert dlmsteer.to_frame(results, "pyarrow")["id"].to_pylist() == [2**61 + 1, None]


def test_a_mapping_of_columns_is_a_table(model):
    results = model.generate({"text": ["I", "We", "So"], "id": [2**61 + 1, None, 2]}, **SHORT)
    assert results == model.generate(["I", "We", "So"], **SHORT)
    assert dlmsteer.to_frame(results, "pandas")["id"].tolist() == [2**61 + 1, pd.NA, 2]
    with pytest.raises(InputError, match="text has 2, id has 1"):
        model.generate({"text": ["I", "We"], "id": [1]})
    texts, labels = zip(*ROWS, strict=True)
    assert dlmsteer.fit({"text": texts, "label": labels}, model).classes == ("good", "bad")


@pytest.mark.parametrize(
    "given",
    [
        ["I", None],
        ["I", pd.NA],
        ["I", float("nan")],
        [{"text": "I"}, None],
        {"text": ["I", None]},
        pd.Series(["I", None]),
        pl.DataFrame({"text": ["I", None]}),
    ],
)
def test_a_missing_text_marks_its_row_alone(vocabulary, given):
    assert [(row.text, row.error) for row in read_inputs(given, vocabulary)] == [
        ("I", None),
        ("", "The row has no text."),
    ]


def test_a_csvs_cells_keep_their_spaces_and_line_breaks(model, write):
    path = write("in.csv", 'text,note,change\r\n"I\r\nam","x\r\ny",-1e-3\r\nWe,  wide ,-2\r\n')
    model.generate(path, output="out.csv", **SHORT)
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["input"], row["note"], row["change"]) for row in csv.DictReader(file)]
    assert rows == [("I\nam", "x\r\ny", "-1e-3"), ("We", "  wide ", "-2")]


def test_a_late_value_in_a_column_with_no_name_is_kept(write):
    rows = list(read_table(write("in.csv", "text,,id\n" + "I,,1\n" * 60 + "We,check,2\n")).rows)
    assert rows[-1] == {"text": "We", "(column 2)": "check", "id": "2"}


def test_a_run_returns_a_row_that_looks_like_totals(model, mood, write):
    path = write("in.csv", "text,n\nI,4\nSubtotal,4\nGrand total,4\n")
    for results in (model.generate(path, **SHORT), model.rewrite(path, steer=mood["good"])):
        assert [each.input for each in results] == ["I", "Subtotal", "Grand total"]


HEADER = [("text", "label")]
SPELLINGS = {
    "semicolons": saved(HEADER + ROWS, ";", "\r\n"),
    "capitals": saved([("TEXT", "Label"), *ROWS], "\t"),
    "colons": saved([("Text:", "Label:"), *ROWS]),
    "empty rows": "\n" + saved(HEADER + ROWS, newline="\n,\n"),
    "title": "Survey\nMade:,4 July 2025\n\n" + saved(HEADER + ROWS),
    "full title": saved([("Survey", "July 2025"), *HEADER, *ROWS]),
    "title with a known word": saved([("Category", "Food"), *HEADER, *ROWS]),
    "dates": saved([("day", "text", "label"), *[("04.07.2025", *row) for row in ROWS]]),
}


@pytest.mark.filterwarnings("ignore::dlmsteer.SteeringWarning")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_clean_files_result(model, mood, write, spelling):
    def outcomes(path):
        fitted = dlmsteer.fit(path, model).describe()["classes"]
        return fitted, model.generate(path, **SHORT), model.rewrite(path, steer=mood["good"])

    assert outcomes(write("saved.csv", SPELLINGS[spelling])) == outcomes(write("clean.csv", saved(HEADER + ROWS)))


@pytest.mark.parametrize(
    "end", ["Total,6\n", "Total,six in all\n", "6 rows,TOTAL:\n", "Sum,6\nExported today,\n", "text,label\n"]
)
def test_totals_are_not_a_class(model, write, end):
    with pytest.warns(SteeringWarning, match="Skipped"):
        assert dlmsteer.fit(write("a.csv", saved(HEADER + ROWS) + end), model).classes == ("good", "bad")


def test_a_title_as_wide_as_a_header_of_unknown_names(model, write):
    path = write("a.csv", saved([("Enquête", "été 2025"), ("Avis", "Humeur"), *ROWS], ";"))
    with pytest.raises(InputError, match="Enquête, été 2025.*--text-column.*a title"):
        dlmsteer.fit(path, model)
    with pytest.warns(SteeringWarning, match="Took row 2"):
        assert dlmsteer.fit(path, model, text_column="avis", label_column="humeur").classes == ("good", "bad")
    assert read_table(path, ["Enquête"]).columns == ["Enquête", "été 2025"]


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_a_full_disk_gets_a_message_and_the_work_is_kept(model, write, suffix):
    output, limits = Path(f"out{suffix}"), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(done, total):
        if done == total:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))

    with pytest.raises((OSError, InputError), match=f"Cannot write .*out{suffix}.*File too large"):
        try:
            model.generate("I", output=output, progress=fill_the_disk, **SHORT)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not output.exists()
    kept = records(f"{output}.journal")[-1]["output"]
    model.generate("I", output=output, **SHORT)
    assert next(read_table(output).rows)["output"] == kept


@pytest.mark.parametrize(
    ("name", "separator", "written"), [("a.csv", ";", ";"), ("a.csv", "|", "|"), ("a.tsv", "\t", ",")]
)
def test_a_csv_output_has_the_separator_of_a_csv_input(model, write, name, separator, written):
    model.generate(write(name, saved([("text", "cost"), ("I", "3,20")], separator)), output="out.csv", **SHORT)
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["cost"] for row in csv.DictReader(file, delimiter=written)] == ["3,20"]


def test_phone_numbers_stay_as_they_are_and_formulas_stay_text(model, write):
    figures = ["+44 20 7946 0958", "+1 (202) 555-0143", "+33.1.99.00.12.34", "+43 1/555 0199", "-1 250,75"]
    formulas = ["+1+1", "-2-3", "+SUM(A1)", "+1 202 555 0143+A1", "=4", "@A1", "\t-A1"]
    model.generate({"text": ["I"] * 12, "cell": figures + formulas}, output="out.csv", **SHORT)
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["cell"] for row in csv.DictReader(file)] == figures + [f"'{each}" for each in formulas]
    assert [row["cell"] for row in read_table(Path("out.csv")).rows] == figures + formulas


def test_a_workbook_opens_on_its_active_sheet(write):
    with xlsxwriter.Workbook("book.xlsx") as book:
        for name, header in [("Overview", ("Level", "Share", "Trend")), ("Letters", ("Sender", "Answer"))]:
            sheet = book.add_worksheet(name)
            sheet.write_row(0, 0, header)
            sheet.write_row(1, 0, ["x"] * len(header))
        sheet.activate()
    with pytest.warns(SteeringWarning, match="only the sheet 'Letters'"):
        table = read_table(Path("book.xlsx"))
    assert (table.sheet, table.sheets, table.columns) == ("Letters", ("Overview", "Letters"), ["Sender", "Answer"])
    assert read_table(Path("book.xlsx"), ["trend"]).sheet == "Overview"
