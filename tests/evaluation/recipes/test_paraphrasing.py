"""What a recipe needs to compare methods on a paraphraser."""

import json

import pytest

import dlmsteer
from dlmsteer.evaluation.quality import Quality
from dlmsteer.evaluation.recipes.execution import run_recipe
from dlmsteer.evaluation.recipes.recipe import read_recipe
from dlmsteer.evaluation.recipes.report import write_report
from dlmsteer.evaluation.recipes.short_texts import closest_sets, own_sentences
from dlmsteer.evaluation.recipes.unmasking import order_measures
from dlmsteer.evaluation.samples import Sample
from dlmsteer.io.corpus import Example
from tests.tiny import BAD, GOOD


def test_a_sentence_that_two_classes_share_is_left_out():
    shared = "The council met on Monday to talk about the bridge."
    easy = "It is very old and it could fall down soon."
    hard = "Engineers deem its collapse all but inevitable this winter."
    articles = [Example(f"A heading\n{shared} {easy}", "easy"), Example(f"{shared} {hard}", "hard")]
    assert own_sentences(articles) == [Example(easy, "easy"), Example(hard, "hard")]


def test_forced_choice_sets_versions_of_one_text_side_by_side():
    easy = [Example(text, "easy") for text in ("the bridge is old", "cats like milk", "one too many")]
    hard = [Example(text, "hard") for text in ("cats relish milk", "the bridge is ancient")]
    groups = {example.text: example.group for example in closest_sets([easy, hard])}
    assert len(groups) == 4
    assert groups["the bridge is ancient"] == groups["the bridge is old"] != groups["cats relish milk"]


def trace(tokens, order):
    return [{"step": step, "position": place, "token": tokens[place]} for step, place in enumerate(order)]


def test_the_order_counts_as_changed_only_before_any_token_does():
    plain = trace(["send", "it", "please"], [0, 1, 2])
    earlier = order_measures(trace(["send", "it", "please"], [2, 0, 1]), plain, {"please"})
    assert earlier == {"reordered": True, "cue_lead": 2, "other_lead": -1}
    assert order_measures(plain, plain, {"please"}) == {"reordered": False, "cue_lead": 0, "other_lead": 0}
    assert not order_measures(trace(["post", "it", "please"], [0, 2, 1]), plain, set())["reordered"]


def test_an_output_is_measured_once_for_each_source(monkeypatch):
    read = []

    def similarity(sources, outputs):
        read.extend(zip(sources, outputs, strict=True))
        return [len(source) for source in sources]

    monkeypatch.setattr(Quality, "_comparisons", {"similarity": similarity})
    quality = Quality(perplexity=None)
    samples = [Sample(source, "same", "chat") for source in ("a", "a", "bb")]
    assert [row["similarity"] for row in quality.measure(samples) + quality.measure(samples[2:])] == [1, 1, 2, 2]
    assert read == [("a", "same"), ("bb", "same")]


@pytest.mark.slow
def test_every_kind_of_method_runs_on_the_built_in_rewriter(checkpoint, write, tmp_path, monkeypatch):
    pairs = [(f"{bad} {number}", good) for good, bad in zip(GOOD, BAD, strict=True) for number in range(6)]
    dlmsteer.train_rewriter(pairs, tmp_path / "tiny", model=checkpoint(), epochs=1, device="cpu")
    monkeypatch.setattr("dlmsteer.defaults.REWRITER_FOLDER", tmp_path / "tiny")
    rows = [
        {"text": f"{texts[0]} {number}" + " and so on" * 9 * (number % 2), "label": label}
        for number in range(60)
        for label, texts in [("positive", GOOD), ("negative", BAD), ("neutral", ["The room"])]
    ]
    write("mine.jsonl", "\n".join(map(json.dumps, rows)))
    recipe = f"""
        models = ["diffusion"]
        activation_texts = 4
        [tasks.tone]
        corpus = "mine.jsonl"
        sources = 2
        max_words = 20
        baseline = "unsteered"
        settings = {{ min_new_tokens = 6, max_new_tokens = 6, int8 = false }}
        metrics = {{ perplexity = "{checkpoint("causal")}" }}
        judge = {{ name = "{checkpoint("classifier")}" }}
        [methods]
        unsteered = {{ steer = "none", trace = true }}
        prompt = {{ steer = "prompt", wording = {{ positive = "glad", negative = "sad", neutral = "calm" }} }}
        activation = {{ steer = "activation" }}
        ILRR = {{ steer = "like", strength = 20, wording = {{ positive = "great", negative = "rude", neutral = "a" }} }}
        bias = {{ strength = 5, trace = true }}
        TTA = {{ steer = "none", guide = "{checkpoint("classifier")}", allocation = "adaptive", trace = true }}
    """
    results = run_recipe(read_recipe(write("r.toml", recipe)), tmp_path / "out", [tmp_path], "cpu", print)
    write_report(results, tmp_path / "out")
    runs = {run["method"]: run for run in results["runs"]}
    for run in runs.values():
        assert (run["scores"]["n"], run["scores"]["failed"]) == (6, 0)
        assert None not in (run["forced_choice"]["accuracy"], run["scores"]["kept"], run["scores"]["cpu_seconds"])
        assert all("and so on" not in sample["input"] for sample in run["samples"])
    assert runs["ILRR"]["samples"] != runs["unsteered"]["samples"]
    assert runs["bias"]["order"]["reordered"] > 0
    assert runs["TTA"]["scores"]["key_change"] is not None
    assert "short texts, by forced choice" in results["judges"]["tone"]["validation"]
    assert "The order of unmasking" in (tmp_path / "out/report.md").read_text()
