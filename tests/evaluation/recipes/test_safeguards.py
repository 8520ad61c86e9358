"""What a recipe may not do unasked, what is tried before its runs, and what is kept or freed between them."""

import gc
import json
import weakref
from pathlib import Path

import pytest

import dlmsteer
from dlmsteer.evaluation.recipes import execution, setup
from dlmsteer.training.plans import ClassifierPlan
from tests import servers
from tests.evaluation.recipes.test_recipes import corpus

LLM = 'name = "llm:retired", rubric = "politeness"'


@pytest.fixture
def run(cli, checkpoint, write):
    write("mine.jsonl", corpus(["polite", "impolite"]))

    def run_recipe(*flags, judge=LLM, models=None, perplexity=None):
        recipe = f"""
            models = {json.dumps(models or [str(checkpoint())])}
            [tasks.tone]
            corpus = "mine.jsonl"
            group_column = "article"
            template = "On {{article}}: {{text:2w}}"
            sources = 2
            settings = {{ max_new_tokens = 2 }}
            metrics = {{ perplexity = "{perplexity or checkpoint("causal")}" }}
            judge = {{ {judge} }}
            [methods.plain]
            steer = "none"
        """
        return cli("experiment", write("r.toml", recipe), "-o", "out", *flags)

    return run_recipe


@pytest.fixture
def judge():
    """Yield the address of an endpoint that has only the model "current", and the bodies that it gets."""
    bodies = []

    def respond(raw):
        bodies.append(body := json.loads(raw))
        if body["model"] != "current":
            return 404, b'{"error": {"message": "That model is shut down."}}'
        return 200, b'{"choices": [{"message": {"content": "polite"}, "finish_reason": "stop"}]}'

    with servers.serving(respond) as address:
        yield address, bodies


def test_an_address_in_a_recipe_needs_a_flag(run, judge):
    address, bodies = judge
    ran = run(judge=f'{LLM}, url = "{address}"')
    assert (ran.status, f"--judge-url {address}" in " ".join(ran.err.split())) == (2, True)
    ran = run("--judge-url", address, models=[f"current@{address}"])
    assert (ran.status, f"--model current@{address}" in " ".join(ran.err.split())) == (2, True)
    assert not bodies


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_judges_and_metrics_are_tried_before_any_model_loads(run, judge, monkeypatch, flags):
    monkeypatch.setattr(dlmsteer, "load", None)
    flags = [*flags, "--judge-url", judge[0]]
    assert "shut down" in " ".join(run(*flags).err.split())
    assert "./gated" in run(*flags, "--judge", "llm:current", perplexity="./gated").err
    assert "./absent" in run(*flags, judge='base = "./absent"').err


def test_a_flag_names_another_judge_and_the_report_has_no_password(run, judge):
    address = judge[0].replace("://", "://ann:tangerine@")
    assert run("--judge", "llm:current", "--judge-url", address).status == 0
    results = json.loads(Path("out/results.json").read_text())
    assert results["judges"]["tone"]["name"] == "llm:current"
    assert results["runs"][0]["samples"][0]["input"].split()[1].rstrip(":").isdigit()  # the group's column
    assert not any(b"tangerine" in path.read_bytes() for path in Path("out").rglob("*.*"))


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_model_is_freed_before_the_next_one_loads(run, judge, checkpoint, monkeypatch, flags):
    weights, load, score = [], dlmsteer.load, execution._score

    def alive():
        return [each for each in weights if each()]

    def watched(*arguments, **options):
        assert not alive()
        model = load(*arguments, **options)
        weights.append(weakref.ref(model._backbone.module))
        return model

    monkeypatch.setattr(dlmsteer, "load", watched)
    monkeypatch.setattr(execution, "_score", lambda *arguments: pytest.fail() if alive() else score(*arguments))
    models = [str(checkpoint(kind)) for kind in ("llada", "dream")]
    gc.disable()  # a collection that happens to run must not be what frees it
    try:
        assert run(*flags, "--judge", "llm:current", "--judge-url", judge[0], models=models).status == 0
    finally:
        gc.enable()
    assert len(weights) == 2


def test_a_model_is_trained_again_when_the_code_or_its_denoiser_changes(write, tmp_path, monkeypatch):
    def train(examples, path, *rest):
        write(path / "config.json", "{}")

    def folder():
        plan = ClassifierPlan(denoiser=str(tmp_path / "denoiser"))
        return setup.Workspace({}, tmp_path, [], "cpu", print).trained("guide", plan, [])

    monkeypatch.setattr(setup, "train_classifier", train)
    write("denoiser/weights", "old")
    first = folder()
    assert folder() == first
    write("denoiser/weights", "new")
    second = folder()
    monkeypatch.setattr("dlmsteer.defaults.VERSION", "later")
    assert len({first, second, folder()}) == 3
