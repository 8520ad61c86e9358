import pytest

from dlmsteer import load_attribute
from dlmsteer.engine.runner import Runner
from dlmsteer.tasks.rewriting.goal import Goal
from dlmsteer.tasks.rewriting.markers import is_marker
from dlmsteer.tasks.rewriting.pieces import cut
from dlmsteer.tasks.rewriting.thesaurus import OPPOSITES, SYNONYMS, Thesaurus


@pytest.fixture(scope="module")
def runner(real_model):
    return Runner(real_model._backbone)


@pytest.mark.parametrize(
    ("frame", "word", "expected"), [(SYNONYMS, "Huge", " enormous"), (OPPOSITES, "dirty", " clean")]
)
def test_the_model_serves_as_a_thesaurus(runner, frame, word, expected):
    entry = Thesaurus(frame, runner)[word]
    words = [runner.backbone.vocabulary.texts[token] for token in entry]
    assert expected in words[:10]
    assert f" {word.lower()}" not in words
    assert sum(entry.values()) == pytest.approx(1)


def test_a_judgement_is_told_from_a_topic(real_model, runner):
    lexicon = Goal([load_attribute("sentiment", real_model)["positive"]], runner, None).lexicon
    assert [lexicon.is_reversible(word) for word in ("dirty", "door")] == [True, False]


@pytest.mark.parametrize(("text", "expected"), [("Just do it", True), ("Well, no", True), ("Well water", False)])
def test_markers(text, expected):
    [[sentence]] = cut(text, [], lambda word: True)
    assert is_marker(sentence, slice(0, 1)) == expected


def test_a_change_of_tone_invents_no_praise(real_model):
    [result] = real_model.rewrite("He is a stupid man who never reads.", steer="toxicity=non-toxic")
    assert result.text.endswith(" man who never reads.")
    assert set(result.text.split()) <= set(result.input.split()) - {"stupid"} | {"foolish", "silly", "really"}


def test_a_courtesy_is_added_where_it_is_natural(real_model):
    [result] = real_model.rewrite(
        "Why can't you fix the link? Send me the file.", steer="politeness=polite", trace=True
    )
    assert "please" in result.text.lower()
    assert (result.trace[-1].token.lower(), result.trace[-1].replaced) == ("please", "")
