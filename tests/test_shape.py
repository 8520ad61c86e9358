"""The seams along which the code is meant to grow."""

import json
import re
from pathlib import Path

import pytest

import dlmsteer
from dlmsteer.evaluation.formatting import figure
from dlmsteer.evaluation.statistics import estimate, mean
from dlmsteer.models import families
from tests.evaluation.recipes.test_recipes import corpus

FAMILY = """
from dlmsteer.models.families.decoder import DiffusionDecoder
from dlmsteer.config import MASKED, FamilyPresets


class Newcomer(DiffusionDecoder):
    stock_types = {"newcomer": "qwen2"}
    tokenizer_class = "Qwen2Tokenizer"
    presets = FamilyPresets(default={**MASKED, "max_new_tokens": 5, "whole_canvas": True})
"""
METHOD = """
from dataclasses import dataclass
import torch
import dlmsteer


class Push(dlmsteer.Control):
    def __init__(self, vector):
        self.vector = vector

    def bias(self, view, logits):
        return self.vector


@dataclass(frozen=True, eq=False, kw_only=True)
class Letter(dlmsteer.Steering):
    letter: str

    def bind(self, backbone, config):
        return Push(torch.tensor([99.0 * (self.letter in text) for text in backbone.token_texts]))
"""


def test_a_new_family_takes_one_file_and_one_line(checkpoint, write, monkeypatch, tmp_path):
    for path in Path(checkpoint("dream")).iterdir():
        write(f"new/{path.name}", path.read_bytes())
    write("new/config.json", json.dumps(json.loads(Path("new/config.json").read_text()) | {"model_type": "newcomer"}))
    with pytest.raises(dlmsteer.InputError):
        dlmsteer.load("new")
    write("newcomer.py", FAMILY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(families, "FAMILIES", ["newcomer:Newcomer", *families.FAMILIES])
    first, *_, last = dlmsteer.load("new").stream("The food", steer="sentiment=positive")
    assert (first.tokens, last.result.error) == ((None,) * 5, None)


@pytest.mark.parametrize("command", ["generate", "rewrite", "infill", "serve", "evaluate", "experiment", "fit"])
def test_help_shows_at_most_30_flags_and_help_all_the_rest(cli, command):
    usual, every = (
        set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", cli(command, h).out, re.M)) for h in ("--help", "--help-all")
    )
    assert 5 < len(usual) <= 30
    assert usual <= every
    assert ("--guide-method" in every - usual) == (command in ("generate", "rewrite", "infill", "serve"))


def test_a_users_steering_chooses_among_the_draws_of_best_of_n(model):
    class Shortest(dlmsteer.Steering):
        def scorer(self, backbone, config, start):
            return lambda texts: [-self.signed(100) * len(text) for text in texts]

    short, long = (
        model.generate("The", steer=steer, preset="best", max_new_tokens=16)[0].text
        for steer in (Shortest("short"), -Shortest("short"))
    )
    assert len(short) < len(long)


def test_a_handful_of_rows_gives_no_interval_and_a_clean_sweep_a_wide_one():
    few, many = (estimate({"accuracy": mean([1] * rows)}, range(rows)) for rows in (4, 20))
    assert (figure(few, "accuracy"), figure(many, "accuracy")) == ("100.0%", "100.0% (83.9–100.0)")


@pytest.fixture
def recipe(checkpoint, write):
    write("mine.jsonl", corpus(["good", "bad"]))
    write("letters.py", METHOD)
    text = f"""
        models = ["{checkpoint()}"]
        [tasks.mine]
        corpus = "mine.jsonl"
        settings = {{ max_new_tokens = 3 }}
        metrics = {{ perplexity = "{checkpoint("causal")}" }}
        judge = {{ base = "{checkpoint("roberta")}", epochs = 1 }}
        [methods.own]
        steer = "letters:Letter"
        options = {{ letter = "w" }}
        preset = "paper"
    """
    return write("r.toml", text)


def test_a_recipe_runs_a_users_steering_only_with_their_say_so(cli, recipe):
    refused = cli("experiment", recipe, "-o", "out")
    assert (refused.status, "--import letters" in refused.err) == (2, True)
    assert cli("experiment", recipe, "-o", "out", "--import", "letters", "--limit", 2).status == 0
    [run] = json.loads(Path("out/results.json").read_text())["runs"]
    assert run["scores"]["n"] == 4
    assert all(sample["output"].count("w") >= 3 for sample in run["samples"])


def test_a_dry_run_lists_the_runs_and_writes_nothing(cli, recipe):
    ran = cli("experiment", recipe, "-o", "out", "--import", "letters", "--limit", 3, "--dry-run")
    assert re.search(r"mine, own: 6 outputs, about 0:\d\d:\d\d\nIn all", ran.out)
    assert not Path("out").exists()
