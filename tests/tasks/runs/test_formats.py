"""Tables in and out: data frames, and each format of run file."""

import csv
import datetime
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from safetensors.torch import load_file, save_file

import dlmsteer
from dlmsteer import InputError, SteeringWarning
from dlmsteer.io.rows import cell_text
from dlmsteer.io.tables import read_table
from dlmsteer.io.writing import WRITERS
from dlmsteer.tasks.runs.journal import to_record
from tests import tiny

COLUMNS = {
    "id": ["007", "010", "1e5"],
    "text": ["The food", "=SUM(A1:A2) is", 'I said "no",\tand\nthen'],
    "note": ["@home", "'+1 more", "-3"],
    "count": [1, 2, 12345678901234567],
}
FORMATS = [".jsonl", ".csv", ".tsv", ".parquet", ".xlsx"]
LIBRARIES = {
    "pandas": lambda columns: pd.DataFrame(columns).set_axis(range(len(columns["text"]), 0, -1)),
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "arrow": pa.table,
    "datasets": datasets.Dataset.from_dict,
}
SHORT = {"max_new_tokens": 4}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_call_takes_a_frames_rows(model, mood, library):
    frame = LIBRARIES[library]
    assert model.generate(frame(COLUMNS), **SHORT) == model.generate(COLUMNS["text"], **SHORT)
    assert model.rewrite(frame({"text": tiny.BAD}), steer=mood["good"]) == model.rewrite(tiny.BAD, steer=mood["good"])
    labels = ["good"] * len(tiny.GOOD) * 20 + ["bad"] * len(tiny.BAD) * 20
    fitted = dlmsteer.fit(frame({"text": tiny.GOOD * 20 + tiny.BAD * 20, "Label": labels}), model, min_docs=1)
    assert fitted.describe() == mood.describe()
    run = {"text": ["a", "b"], "input": ["I", "We"], "output": [" so so so", " ate it all"]}
    assert dlmsteer.evaluate(frame(run), perplexity=None)["n"] == 2


@pytest.mark.parametrize(
    ("library", "kind"), [("polars", pl.DataFrame), ("pandas", pd.DataFrame), ("pyarrow", pa.Table)]
)
def test_results_go_back_to_a_frame_with_the_other_columns(model, library, kind):
    given = pd.DataFrame(COLUMNS | {"text": ["The food", None, "I"], "day": [datetime.date(2026, 1, 2)] * 3})
    results = model.generate(given, **SHORT)
    frame = dlmsteer.to_frame(results, library)
    assert isinstance(frame, kind)
    back = pl.DataFrame(frame)
    assert back["output"].to_list() == [results[0].text, None, results[2].text]
    assert all(back[name].to_list() == given[name].to_list() for name in ("id", "note", "count", "day"))


def test_a_data_sets_classes_have_their_names(model):
    data = datasets.Dataset.from_dict(
        {"text": tiny.GOOD + tiny.BAD, "label": [0] * len(tiny.GOOD) + [1] * len(tiny.BAD)}
    )
    data = data.cast_column("label", datasets.ClassLabel(names=["good", "bad"]))
    assert dlmsteer.fit(data, model).classes == ("good", "bad")
    with pytest.raises(InputError, match=r"Pick one, as in data\['train'\]"):
        dlmsteer.fit(datasets.DatasetDict(train=data), model)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_table_survives_each_format_and_resumes(model, tmp_path, suffix):
    output, journal = tmp_path / f"run{suffix}", tmp_path / f"run{suffix}.journal"
    results = model.generate(pl.DataFrame(COLUMNS), output=output, **SHORT)
    rows = list(read_table(output).rows)
    for name, cells in (COLUMNS | {"output": [each.text for each in results]}).items():
        assert [cell_text(row["input" if name == "text" else name]) for row in rows] == [*map(cell_text, cells)]
    assert [row["output"] for row in rows] == [each.text for each in results]
    assert dlmsteer.evaluate(output, perplexity=None)["dist_2"] == dlmsteer.evaluate(results, perplexity=None)["dist_2"]
    whole = output.read_bytes()
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:2]))
    output.unlink()
    assert model.generate(pl.DataFrame(COLUMNS), output=output, **SHORT) == results
    assert output.read_bytes() == whole


