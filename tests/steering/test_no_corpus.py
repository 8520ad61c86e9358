"""Steering by a style in words, and by one reference text."""

import pytest
import torch

from dlmsteer import InputError
from dlmsteer.models.kernels.cache import Query
from dlmsteer.steering.ilrr import NoisedReference
from tests.tiny import BAD, GOOD


def spy_on(model, monkeypatch):
    """Return a list that gathers the queries of the model's passes."""
    backbone, seen = model._backbone, []
    predict = backbone.predict
    monkeypatch.setattr(backbone, "predict", lambda queries: seen.extend(queries) or predict(queries))
    return seen


@pytest.mark.parametrize("kind", ["modernbert", "llada"])
@pytest.mark.parametrize(("task", "text"), [("generate", "The food"), ("infill", "The food was ___{6}.")])
def test_a_style_reaches_the_model_and_stays_out_of_the_result(load_tiny, monkeypatch, kind, task, text):
    run, seen = getattr(model := load_tiny(kind), task), spy_on(model, monkeypatch)
    options = {"samples": 3} | ({"max_new_tokens": 6} if task == "generate" else {})
    plain, styled = run(text, **options), run(text, style="a sea shanty", **options)
    assert "a sea shanty" in model._vocabulary.decode(seen[-1].tokens)
    assert [each.text for each in plain] != [each.text for each in styled]
    assert all(each.target == "a sea shanty" and "shanty" not in each.text for each in styled)


def test_a_style_reaches_gaps_that_are_filled_together(model):
    options = {"simplex": True, "steps": 3, "samples": 3}
    plain, styled = (model.infill("The ___{6}.", style=style, **options) for style in (None, "a sea shanty"))
    assert [each.text for each in plain] != [each.text for each in styled]
    assert all(each.text.startswith("The ") for each in styled)


@pytest.mark.parametrize("can_pack", [True, False])
def test_the_pull_is_ilrrs_formula(model, monkeypatch, can_pack):
    backbone, own, other = model._backbone, list(range(20, 30)), [20, 21, *range(40, 48)]
    monkeypatch.setattr(backbone, "can_cache", can_pack)

    def by_hand(layer, arguments, output):
        states = output[0] if isinstance(output, tuple) else output
        gap = (states[1, 2:] - states[0, 2:]).T
        states[0, 2:] += 0.7 * torch.nn.functional.avg_pool1d(gap, 3, 1, 1, count_include_pad=False).T

    with backbone.layers[0].register_forward_hook(by_hand):
        expected = backbone.module(torch.tensor([own, other])).logits[0, [3, 9]]
    query = Query(own, [3, 9], range(10))
    reference = NoisedReference(other[2:], backbone.mask_id, {0: 0.7}, reach=1)
    companion = reference(query, range(2, 10), [0.5] * 8, None)
    found = backbone.predict([query, Query(own, [3, 9], range(10), companion=companion)])
    torch.testing.assert_close(found[2:], expected, atol=1e-4, rtol=0)
    assert not torch.allclose(found[:2], expected, atol=0.1)


def test_the_reference_is_as_noisy_as_the_output(model, write, monkeypatch):
    write("one.txt", GOOD[0])
    seen, mask = spy_on(model, monkeypatch), model._backbone.mask_id
    model.generate("I", steer="like:one.txt", preset="paper", max_new_tokens=100, steps=4)
    reference = model._vocabulary.encode(f" {GOOD[0]}") * 100
    for query in seen:
        noisy = query.companion.query.tokens
        assert abs(noisy.count(mask) - query.tokens.count(mask)) < 15
        assert noisy[:2] == query.tokens[:2]
        assert all(token in (mask, clean) for token, clean in zip(noisy[2:-1], reference, strict=False))
    assert [query.tokens.count(mask) > 90 for query in seen] == [True, False, False, False]


@pytest.mark.parametrize("options", [{}, {"preset": "fast"}, {"preset": "best"}, {"regex": "[a-z ]{12}"}])
def test_the_output_depends_on_the_reference_and_not_on_the_batch(model, write, options):
    def texts(steer, **more):
        results = model.generate(["I", "The food was"], steer=steer, max_new_tokens=16, **options | more)
        return [each.text for each in results]

    write("a@b=c.txt", GOOD[0]), write("bad.txt", BAD[1])
    assert texts("like:a@b=c.txt@0") == texts(None) != texts("like:a@b=c.txt") != texts("like:bad.txt")
    assert texts("like:bad.txt@2") == texts("like:bad.txt@2", batch_size=1)


def test_like_in_a_run_in_infill_and_where_it_cannot_act(cli, write, checkpoint, model, load_tiny):
    write("one.txt", GOOD[0]), write("blank.txt", " \n")
    command = ("generate", "I", "--steer", "like:one.txt", "--model", checkpoint(), "-o", "run.jsonl")
    assert cli(*command).status == 0
    write("one.txt", BAD[0])
    assert "steering" in cli(*command).err
    assert model.infill("I ___{9}.", steer="like:one.txt@3")[0].text != model.infill("I ___{9}.")[0].text
    for run, steer, cause in [
        (model.generate, "like:missing.txt", "no file"),
        (model.generate, "like:blank.txt", "is empty"),
        (model.generate, ["like:one.txt", "like:one.txt@2"], "one like:FILE only"),
        (model.rewrite, "like:one.txt", "for generate and infill"),
        (load_tiny("causal").generate, "like:one.txt", "reads both ways"),
    ]:
        with pytest.raises(InputError, match=cause):
            run("The food was awful.", steer=steer)
