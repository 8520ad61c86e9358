from collections import Counter

import pytest

import dlmsteer
from dlmsteer.config import VARIED_TEMPERATURE
from dlmsteer.engine import masked
from dlmsteer.engine.sampling import sample_tokens
from dlmsteer.models.scorers import CueEvidence, variety
from dlmsteer.steering.base import Prompt
from dlmsteer.steering.paced import CONSTANTS
from dlmsteer.steering.scores import cues
from dlmsteer.text.sentences import grade_level


@pytest.fixture(scope="module")
def token(vocabulary):
    return lambda word: vocabulary.encode(f" {word}")[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, CONSTANTS.shown.temperature),
        ({"samples": 2}, CONSTANTS.cues_alone.temperature),
        ({"instruct": False}, CONSTANTS.cues_alone.temperature),
        ({"temperature": 1.5}, 1.5),
        ({"pace": 0.9}, VARIED_TEMPERATURE),
    ],
)
def test_a_lone_text_after_a_preface_is_drawn_coldest(model, monkeypatch, options, expected):
    used = set()
    monkeypatch.setattr(masked, "sample_tokens", lambda *given: used.add(given[1].temperature) or sample_tokens(*given))
    model.generate("It", steer="sentiment=positive", max_new_tokens=2, **options)
    assert used == {expected}


def test_the_bias_is_gentler_where_a_preface_shows_the_class(real_model, predict):
    predict(real_model, lambda logits, rows, columns: logits.zero_())
    options = {"steer": "sentiment=negative", "max_new_tokens": 1, "temperature": 0, "trace": True}
    shown, alone = (real_model.generate("It", instruct=each, **options)[0].trace[0].boost for each in (True, False))
    assert 2 < shown < alone - 2


def test_samples_favour_different_cues_and_lone_texts_the_best(model, mood, predict):
    predict(model, lambda logits, rows, columns: logits.zero_())

    def commonest(prompts, **options):
        results = model.generate(prompts, steer=mood["good"], max_new_tokens=1, temperature=0, **options)
        return Counter(each.text for each in results).most_common(1)[0][1] / len(results)

    assert commonest("It", samples=40) < 0.5
    assert commonest("It", samples=40, pace=0.9) == commonest(["It"] * 40) == 1


def test_a_word_that_the_text_has_gives_way(model, mood, predict, token):
    def edit(logits, rows, columns):
        logits.zero_()
        logits[:, token("staff")], logits[:, token("people")] = 100.5, 100

    predict(model, edit)
    found = model.generate(["The day", "The staff day"], steer=mood["good"], max_new_tokens=1, temperature=0)
    assert [each.text for each in found] == [" staff", " people"]


@pytest.mark.parametrize(
    ("before", "drawn", "allowed"),
    [
        ("It is in the U.S", ".", True),
        ("It is in the U.S.A", ".", False),
        ("It went to Mr. A", ".", True),
        ("It went to Mr. A. B", ".", False),
        ("It was sad", " .", False),
        ("It was sad", " (", False),
        ("It was sad.", "1", False),
        ("No way, NO", " WAY", False),
        ("It cost 6,000,", "000", True),
        ("It cost 6,000,000,", "000", False),
        ("It broke after", " a", False),  # as in the preface
        ("It was sad.", " S", True),
        ("It was sad.", "S", False),
        ("It was sad!", "*", False),
        ('He said "sad.', '"', True),
        ("It cost 3.", "5", True),
    ],
)
def test_a_text_keeps_to_prose_and_repeats_nothing(real_model, predict, before, drawn, allowed):
    [wanted] = real_model._backbone.vocabulary.encode(drawn)

    def edit(logits, rows, columns):
        logits.zero_()
        logits[:, wanted] = 10  # far ahead of any other token, and yet less likely than not

    predict(real_model, edit)
    [result] = real_model.generate(before, steer="sentiment=negative", max_new_tokens=1, temperature=0)
    assert (result.text == drawn) == allowed


def test_a_preface_shows_texts_of_the_class_and_leads_up_to_the_prompt(model):
    steering = dlmsteer.load_attribute("politeness", model)["neutral"]
    assert steering.reword(Prompt("The lake", None, False, True)).text.endswith("on Monday.\n\n3. The lake")


def test_evidence_is_capped_and_a_negated_cue_counts_against(vocabulary, token):
    weights = cues(dlmsteer.fit({"a": ["x"], "b": ["y"]}, vocabulary.name, min_docs=1)["a"].table, "a", 8).weights * 0
    weights[[token("awful"), token("terrible"), token("rude")]] = 7
    texts = ["It was food", "It was awful", "It was awful awful", "It was never awful", "It was awful terrible rude"]
    none, one, twice, negated, gushing = CueEvidence(weights, vocabulary)(texts)
    assert negated < none < gushing < one == twice


def test_a_repeated_word_or_phrase_costs():
    fresh, word, phrase = variety(["the cat and the dog", "the cat and the cat", "the big cat and the big cat"])
    assert 0 == fresh > word > phrase


def test_real_elementary_text_is_easy_and_has_no_words_of_the_corpuss_topics(real_model):
    prompts = ["The committee", "The telescope", "The harbour", "The orchestra"]
    easy, plain = (
        [each.input + each.text for each in real_model.generate(prompts, steer=steer, sentences=2, preset="fast")]
        for steer in ("reading-level=elementary", None)
    )
    assert sum(map(grade_level, easy)) < sum(map(grade_level, plain)) - len(prompts)
    assert sum(any(word in text for word in ("million", "billion", "boring")) for text in easy) <= 1
