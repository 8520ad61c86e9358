"""The pairs that the built-in rewriter and editor are trained on."""

import csv
import re
from pathlib import Path

import pytest

from benchmarks import sources as benchmark
from benchmarks.rewriting import fresh_rows
from dlmsteer.attributes.style import builtin_styles
from dlmsteer.defaults import BUILTINS, EDITOR_FOLDER
from dlmsteer.models.families.rewriter import Adapter
from dlmsteer.tasks.rewrite.prompts import QUESTIONS
from recipes.editor import train as editor
from recipes.rewriter import train

pytestmark = pytest.mark.slow

JOBS = [*benchmark.JOBS, *benchmark.CLASSES, *benchmark.TAUGHT]


def words(text):
    return re.sub(r"\W", "", text.lower())


def cells(paths):
    for path in paths:
        with path.open(encoding="utf-8", newline="") as file:
            yield from (cell for row in csv.reader(file, delimiter="\t") for cell in row)


def test_no_source_that_is_reported_on_is_in_the_data(shared):
    taught = [benchmark.TEXTS / f"{style}.tsv" for style in benchmark.TAUGHT]
    trained = {words(cell) for cell in cells([*Path(train.PAIRS).parents[1].rglob("*.tsv"), *taught])}
    reported = [row.text for job in JOBS for row in benchmark.rows_of(job, shared / "data", tune=False, count=60)]
    reported += [row.text for job in benchmark.JOBS for row in fresh_rows(job, shared / "data", count=60)]
    assert len(reported) == 60 * (len(JOBS) + len(benchmark.JOBS))
    assert [text for text in reported if words(text) in trained - {""}] == []


def test_every_built_in_class_is_taught():
    names = {style.taught_as for attribute in BUILTINS for style in builtin_styles(attribute).values()}
    assert names | {"paraphrase"} == {pair.style for pair in train.examples_of(1)}


def test_the_editor_that_ships_has_all_that_its_recipe_teaches_and_the_built_in_styles_ask():
    adapter = Adapter.read(EDITOR_FOLDER)
    styles = [style for attribute in BUILTINS for style in builtin_styles(attribute).values()]
    written = {pair.style for pair in editor.pairs_of(6)}
    assert {style.taught_as for style in styles} <= set(adapter.styles) == written
    taught = {topic for text in editor.judged_of(6) for topic in text.passes}
    assert {style.judged_as for style in [*styles, *QUESTIONS.values()]} - {""} <= adapter.head.keys() == taught
