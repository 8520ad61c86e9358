import json
from pathlib import Path

import pytest

import dlmsteer


@pytest.fixture
def table(mood, write):
    mood.save("mood.safetensors")
    return "mood.safetensors"


def test_each_row_takes_its_target_from_its_column(cli, checkpoint, model, table, write):
    write("rows.csv", "text,Label\nThe food,good\nThe food, BAD \n")
    options = ["--model", checkpoint(), "--dtype", "float32", "--max-new-tokens", 6]
    assert (
        cli("generate", "--input", "rows.csv", "-o", "out.jsonl", "--steer", table + "={label}", *options).status == 0
    )
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    expected = model.generate(["The food"] * 2, steer=lambda n, _: f"{table}={['good', 'bad'][n]}", max_new_tokens=6)
    assert [(row["target"], row["output"]) for row in rows] == [(each.target, each.text) for each in expected]
    assert [row["target"] for row in rows] == ["good", "bad"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"text": "A", "label": "good"}, {"text": "B", "label": "good@9"}], "Row 2, column label: Unknown class"),
        ([{"text": "A", "mood": "good"}], "Unknown column 'label'"),
        (["A"], "must be a table"),
    ],
)
def test_a_cell_only_ever_names_a_class(model, table, rows, cause):
    with pytest.raises(dlmsteer.InputError, match=cause):
        model.generate(rows, steer=table + "={label}")


def test_opposite_classes_run_with_a_warning(model, mood, recwarn):
    model.generate("I", steer=[mood["good"], -mood["bad"]], max_new_tokens=2)
    assert not [each for each in recwarn if each.category is dlmsteer.SteeringWarning]
    with pytest.warns(dlmsteer.SteeringWarning, match="good and toward bad cancels out"):
        [result] = model.generate("I", steer=[mood["good"], mood["bad"]], max_new_tokens=2)
    assert result.text
