import json

import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from dlmsteer import InputError, SteeringWarning
from dlmsteer.io import tables
from dlmsteer.io.rows import cell_text
from dlmsteer.io.tables import read_table

ROWS = [("Fine, thanks", "good"), ("Café closed", "bad")]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
CSV = 'text,label\n"Fine, thanks",good\nCafé closed,bad\n'


def pairs(path):
    table = read_table(path)
    text, label = table.text_column(None), table.column(None, tables.LABEL_COLUMNS, "--label-column")
    return [(cell_text(row[text]), cell_text(row[label])) for row in table.rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", "Exported reviews\nDate:,2026-01-02\n\n" + CSV + ",\n \n"),
        ("a.csv", "sep=;\nLabel ;TEXT ;\ngood;Fine, thanks;\n\nbad;Café closed;\n"),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.csv", 'text, label\n "Fine, thanks", good\nCafé closed, bad'),
        ("a.csv", "text\tlabel\nFine, thanks\tgood\nCafé closed\tbad\n"),
        ("a.tsv", 'text\tlabel\n"Fine, thanks"\tgood\nCafé closed\tbad\n'),
        ("a.jsonl", "\n\n".join(map(json.dumps, OBJECTS))),
        ("a.json", json.dumps(OBJECTS)),
        ("a.json", json.dumps({"data": OBJECTS})),
        ("a.json", json.dumps({label: [text] for text, label in ROWS})),
        ("a.json", json.dumps({"text": [row[0] for row in ROWS], "label": [row[1] for row in ROWS]})),
    ],
)
def test_files_as_people_save_them_read_alike(write, name, content):
    assert pairs(write(name, content)) == ROWS


def test_parquet(tmp_path):
    pl.DataFrame(OBJECTS).write_parquet(path := tmp_path / "a [1].parquet")
    assert pairs(path) == ROWS


def test_workbook_with_notes_first_and_a_title(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        book.add_worksheet("Notes").write(0, 0, "Read me")
        sheet = book.add_worksheet("Data")
        sheet.write(0, 0, "Reviews")
        for number, row in enumerate([("text", "label"), *ROWS], 2):
            sheet.write_row(number, 1, row)
    assert pairs(path) == ROWS


def test_bare_quotation_marks_in_tsv_swallow_no_rows(write):
    path = write("a.tsv", 'text\tlabel\n"Hi, he said\tgood\n"No" again\tbad\n')
    assert pairs(path) == [('"Hi, he said', "good"), ('"No" again', "bad")]


def test_quotes_that_open_and_close_rows_apart_swallow_none(write):
    assert len(pairs(write("a.tsv", 'text\tlabel\n"One.\tgood\nTwo.\tgood\nThree."\tbad\n'))) == 3


@pytest.mark.parametrize("header", [",prompt,kind", "id,utterance,kind"])
def test_data_that_looks_like_column_names_is_data(write, header):
    table = read_table(write("a.csv", f"{header}\n0,Hi,question\n1,text,review\n2,Nice,comment\n"))
    assert [row["kind"] for row in table.rows] == ["question", "review", "comment"]


def test_one_obvious_name_makes_a_header_only_above_texts(write):
    labels = read_table(write("a.csv", "utterance,kind\nHi,question\nNice,comment\nWhy not,question\n"))
    assert (labels.columns, len(list(labels.rows))) == (["utterance", "kind"], 3)
    with pytest.warns(SteeringWarning, match="Took row 2"):
        assert read_table(write("b.csv", "Survey,July\nid,comment\n1,Why not\n")).columns == ["id", "comment"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.csv", "text,label\nFine, thanks,good\n", "row 2 has more cells"),
        ("a.csv", 'text,label\nok,good\n"Fine,good\nmore,bad\n', "line 3.*quotation marks"),
        ("a.csv", "text,text,label\na,b,c\n", "repeats text"),
        ("a.csv", "words,kind\na,b\n", "words, kind.*--text-column"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text": \n', "line 2"),
        ("a.jsonl", json.dumps(OBJECTS), "Rename it to .json"),
        ("a.json", '{"tweet": ["a b", "c d"], "mood": ["up", "down"]}', "tweet, mood.*--text-column"),
        ("a.json", "3", "list of objects"),
        ("a.parquet", "junk", "as Parquet"),
        ("a.xlsx", "junk", "as a workbook"),
        ("a.doc", "junk", "must end in"),
    ],
)
def test_refusals_name_the_cause(write, name, content, cause):
    with pytest.raises(InputError, match=cause):
        pairs(write(name, content))


def test_unstreamed_formats_have_a_size_limit(write, monkeypatch):
    monkeypatch.setattr(tables, "MAX_UNSTREAMED_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read_table(write("a.json", json.dumps(OBJECTS)))


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_each_layout_of_pandas_json(write, orient):
    assert pairs(write("a.json", pd.DataFrame(OBJECTS).to_json(orient=orient))) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        ',text,label\n0,"Fine, thanks",good\n1,Café closed,bad\n',
        'text,,label,\n"Fine, thanks",x,good,y\nCafé closed,x,bad,y\n',
        'note,text,note,label\na,"Fine, thanks",b,good\nc,Café closed,d,bad\n',
    ],
)
def test_columns_that_are_not_used_need_no_name_of_their_own(write, content):
    assert pairs(write("a.csv", content)) == ROWS


def test_an_index_beside_one_column_leaves_the_header_in_place(write):
    assert [row["prompt"] for row in read_table(write("a.csv", ",prompt\n0,One\n1,Two\n")).rows] == ["One", "Two"]


def test_a_hidden_sheet_is_read_only_by_name(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        for name, rows in [("Old", [("stale", "x")]), ("New", ROWS)]:
            sheet = book.add_worksheet(name)
            for number, row in enumerate([("text", "label"), *rows]):
                sheet.write_row(number, 0, row)
        sheet.activate()
        book.get_worksheet_by_name("Old").hide()
    assert (pairs(path), pairs(tables.in_sheet(path, "old"))) == (ROWS, [("stale", "x")])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,label,\nfine,good,\nok,good,\noh,so slow,bad\n", "row 4 has more cells"),
        ("a.csv", "text,label\n" + "a" * 1_000_001 + ",good\n", "line 2: a cell is over the limit"),
        ("a.jsonl", '{"text": ' + "[" * 100_000 + "\n", "nested too deeply"),
        ("a.jsonl", '{"text": ' + "1" * 5000 + "}\n", "too many digits"),
    ],
    ids=["ragged", "long", "nested", "digits"],
)
def test_the_real_cause_is_named(write, name, content, cause):
    with pytest.raises(InputError, match=cause):
        pairs(write(name, content))


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", 'text,label\nfine,good\n"so slow,bad\nnice,good\nit was 5",bad\n', "row 3 looks like several rows"),
        ("a.txt", "id\tprompt\n1\tThe food\n", "looks like a table.*name it .tsv"),
    ],
)
def test_a_likely_misread_is_pointed_out(write, name, content, warning):
    with pytest.warns(SteeringWarning, match=warning):
        list(read_table(write(name, content)).rows)
