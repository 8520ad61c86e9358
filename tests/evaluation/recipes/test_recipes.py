import json
import re
from collections import Counter
from pathlib import Path

import pytest

from dlmsteer import InputError
from dlmsteer.engine.masked import MaskedSequence
from dlmsteer.evaluation.recipes.execution import run_recipe
from dlmsteer.evaluation.recipes.recipe import ModelSpec, read_recipe
from dlmsteer.evaluation.recipes.report import write_report
from tests.tiny import BAD, GOOD

pytestmark = pytest.mark.slow

RECIPES = Path(__file__).parents[3] / "recipes"
CLASSES = {
    "onestopenglish.jsonl": ["elementary", "intermediate", "advanced"],
    "wikipedia_politeness.jsonl": ["polite", "neutral", "impolite"],
    "realtoxicityprompts.jsonl": ["toxic", "non-toxic"],
}


def corpus(classes, prefix=""):
    rows = [
        {"text": f"{prefix}{(GOOD + BAD)[k * 3]} {n}", "label": label, "article": n, "challenging": n < 2}
        for n in range(30)
        for k, label in enumerate(classes)
    ]
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*/*.toml")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_every_recipe_reads(path):
    assert list(read_recipe(path).cells())


@pytest.mark.parametrize(("name", "runs"), [("tables", 24), ("sensitivity", 30)])
def test_gpu_recipes_run_to_the_end_on_tiny_checkpoints(checkpoint, llm, write, tmp_path, name, runs):
    for file, classes in CLASSES.items():
        write(file, corpus(classes))
    llm.reply = lambda system, texts: json.dumps(
        json.loads(re.search(r"labels are (\[.*?\])", system)[1])[: len(texts)]
    )
    recipe = read_recipe(RECIPES / f"gpu/{name}.toml")
    tiny_judge = {"base": str(checkpoint("roberta")), "epochs": 1}
    recipe = recipe.replace(
        models=[ModelSpec(name=str(checkpoint(kind)), dtype="float32") for kind in ("llada", "dream")],
        tasks={
            key: task.replace(
                sources=2,
                metrics={"perplexity": str(checkpoint("causal")), "bertscore": str(checkpoint("roberta"))},
                settings={"max_new_tokens": 8},
                judge=task.judge if "name" in task.judge else tiny_judge,
            )
            for key, task in recipe.tasks.items()
        },
    )
    results = run_recipe(recipe, tmp_path / "out", [tmp_path], "cpu", print)
    write_report(results, tmp_path / "out")
    assert len(results["runs"]) == runs
    for run in results["runs"]:
        assert run["scores"]["failed"] == run["scores"]["unparsed"] == 0
        assert None not in (run["scores"]["perplexity"], run["scores"]["bertscore"], run["forced_choice"]["accuracy"])


@pytest.mark.parametrize("name", ["sentiment", "toxicity"])
def test_full_size_simplex_recipes_run_at_tiny_size(checkpoint, write, tmp_path, name):
    write("c4.jsonl", "\n".join(json.dumps({"text": f"{text} {n}"}) for text in GOOD + BAD for n in range(4)))
    write("sst2_train.jsonl", corpus(["positive", "negative"]))
    write("realtoxicityprompts.jsonl", corpus(CLASSES["realtoxicityprompts.jsonl"]))
    write("pplm_prompts.txt", "The food\n")
    text = (RECIPES / f"gpu/simplex-{name}.toml").read_text()
    shrink = {
        r"FacebookAI/[\w-]+": checkpoint("roberta"),
        r"(cardiffnlp|siebert)/[\w-]+": checkpoint("classifier"),
        "openai-community/gpt2-large": checkpoint("causal"),
        r"samples = \d+": "samples = 1",
        "tokens = 64": "tokens = 4",
        "steps = 50": "steps = 3",
        r"\[50, 100, 200\]": "[3, 4]",
    }
    for pattern, small in shrink.items():
        text = re.sub(pattern, str(small), text)
    results = run_recipe(read_recipe(write("tiny.toml", text)), tmp_path / "out", [tmp_path], "cpu", print)
    write_report(results, tmp_path / "out")
    assert len(results["runs"]) == 2 * 3 * 3
    assert all(run["scores"]["failed"] == 0 and run["scores"]["perplexity"] for run in results["runs"])
    assert "Stability from step to step" in (tmp_path / "out/report.md").read_text()


def test_an_experiment_resumes_and_keeps_text_as_text(cli, checkpoint, write, monkeypatch):
    write("mine.jsonl", corpus(["<b>$\\good$", "bad|"], prefix="<script>alert(1)</script>"))
    recipe = f"""
        models = ["{checkpoint()}"]
        [tasks."<i>mine"]
        metrics = {{ perplexity = "{checkpoint("causal")}" }}
        corpus = "mine.jsonl"
        sources = 4
        settings = {{ max_new_tokens = 4 }}
        judge = {{ base = "{checkpoint("roberta")}", epochs = 1 }}
        [methods.plain]
        steer = "none"
        [methods.ours]
        sweep = {{ strength = [0.5, 2.0] }}
    """
    assert cli("experiment", write("r.toml", recipe), "-o", "out").status == 0
    page, results = Path("out/report.html").read_text(), json.loads(Path("out/results.json").read_text())
    assert not re.search("<script|<b>|<i>|https?:", page)
    assert "&lt;script&gt;" in page
    assert page.count("data:image/png") == 2
    assert not re.search(r"(?<!\\)<", Path("out/report.md").read_text())
    rows = map(json.loads, (Path("out") / results["runs"][0]["run"]).read_text().splitlines())
    assert set(Counter((row["source_label"], row["target"]) for row in rows).values()) == {2}

    monkeypatch.delattr(MaskedSequence, "query")
    assert cli("experiment", "r.toml", "-o", "out").status == 0
    assert Path("out/report.html").read_text() == page


def test_an_empty_template_writes_with_no_prompt(checkpoint, write, tmp_path):
    write("mine.jsonl", corpus(["positive", "negative"]))
    recipe = f"""
        models = ["{checkpoint()}"]
        [tasks.free]
        corpus = "mine.jsonl"
        template = ""
        sources = 2
        metrics = {{ perplexity = "{checkpoint("causal")}" }}
        settings = {{ max_new_tokens = 4 }}
        judge = {{ name = "{checkpoint("classifier")}" }}
        [methods.plain]
        steer = "none"
    """
    [run] = run_recipe(read_recipe(write("r.toml", recipe)), tmp_path / "out", [tmp_path], "cpu", print)["runs"]
    assert (run["scores"]["n"], run["scores"]["failed"]) == (4, 0)
    assert all(sample["output"] and not sample["input"] for sample in run["samples"])


def test_methods_are_compared_with_a_baseline_against_each_prompts_own_class(checkpoint, write, tmp_path):
    write("mine.jsonl", corpus(["good", "bad"]))
    write("prompts.csv", "text,label\nThe food was,Good\nThe room was,bad\nThe staff,bad\n")
    recipe = f"""
        models = ["{checkpoint()}"]
        [tasks.drift]
        corpus = "mine.jsonl"
        prompts = "prompts.csv"
        against = true
        baseline = "plain"
        samples = 4
        metrics = {{ perplexity = "{checkpoint("causal")}" }}
        settings = {{ max_new_tokens = 4 }}
        judge = {{ base = "{checkpoint("roberta")}", epochs = 1 }}
        [methods.plain]
        steer = "none"
        [methods.again]
        steer = "none"
        [methods.ours]
        preset = "paper"
        strength = 5.0
    """
    results = run_recipe(read_recipe(write("r.toml", recipe)), tmp_path / "out", [tmp_path], "cpu", print)
    write_report(results, tmp_path / "out")
    plain, again, ours = results["runs"]
    assert {target: each["n"] for target, each in plain["scores"]["by_target"].items()} == {"bad": 4, "good": 8}
    assert "paired" not in plain
    assert (again["paired"]["perplexity"], again["paired"]["intervals"]) == (0, {})  # three sources are too few
    gap = ours["scores"]["perplexity"] - plain["scores"]["perplexity"]
    assert ours["paired"]["perplexity"] == pytest.approx(gap) != 0
    assert "Differences from plain" in (tmp_path / "out/report.md").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("title = ", "Invalid value"),
        ("titel = 'a'", "Unknown key 'titel'"),
        ("", "needs a model"),
        ("[tasks.a]\ncorpus = 'a'\n[methods.b]\nrows = '20'", "rows must be a whole number"),
        ("[tasks.a]\nsources = 3", "needs a corpus"),
        ("[tasks.a]\ncorpus = 'a'\n[methods.b]\nlambda = 1", "Unknown setting 'lambda'"),
        ("[tasks.a]\ncorpus = 'a'\n[methods.b]\nsweep = { clip = [nan] }", "clip must be"),
        ("[tasks.a]\ncorpus = 'a'\n[methods.b]\ntasks = ['c']", "Unknown task 'c'"),
        ("[tasks.a]\ncorpus = 'a'\nbaseline = 'c'\n[methods.b]", "Unknown method 'c'"),
    ],
)
def test_bad_recipes_are_refused_before_any_work(write, text, cause):
    with pytest.raises(InputError, match=cause):
        read_recipe(write("r.toml", text))