def test_no_cell_of_a_spreadsheet_is_a_formula(model, write):
    for name in ("run.csv", "run.xlsx"):
        model.generate(pl.DataFrame(COLUMNS | {"=name": ["a", "b", "c"]}), output=name, **SHORT)
    with Path("run.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {"'=SUM(A1:A2) is", "'@home", "'=name", "-3", "007"} <= cells
    with zipfile.ZipFile("run.xlsx") as book:
        assert b"<f>" not in book.read("xl/worksheets/sheet1.xml")
        assert all(f"<t>{text}</t>" in book.read("xl/sharedStrings.xml").decode() for text in ("007", "=SUM(A1:A2) is"))


def test_an_emptied_output_is_written_again_and_an_edited_one_is_kept(model, write):
    model.generate("I", output="run.csv", **SHORT)
    whole = Path("run.csv").read_bytes()
    write("run.csv", "")
    model.generate("I", output="run.csv", **SHORT)
    assert Path("run.csv").read_bytes() == whole
    write("run.csv", "my corrections")
    with pytest.warns(SteeringWarning, match="has changed"):
        model.generate("I", output="run.csv", **SHORT)
    assert Path("run.csv").read_text() == "my corrections"


def test_other_weights_in_the_same_folder_do_not_resume(checkpoint, write):
    shutil.copytree(checkpoint(), "mine")
    dlmsteer.load("mine").generate("I", output="run.jsonl", **SHORT)
    weights = {name: tensor * 1.5 for name, tensor in load_file("mine/model.safetensors").items()}
    Path("mine/model.safetensors").unlink()
    save_file(weights, "mine/model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="other settings: weights"):
        dlmsteer.load("mine").generate("I", output="run.jsonl", **SHORT)


def test_a_run_resumes_in_the_hardwares_own_dtype_but_not_in_another_that_is_named(checkpoint, write):
    for begun in ("float32", "bfloat16"):
        options = {"output": f"{begun}.jsonl", **SHORT}
        results = dlmsteer.load(checkpoint(), dtype=begun).generate("I", **options)
        assert dlmsteer.load(checkpoint()).generate("I", **options) == results
    with pytest.raises(InputError, match="other settings: dtype"):
        dlmsteer.load(checkpoint(), dtype="float32").generate("I", **options)


def test_a_workbook_is_ready_for_review(model, mood, tmp_path):
    day, output = datetime.date(2026, 1, 2), tmp_path / "run.xlsx"
    rows = [{"text": text, "day": day, "note": "<r>x</r>"} for text in (tiny.BAD[0] * 3, "The food was awful.")]
    results = model.rewrite(rows, steer=mood["good"], output=output)
    WRITERS[".xlsx"]([to_record(replace(results[0], needs_review=False))], plain := tmp_path / "plain.xlsx")
    for path, last_row, is_flagged in [(output, 3, True), (plain, 2, False)]:
        sheet = openpyxl.load_workbook(path).active
        cells = {name.value: cell for name, cell in zip(sheet[1], sheet[2], strict=True)}
        assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("A2", f"A1:{cells['note'].column_letter}{last_row}")
        assert {cell.fill.fgColor.rgb == "FFFDE68A" for cell in cells.values()} == {is_flagged}
        assert (cells["needs_review"].value, cells["output"].alignment.wrap_text) == (is_flagged, True)
        assert sheet.column_dimensions[cells["input"].column_letter].width > 50
        assert (cells["day"].value.date(), cells["day"].number_format) == (day, "yyyy-mm-dd")
        assert cells["note"].value == "<r>x</r>"
