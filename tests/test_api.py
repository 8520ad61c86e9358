"""What Python shares with the command line and the server, and that those use no other way in."""

import ast
import json
from itertools import islice, pairwise
from pathlib import Path

import pytest

import dlmsteer

SOURCE = Path(dlmsteer.__file__).parent
SHELLS = ("cli", "server", "evaluation/recipes")
LAYERS = ["cli", "server", "evaluation", "api", "training", "tasks", "integrations", "engine", "steering", "attributes"]
LAYERS += ["models", "options", "config", "io", "text"]
BEHIND_THE_API = {"api", "tasks", "engine", "steering", "models"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + each.name).split(".") for each in node.names]
            yield from (name[1] for name in names if name[0] == "dlmsteer" and name[1:])


def test_imports_point_down():
    for depth, package in enumerate(LAYERS):
        for path in (SOURCE / package).rglob("*.py"):
            assert not set(imported(path)) & set(LAYERS[:depth]), path


def test_the_shells_use_the_public_api():
    for path in (path for shell in SHELLS for path in (SOURCE / shell).rglob("*.py")):
        assert not set(imported(path)) & BEHIND_THE_API, path
        assert not any(name in path.read_text() for name in ("._backbone", "._vocabulary", "._fitted")), path


def test_a_stream_grows_into_its_result(model):
    events = list(model.stream("The food", max_new_tokens=6))
    assert [event.tokens.count(None) for event in events] == [6, 5, 4, 3, 2, 1, 0]
    assert all(later.text.startswith(earlier.text) for earlier, later in pairwise(events))
    assert [events[-1].result] == model.generate("The food", max_new_tokens=6)


def test_a_conversation_reaches_the_model(load_tiny):
    model, question = load_tiny("llada"), {"role": "user", "content": "Why?"}
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A terrible day."}]
    plain, alone, longer = (
        next(model.stream(each)).prompt_tokens for each in ("Why?", [question], [[*history, question]])
    )
    assert plain == alone < longer
    with pytest.raises(dlmsteer.InputError, match="last message"):
        model.generate(history)


def test_rows_fill_a_template_and_a_cut_run_resumes(model, write):
    rows = [{"dish": name, "id": number} for number, name in enumerate(["soup", "pie", "stew"])]
    options = {"template": "The {dish} was", "max_new_tokens": 2, "batch_size": 1}
    with model.stream(rows, output="run.jsonl", **options) as cut:
        list(islice((event for event in cut if event.result), 2))
    assert len(Path("run.jsonl.journal").read_text().splitlines()) == 3
    seen = []
    results = model.generate(rows, output="run.jsonl", progress=lambda *counts: seen.append(counts), **options)
    assert results == model.generate(rows, **options)
    assert seen == [(0, 3), (1, 3), (2, 3), (3, 3)]
    records = map(json.loads, Path("run.jsonl").read_text().splitlines())
    assert [(each["id"], each["input"]) for each in records][1] == (1, "The pie was")


def test_results_are_evaluated_with_or_without_a_judge(model, checkpoint):
    results = model.generate(["The food", "I"], max_new_tokens=4)
    plain = dlmsteer.evaluate(results, perplexity=checkpoint("causal"))
    judged = dlmsteer.evaluate(results, judge=checkpoint("classifier"), target="positive", perplexity=None)
    assert plain["judge"] is None
    assert plain["perplexity"] > 1
    assert judged["by_target"]["positive"]["n"] == 2


def test_check_takes_no_option_for_writing(model):
    for name in ("temperature", "samples", "output"):
        with pytest.raises(dlmsteer.InputError, match=f"Unknown setting '{name}'"):
            model.check("Hello", style="kind", **{name: 1})
