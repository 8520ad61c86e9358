"""Prefix caching: a prompt that sequences share is computed once."""

import itertools

import pytest

import dlmsteer
from dlmsteer.models.kernels.packing import Pattern

SYSTEM = "The food was great and the staff were lovely. " * 8
PROMPTS = ["I", "What a great place, thank you so much!", "A terrible day"]
LENGTH = {"min_new_tokens": 12, "max_new_tokens": 12}


@pytest.fixture
def watched(checkpoint, monkeypatch):
    """watched(kind) is a fresh model, with a list that gets the queries of each of its passes."""

    def load(kind="chat"):
        model, passes = dlmsteer.load(checkpoint(kind), device="cpu", dtype="float32"), []
        predict = model._backbone.predict
        monkeypatch.setattr(model._backbone, "predict", lambda queries: passes.append(queries) or predict(queries))
        return model, passes

    return load


@pytest.mark.parametrize("kind", ["chat", "sdar", "windowed"])
def test_rows_compute_and_store_a_shared_opening_once(watched, kind):
    model, passes = watched("chat" if kind == "windowed" else kind)
    if kind == "windowed":
        model._backbone.patterns = [Pattern(20, block=1), Pattern(block=1)]
    cached = model.generate(PROMPTS, system=SYSTEM, samples=2, **LENGTH)
    queries = list(itertools.chain(*passes))
    assert sum(40 in query.computed for query in queries) == 1
    openings = [query.slot.page.shared_prefix for query in passes[3]]
    assert len(openings) == 6
    assert openings.count(None) == 1  # the row that computed it
    assert len({opening.slot for opening in openings if opening}) == 1
    assert cached == model.generate(PROMPTS, system=SYSTEM, samples=2, cache=False, **LENGTH)


def test_samples_compute_their_prompt_once_even_if_it_is_not_kept(watched):
    model, passes = watched()
    model.generate("I", system=SYSTEM, **LENGTH)
    passes.clear()
    prompt = "A terrible day with a sad ending. " * 3
    cached = model.generate(prompt, system=SYSTEM, samples=4, **LENGTH)
    assert [len(query.computed) > 1 for query in itertools.chain(*passes)].count(True) == 1
    assert cached == model.generate(prompt, system=SYSTEM, samples=4, cache=False, **LENGTH)


def test_samples_that_end_at_their_first_step_share_their_prompt_too(watched):
    model, passes = watched()
    model.generate("I", system=SYSTEM, regex="yes|no", samples=5)
    assert sum(40 in query.computed for query in itertools.chain(*passes)) == 1


def test_the_draws_of_best_of_n_share_the_prefix_too(watched):
    model, passes = watched()
    options = {"system": SYSTEM, "preset": "best", "int8": False, "scorer": lambda texts: list(map(len, texts))}
    cached = model.generate("I", **options, **LENGTH)
    assert max(sum(bool(query.slot.page.shared_prefix) for query in queries) for queries in passes) >= 5
    assert cached == model.generate("I", cache=False, **options, **LENGTH)
