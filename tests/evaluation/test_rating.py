import json
import zipfile
from pathlib import Path

import pytest

from dlmsteer.io.tables import read_table


@pytest.fixture
def sheets(cli, write):
    rows = [{"input": f"=A{n}", "output": f" {t} {n}", "target": t} for n in range(6) for t in ("easy", "hard")]
    write("run.jsonl", "\n".join(map(json.dumps, rows)))
    assert cli("rating", "export", "run.jsonl", "-o", "sheets", "--forced-choice", "--items", 4).status == 0
    return [list(read_table(Path(f"sheets/rater-{n}.xlsx"), ["item"]).rows) for n in (1, 2, 3)]


def fill(write, name, rows, rate):
    write(f"sheets/{name}.csv", "Item;Rating\n" + "".join(f"{row['item']};{rate(row['text'])}\n" for row in rows))


def test_sheets_are_blind_shuffled_and_hold_no_formula(sheets):
    orders = [[row["item"] for row in rows] for rows in sheets]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(1, 9))
    assert list(sheets[0][0]) == ["item", "set", "text", "rating"]
    assert all(a["text"][:3] == b["text"][:3] for a, b in zip(sheets[0][::2], sheets[0][1::2], strict=True))
    assert b"<f>" not in zipfile.ZipFile("sheets/rater-1.xlsx").read("xl/worksheets/sheet1.xml")


def test_filled_sheets_give_accuracy_and_agreement(cli, write, sheets):
    fill(write, "a", sheets[0], lambda text: text.split()[1])
    fill(write, "b", sheets[1], lambda text: "E")
    scores = json.loads(cli("rating", "score", "sheets", "--json").out)
    assert scores["raters"]["a.csv"]["accuracy"] == 1
    assert scores["raters"]["b.csv"]["per_class"] == {"easy": 1, "hard": 0}
    assert scores["fleiss_kappa"] == pytest.approx((0.5 - 0.625) / (1 - 0.625))
    assert "-0.333" in cli("rating", "score", "sheets").out


def test_mistakes(cli, write, sheets):
    assert "has a rating yet" in cli("rating", "score", "sheets").err
    assert "already exists" in cli("rating", "export", "run.jsonl", "-o", "sheets").err
    fill(write, "a", sheets[0], lambda text: "medium")
    assert "'medium' must be one of easy, hard" in cli("rating", "score", "sheets").err
