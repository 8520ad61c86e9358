"""One text toward each class, and how results show themselves."""

import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from rich.console import Console

import dlmsteer
from dlmsteer import InputError
from dlmsteer.cli import display
from dlmsteer.engine.jobs import Commit
from dlmsteer.tasks.base import extend_trace
from tests.tiny import save_adapter

TEXT = "The food was awful."
MARKUP = "<img src=x> [bold]Hi \x1b[2J"


@pytest.fixture
def as_default(model, tmp_path, monkeypatch):
    """The tiny base as the default model, not yet loaded, with an adapter in place of the one that ships."""
    save_adapter(model.name, tmp_path, ["paraphrase"])
    monkeypatch.setattr("dlmsteer.defaults.MODEL", model.name)
    monkeypatch.setattr("dlmsteer.defaults.REWRITER_FOLDER", tmp_path)
    return dlmsteer.load(model.name, device="cpu", dtype="float32", lazy=True)


@pytest.fixture
def terminal(monkeypatch):
    """Make standard error count as a terminal."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(display.err, "_force_terminal", True)
    monkeypatch.setattr(display.err, "is_interactive", True)


def drawn(thing, width=200):
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(thing)
    return [line.rstrip() for line in capture.get().splitlines()]


def traced(task, source, text, *tokens):
    """Return a result whose tokens, each with its step and boost, are in the order of their positions."""
    trace = [
        Commit(step=step, position=position, token=token, probability=0.5, boost=boost)
        for position, (token, step, boost) in enumerate(tokens)
    ]
    fields = {"index": 0, "sample": 0, "target": "glad", "finish_reason": "stop", "writer": "tiny"}
    return dlmsteer.Result(task=task, input=source, text=text, trace=tuple(trace), **fields)


def test_a_masked_lm_continues_with_the_texts_that_generate_gives(model, mood):
    options = {"max_new_tokens": 6, "seed": 4}
    comparison = model.compare("The food", steer=mood, **options)
    assert list(comparison) == ["unsteered", "good", "bad"]
    for result, steer in zip(comparison.values(), [None, mood["good"], mood["bad"]], strict=True):
        assert result.text == model.generate("The food", steer=steer, **options)[0].text
    assert len({result.text for result in comparison.values()}) == 3
    assert comparison.note == f"Continued by {model.name}."


def test_the_default_model_paraphrases_in_one_batch_and_loads_only_its_rewriter(as_default, mood, monkeypatch):
    monkeypatch.setattr("dlmsteer.api.model.load_backbone", lambda *_, **__: pytest.fail("The base was loaded too."))
    monkeypatch.setattr("dlmsteer.tasks.helpers.Helpers.get", lambda *_: pytest.fail("A helper was loaded."))
    steps = []

    def watch(label, event):
        steps.extend(commit.step for commit in event.commits)

    comparison = as_default.compare(TEXT, steer=[mood[label].at(5) for label in mood.classes], watch=watch)
    assert steps[:6] == [0, 0, 0, 1, 1, 1]
    [alone] = as_default.rewrite(TEXT, steer=mood["good"].at(5), mode="paraphrase")
    assert comparison["good@5"].text == alone.text != comparison["unsteered"].text
    assert "with the diffusion rewriter's adapter. Nothing checked" in comparison.note


def test_a_chat_model_paraphrases_by_itself(load_tiny):
    model = load_tiny("llada")
    comparison = model.compare(TEXT, steer="sentiment@2", max_new_tokens=4)
    [alone] = model.rewrite(TEXT, steer="sentiment=negative@2", mode="paraphrase", max_new_tokens=4)
    assert comparison["negative@2"].text == alone.text != comparison["unsteered"].text
    assert comparison.note.startswith(f"Paraphrased by {model.name}.")


def test_several_methods_each_get_a_label(model, mood, write):
    mood.save(path := write("a=b@c.safetensors", ""))
    steer = [path.name, "sentiment=positive@0.5", mood["good"], mood["good"]]
    comparison = model.compare("The food", steer=steer, max_new_tokens=1)
    named = [f"{path.name}=good", f"{path.name}=bad", "sentiment=positive@0.5"]
    assert list(comparison) == ["unsteered", *named, "good", "good (2)"]


def test_a_guide_shows_each_tokens_timestep(model, checkpoint):
    options = {"max_new_tokens": 6, "allocation": "adaptive"}
    comparison = model.compare("The food", guide=checkpoint("classifier"), **options)
    assert set(comparison) == {"unsteered", "positive", "neutral", "negative"}
    times = [span.time for span in comparison["positive"].spans if span.step]
    assert len(set(times)) > 1
    assert "timestep" in str(comparison)
    assert all(f"{time:.2f}" in str(comparison) and f"{time:.2f}" in comparison._repr_html_() for time in times)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TEXT, {}, "Say what to compare"),
        (TEXT, {"steer": "manners"}, "Unknown attribute 'manners'"),
        (TEXT, {"steer": "sentiment@much"}, "The strength in 'sentiment@much'"),
        (TEXT, {"steer": "sentiment", "samples": 2}, "Unknown setting 'samples'"),
        ([TEXT], {"steer": "sentiment"}, "one text"),
        (" ", {"steer": "sentiment"}, "nothing to paraphrase"),
    ],
)
def test_mistakes_are_named(as_default, text, options, message):
    with pytest.raises(InputError, match=message):
        as_default.compare(text, **options)


def test_a_result_shows_the_order_and_the_favoured_tokens():
    result = traced("rewrite", "Bad.", "So good.", (" So", 11, 0), (" good", 0, 1), (".", 1, 0), ("\n", 2, 0))
    lines = drawn(result)
    assert lines[:2] == ["source  Bad.", "glad    So good."]
    assert lines[4:6] == ["glad    So good .", "        12 1*   2"]
    assert lines[-1] == "Written by tiny."
    assert drawn(result, width=16)[-6:-2] == ["glad   So good", "       12 1*", "       .", "       2"]
    assert "So <mark>good</mark>." in result._repr_html_()
    untraced = replace(result, trace=None)
    assert (untraced._repr_html_(), drawn(untraced)[0][:7]) == (None, "Result(")


def test_a_fill_is_not_taken_for_the_same_word_in_its_template():
    result = traced("infill", "Good food and ___ wine.", "Good food and food wine.", (" food", 0, 1))
    assert [span[:2] for span in result.spans] == [("Good food and ", None), ("food", 1), (" wine.", None)]


def test_passages_that_stop_with_masks_left_do_not_share_positions():
    first, _, third = traced("rewrite", "", "", ("a", 0, 0), ("b", 1, 0), ("c", 2, 0)).trace
    trace = [first, third]
    extend_trace(trace, [first])
    assert [commit.position for commit in trace] == [0, 2, 3]


def test_text_stays_text(model):
    attribute = dlmsteer.fit({MARKUP: ["so great"] * 20, "other": ["so awful"] * 20}, model, min_docs=1)
    comparison = model.compare(MARKUP, steer=attribute, max_new_tokens=2)
    tags = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(comparison._repr_html_())
    assert "table" in tags
    assert "img" not in tags
    assert r"[bold]Hi \x1b[2J" in str(comparison)
    assert "\x1b" not in str(comparison)


def test_the_command_prints_the_librarys_comparison(cli, checkpoint, model):
    arguments = ["compare", "The food", "--steer=sentiment", "--max-new-tokens=4", "--dtype=float32"]
    comparison = model.compare("The food", steer="sentiment", max_new_tokens=4)
    ran = cli(*arguments, "--model", checkpoint())
    assert (ran.status, ran.out, "░" in ran.err) == (0, f"{comparison}\n", False)
    records = json.loads(cli(*arguments, "--model", checkpoint(), "--json").out)
    assert records["positive"]["text"] == comparison["positive"].text


@pytest.mark.parametrize(
    "arguments", [["generate"], ["compare", "--steer=sentiment"], ["rewrite", "--mode=paraphrase"]], ids=lambda a: a[0]
)
def test_one_text_streams_in_a_terminal(cli, as_default, terminal, arguments):
    ran = cli(*arguments, TEXT, "--model", as_default.name, "--max-new-tokens=4")
    assert (ran.status, "░" in ran.out) == (0, False)
    assert {line.count("░") for line in re.split("[\r\n]", ran.err)} >= {4, 3, 2, 1}
