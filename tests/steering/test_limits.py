import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlmsteer
from dlmsteer.config import Config
from dlmsteer.evaluation.quality import is_degenerate
from dlmsteer.steering.base import TokenContext, View
from dlmsteer.steering.combined import bind_all
from dlmsteer.steering.paced import PacedBias
from dlmsteer.steering.scores import cues, table_scores
from tests.tiny import BAD, GOOD


def view(*written, places=1):
    tokens, mask = torch.tensor([[0, *written]]), torch.tensor([[False] + [True] * len(written)])
    return View(tokens, mask, mask, torch.zeros(1), *torch.zeros(2, places).long(), torch.zeros(1))


def paced(*written, strength=2.0):
    weights = torch.tensor([5.0, 8.0, 8.0, 0.0, -2.0])  # the prompt's token, two cues, a plain one, and one against
    return PacedBias(weights, strength, pace=0.5, backbone=None).bias(view(*written), torch.zeros(1, 5))[0]


def test_a_cue_is_rewarded_once_and_the_push_follows_the_shortfall():
    assert paced()[0] > 0  # the prompt neither spends a cue nor counts as evidence
    assert paced(1)[1] == 0 < paced(1)[2] < paced()[2] < paced(3, 3)[2] < paced(3, 4)[2]
    assert paced(1, 2)[[0, 4]].tolist() == [0, -4]


def test_a_long_text_is_steered_again():
    assert paced(1, 2, *[3] * 60)[1] > 0


def test_no_strength_pushes_past_the_limit():
    assert torch.equal(paced(strength=50), paced(strength=1000))


def test_three_words_are_not_repeated_unless_from_the_prompt(model, mood, vocabulary):
    control = mood["good"].bind(model._backbone, Config(pace=1))
    *before, last = vocabulary.encode(" a great day and a great day")
    assert not control.allows(last, TokenContext(before, [], written=6))
    assert not control.allows(before[-1], TokenContext(before[:-1], [last], written=5))
    assert control.allows(last, TokenContext(before, [], written=2))
    *before, last = vocabulary.encode(" Zqx and Zqx")
    assert control.allows(last, TokenContext(before, [], written=len(before)))


def test_stops_line_breaks_and_punctuation_are_no_words(load_tiny, mood):
    backbone = load_tiny("llada")._backbone
    control, encode = mood["good"].bind(backbone, Config(pace=1)), backbone.vocabulary.encode
    for token in (*backbone.stop_ids, *encode("\n.")):
        assert control.allows(token, TokenContext([token] * 9, [token] * 9, written=9))
    *before, last = encode(" great, great, great, great")
    assert not control.allows(last, TokenContext(before, [], written=len(before)))


def test_the_floor_acts_on_the_sum_and_lifts_no_implausible_token(model, mood, vocabulary):
    backbone, (the, great) = model._backbone, vocabulary.encode(" the great")
    steering = bind_all([mood["good"].at(9), -mood["bad"].at(9)], backbone, Config(floor=0.01))
    logits = torch.full((2, backbone.width), -20.0)
    logits[:, the], logits[:, great] = 0, torch.tensor([-4.0, -5.0])
    assert steering.apply_bias(view(places=2), logits).argmax(dim=1).tolist() == [great, the]


@pytest.mark.slow
def test_automatic_strength_ignores_the_corpus_size(model, vocabulary):
    small, large = (dlmsteer.fit({"good": GOOD * n, "bad": BAD * n}, model, min_docs=1)._fitted for n in (25, 25_000))
    [great] = vocabulary.encode(" great")
    assert table_scores(large)[0, great] > 20 * table_scores(small)[0, great]
    assert cues(large, "good", 8).weights[great] == pytest.approx(cues(small, "good", 8).weights[great], rel=0.7)
    for table in (small, large):
        assert np.average(cues(table, "good", 8).weights ** 2, weights=table.counts.sum(axis=0)) == pytest.approx(1)


def test_a_table_with_no_contrast_does_not_steer(model):
    same = dlmsteer.fit({"a": GOOD, "b": GOOD}, model)
    [steered] = model.generate("I", steer=same["a"], max_new_tokens=6, instruct=False)
    assert steered.text == model.generate("I", max_new_tokens=6)[0].text


def test_the_papers_bias_collapses_where_the_default_does_not(real_model):
    steer = "reading-level=elementary@4"
    paper, default = (
        real_model.generate("The road", steer=steer, max_new_tokens=12, preset=preset)[0].text
        for preset in ("paper", "default")
    )
    assert is_degenerate(paper)
    assert not is_degenerate(default)


@given(st.integers(0, 99), st.sampled_from([1, 4, 30]), st.sampled_from(["random", "confidence"]))
@pytest.mark.slow
def test_a_banned_word_never_appears_however_it_is_spelt(model, seed, steps, order):
    backbone = model._backbone
    wanted = [backbone.vocabulary.ids[token] for token in ("a", "A", "t", "at", "Ġa", ".")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            backbone, "bans", torch.full((backbone.width,), -torch.inf).index_fill(0, torch.tensor(wanted), 0)
        )
        options = {"seed": seed, "steps": steps, "order": order, "max_new_tokens": 30, "temperature": 50, "samples": 12}
        free, banned = (
            "|".join(r.text for r in model.generate(".", ban=ban, **options)) for ban in ([], ["At", "t a"])
        )
    pattern = re.compile(r"\b(at|t a)\b", re.IGNORECASE)
    assert pattern.search(free)
    assert not pattern.search(banned)
