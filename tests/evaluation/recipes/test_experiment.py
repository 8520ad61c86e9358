"""An experiment from Python, with a user's own methods, and what it leaves in its folder."""

import csv
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

import dlmsteer
from dlmsteer import InputError
from dlmsteer.engine.masked import MaskedSequence
from dlmsteer.evaluation.formatting import Grid
from dlmsteer.evaluation.recipes.latex import latex_table
from dlmsteer.evaluation.recipes.recipe import read_recipe
from tests.evaluation.recipes.test_recipes import corpus
from tests.steering.test_ideas import swai


@dataclass(frozen=True, eq=False, kw_only=True)
class Borrowed(dlmsteer.Steering):
    attribute: dlmsteer.Attribute

    def bind(self, backbone, config):
        return self.attribute[self.label].at(self.strength).bind(backbone, config)


@pytest.fixture
def run(model, checkpoint, write):
    write("mine.jsonl", corpus(["positive", "negative"]))
    keys = {"judge": {"name": str(checkpoint("classifier"))}, "metrics": {"perplexity": str(checkpoint("causal"))}}
    keys |= {"model": model, "sources": 2, "max_new_tokens": 4, "steps": 4, "preset": "paper", "strength": 2}
    return lambda methods, **more: dlmsteer.experiment("mine.jsonl", methods, **keys | more)


def outputs(report):
    files = {run["method"]: (report.folder / run["run"]).read_text() for run in report.results["runs"]}
    return {name: [json.loads(line)["output"] for line in text.splitlines()] for name, text in files.items()}


@pytest.mark.slow
def test_own_methods_get_the_fitted_table_and_end_in_latex_and_csv(run):
    clipped = {"steer": swai, "options": {"clip": 0}}
    methods = {"=plain": "none", "bias": "bias", "R&D/1": swai, "class": Borrowed, "clipped": clipped}
    report = run(methods | {"late": {"strength": lambda written: 2 * written}}, baseline="=plain")
    texts = outputs(report)
    assert texts["R&D/1"] == texts["class"] == texts["bias"] != texts["=plain"] == texts["clipped"]
    assert texts["late"] != texts["bias"]
    assert re.fullmatch(r"runs/mine_modernbert\d*_R-D-1_\w{12}\.jsonl", report.results["runs"][2]["run"])

    accuracy = report.results["runs"][2]["scores"]["accuracy"]
    assert f"R\\&D/1 & 4 & {100 * accuracy:.1f}\\%" in report.to_latex()
    assert report.to_latex() in Path("runs/report.tex").read_text()
    assert "| bias | 4 |" in repr(report)
    rows = list(csv.DictReader(Path("runs/report.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert (rows[0]["method"], float(rows[2]["accuracy"]), rows[4]["paired_perplexity"]) == ("'=plain", accuracy, "0.0")
    assert report.to_frame()["method"].to_list() == [*methods, "late"]


@pytest.mark.slow
def test_a_method_that_does_not_steer_and_a_table_without_intervals_say_so(run):
    with pytest.warns(dlmsteer.SteeringWarning) as caught:
        report = run({"plain": "none", "idle": {"strength": 1e-9}, "strong": {"strength": 50}}, temperature=0)
    [message] = [str(each.message) for each in caught if "the same text toward every class" in str(each.message)]
    assert "idle" in message and "2 of 2 sources" in message
    assert re.search(r"The judge gets \d+\\% of \d+ .* there are no intervals", report.to_latex())


@pytest.mark.slow
def test_a_run_is_reused_under_any_name_until_its_function_changes(run, monkeypatch):
    first = run({"mine": lambda logits, scores: logits + scores})
    for path in list(Path("runs/runs").glob("mine_*")):  # an earlier release named a run by its hash alone
        path.rename(path.with_name(path.name.rpartition("_")[2]))
    with monkeypatch.context() as patch:
        patch.delattr(MaskedSequence, "query")
        again = run({"renamed": lambda logits, scores: logits + scores})
    assert again.results["runs"][0]["scores"] == first.results["runs"][0]["scores"]
    changed = run({"renamed": lambda logits, scores: logits - scores})
    assert outputs(changed) != outputs(again)


@pytest.mark.parametrize(
    ("methods", "keys", "cause"),
    [
        ([swai], {}, "by name"),
        ({"a": "biass"}, {}, "Unknown steer"),
        ({"a": "bias"}, {"sorces": 3}, "Unknown setting 'sorces'"),
        ({"a": "bias"}, {"strength": "high"}, "strength must be"),
        ({"a": lambda z: z}, {}, "parameter named logits"),
        ({"a": {"steer": swai, "options": {"clp": 1}}}, {}, "clp"),
    ],
)
def test_mistakes_are_named(run, methods, keys, cause):
    with pytest.raises(InputError, match=cause):
        run(methods, **keys)


def test_a_recipe_imports_a_schedule_only_with_the_users_say_so(write):
    recipe = read_recipe(
        write("r.toml", "[tasks.a]\ncorpus = 'a'\n[methods.b]\nsweep = { strength = ['fades:slowly'] }")
    )
    with pytest.raises(InputError, match="--import fades"):
        recipe.check_trust([])


def test_a_users_text_stays_text_in_latex():
    table = latex_table(Grid("50%\n\nof λ", ["a_b"], [[r"[x] \input{f} $^~#--<"]]))
    assert r"\caption{50\% of $\lambda$}" in table
    assert r"{[}x{]} \textbackslash{}input\{f\} \$\textasciicircum{}\textasciitilde{}\#-{}-$<$ \\" in table
