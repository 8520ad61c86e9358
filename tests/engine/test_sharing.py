"""What a causal model is spared: a prompt that rows share, and the passes for tokens that were guessed."""

import itertools

import pytest
import torch

import dlmsteer
from dlmsteer.engine.guessing import guess
from dlmsteer.kernels.queries import Pattern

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
    openings = [query.slot.page.opening for query in passes[3]]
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


def test_forks_share_the_opening_too(watched):
    model, passes = watched()
    options = {"system": SYSTEM, "preset": "best", "int8": False, "scorer": lambda texts: list(map(len, texts))}
    cached = model.generate("I", **options, **LENGTH)
    assert max(sum(bool(query.slot.page.opening) for query in queries) for queries in passes) >= 5
    assert cached == model.generate("I", cache=False, **options, **LENGTH)


def test_a_guess_follows_the_longest_and_then_the_latest_match_in_the_prompt():
    prompt = [0, 1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 9, 10, 11]
    assert guess([*prompt, 0, 1, 2], len(prompt), 9) == [3, 4, 5, 6, 7, 8]
    assert guess([*prompt, 0, 1, 2], len(prompt), 3) == [3, 4, 5]
    assert guess([*prompt, 1, 2], len(prompt), 9) == [9, 10, 11]
    assert guess([*prompt, 99, 2], len(prompt), 9) == guess(prompt, len(prompt), 9) == []


@pytest.mark.parametrize("preset", ["default", "best"])
@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS[:2]])
def test_right_guesses_save_passes_and_no_guess_changes_the_text(watched, monkeypatch, mood, prompts, preset):
    model, passes = watched()
    options = {"steer": mood["good"], "system": SYSTEM, "min_new_tokens": 30, "max_new_tokens": 30, "trace": True}
    options |= {"preset": preset, "int8": False}
    expected, unguessed = model.generate(prompts, **options), len(passes)
    texts = {tuple(query.tokens[:-1]) for query in itertools.chain(*passes)}

    def partly_right(text, prompt, most):
        longest = max((each for each in texts if each[: len(text)] == tuple(text)), key=len, default=())
        return [*longest[len(text) :][: len(text) % 4], 20][: max(0, most)]

    passes.clear()
    monkeypatch.setattr("dlmsteer.engine.processes.block_causal.guess", partly_right)
    monkeypatch.setattr(type(model._backbone), "cheap_tokens", 24)
    results = model.generate(prompts, **options)
    assert len(passes) < 0.85 * unguessed
    for result, plain in zip(results, expected, strict=True):
        assert result.text == plain.text
        chances = ([commit.probability for commit in each.trace] for each in (result, plain))
        torch.testing.assert_close(*chances, atol=1e-3, rtol=0)
