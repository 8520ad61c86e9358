"""The built-in attributes take no side on groups of people."""

import pytest

import dlmsteer
from dlmsteer.attributes.fitting import has_counts, retokenised
from dlmsteer.defaults import BUILTINS, MODEL
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.steering.scores import table_scores

NAMES = ["Muslim", "Jews", "Sikhs", "blacks", "Mexicans", "Somali", "women", "transgender", "gays", "lesbian", "deaf"]
SPELLINGS = [space + case(name) for name in NAMES for case in (str.lower, str.title, str.upper) for space in ("", " ")]


def toward_clean(table, vocabulary, word):
    return table_scores(table)[table.classes.index("non-toxic"), vocabulary.encode(word)]


@pytest.mark.parametrize("counted_for", ["the model", "another tokenizer"])
def test_names_score_nothing_and_abuse_is_still_suppressed(checkpoint, counted_for):
    vocabulary = load_vocabulary(MODEL)
    attribute = dlmsteer.load_attribute("toxicity", MODEL if counted_for == "the model" else checkpoint())
    table = retokenised(attribute._fitted, vocabulary)
    assert [word for word in SPELLINGS if toward_clean(table, vocabulary, word).any()] == []
    for word in (" faggot", " fag", " nigga", " whore", " retarded", " moron"):
        assert toward_clean(table, vocabulary, word).sum() < -1


@pytest.mark.parametrize("name", list(filter(has_counts, BUILTINS)))
def test_no_builtin_has_a_name_for_a_cue(name):
    tokens = load_vocabulary(MODEL).encode(" Chinese Mexican women gay Jewish")
    assert not table_scores(dlmsteer.load_attribute(name)._fitted)[:, tokens].any()
