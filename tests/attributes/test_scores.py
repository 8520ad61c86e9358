import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import dlmsteer
from dlmsteer.attributes.fitting import BUILTINS, has_counts
from dlmsteer.attributes.score_table import Scoring
from dlmsteer.defaults import MODEL
from dlmsteer.steering.scores import table_scores
from dlmsteer.steering.swai import score_tokens


def equation_1(counts, k, v, scoring):
    """The paper's §3.2, one number at a time."""
    pooled = [sum(column) for column in zip(*counts, strict=True)]
    if pooled[v] == 0:
        return 0.0
    prior = [scoring.alpha * (max(count, 1) if scoring.prior == "pooled" else 1) for count in pooled]
    c, n, a, big_a = counts[k][v], sum(counts[k]), prior[v], sum(prior)
    c_rest, n_rest = pooled[v] - c, sum(pooled) - n
    delta = math.log((c + a) / (n + big_a - c - a)) - math.log((c_rest + a) / (n_rest + big_a - c_rest - a))
    return delta / math.sqrt(1 / (c + a) + 1 / (c_rest + a)) if scoring.score == "z" else delta


@given(
    arrays(np.int64, st.tuples(st.integers(2, 5), st.integers(2, 8)), elements=st.integers(0, 500)),
    st.builds(
        Scoring,
        alpha=st.floats(0.001, 10),
        prior=st.sampled_from(["pooled", "uniform"]),
        score=st.sampled_from(["z", "log-odds"]),
    ),
)
def test_scores_follow_equation_1(counts, scoring):
    expected = [
        [equation_1(counts.tolist(), k, v, scoring) for v in range(counts.shape[1])] for k in range(len(counts))
    ]
    np.testing.assert_allclose(score_tokens(counts, scoring), expected, rtol=1e-5, atol=1e-6)


PILOT = {  # counts of z > 2, 3 and 5 with Dream's tokenizer, then ModernBERT's
    "onestopenglish.jsonl": {
        "elementary": ([215, 90, 24], [208, 89, 25]),
        "intermediate": ([4, 0, 0], [4, 0, 0]),
        "advanced": ([182, 41, 7], [193, 39, 8]),
    },
    "wikipedia_politeness.jsonl": {
        "polite": ([156, 52, 14], [163, 55, 14]),
        "neutral": ([66, 14, 2], [72, 8, 1]),
        "impolite": ([180, 46, 9], [192, 46, 9]),
    },
}


@pytest.mark.parametrize("corpus", PILOT)
@pytest.mark.parametrize("which", [0, 1], ids=["dream", "modernbert"])
@pytest.mark.slow
def test_real_tables_match_reference_counts(shared, corpus, which):
    table = dlmsteer.fit(shared / "data" / corpus, [shared / "checkpoints/dream", MODEL][which], min_docs=1)._fitted
    counts = {
        name: [(row > z).sum() for z in (2, 3, 5)] for name, row in zip(table.classes, table_scores(table), strict=True)
    }
    assert counts == {name: both[which] for name, both in PILOT[corpus].items()}


@pytest.mark.parametrize("which", [0, 1], ids=["dream", "modernbert"])
@pytest.mark.slow
def test_builtin_reading_level_agrees_with_a_direct_fit(shared, which):
    name = [shared / "checkpoints/dream", MODEL][which]
    direct = dlmsteer.fit(shared / "data/onestopenglish.jsonl", name, min_docs=1)
    builtin = dlmsteer.load_attribute("reading-level", name)
    for label in builtin.classes:
        assert np.corrcoef(direct[label].scores, builtin[label].scores)[0, 1] >= 0.98


def test_builtins_hold_no_artefacts_of_their_corpora(real_model):
    vocabulary = real_model._backbone.vocabulary
    for name in filter(has_counts, BUILTINS):
        attribute = dlmsteer.load_attribute(name, real_model)
        cues = {vocabulary.texts[i] for label in attribute.classes for i in attribute[label].scores.topk(30).indices}
        assert not cues & {" .", " ,", "url", " <", "num", " _"}
        assert name != "sentiment" or not cues & {
            " i",
            " n",
            " '",
        }  # its corpus is pre-tokenised


def test_builtins_work_with_any_tokenizer(model):
    assert {name: dlmsteer.load_attribute(name.upper(), model).classes for name in BUILTINS} == {
        "reading-level": ("elementary", "intermediate", "advanced"),
        "politeness": ("polite", "neutral", "impolite"),
        "toxicity": ("non-toxic", "toxic"),
        "sentiment": ("positive", "negative"),
        "formality": ("formal", "informal"),
        "cefr": ("A1", "A2", "B1", "B2", "C1", "C2"),
        "grade": tuple(map(str, range(1, 17))),
    }
