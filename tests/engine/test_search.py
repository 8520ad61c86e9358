import re

import pytest
import torch

from dlmsteer import InputError
from dlmsteer.models.scorers import Critic

PROMPTS = ["The food", "What a", "I"]


def letters(texts):
    return [len(re.findall("[a-z]", text)) for text in texts]


@pytest.mark.parametrize("kind", ["modernbert", "llada", "dream", "causal", "bd3lm"])
def test_search_raises_the_scorers_score(load_tiny, kind):
    def score(**options):
        settings = {"chat": False, "max_new_tokens": 16, "min_new_tokens": 16, "temperature": 1.5, "samples": 6}
        return sum(letters([each.text for each in load_tiny(kind).generate(PROMPTS, **settings, **options)]))

    assert score(scorer=lambda texts: [10 * each for each in letters(texts)]) > 1.2 * score()


def test_a_searched_row_does_not_depend_on_its_batch(model, mood, checkpoint):
    def texts(**options):
        settings = {"critic": str(checkpoint("causal")), "max_new_tokens": 12, "int8": False}
        return [each.text for each in model.generate(PROMPTS, steer=mood["good"], **settings, **options)]

    assert texts(batch_size=6) == texts() != texts(seed=1)


@pytest.mark.parametrize("kind", ["causal", "modernbert"])
def test_a_searched_stream_only_grows_and_its_trace_spells_the_text(load_tiny, kind):
    events = list(load_tiny(kind).stream("I", scorer=letters, max_new_tokens=20, min_new_tokens=20, trace=True))
    result = events[-1].result
    assert all(result.text.startswith(event.text) for event in events)
    assert sorted(commit.position for commit in result.trace) == list(range(20))


@pytest.mark.parametrize("scorer", [lambda texts: [], lambda texts: [float("nan")] * len(texts), lambda _: "abc", 3])
def test_a_scorer_that_gives_no_numbers_is_named(model, scorer):
    with pytest.raises(InputError, match="scorer must|be callable"):
        model.generate("I", scorer=scorer, max_new_tokens=4)


def test_infill_takes_the_fill_that_the_scorer_likes(model):
    def score(**options):
        results = model.infill(["I ___{3} it.", "The ___{3} was sad."], samples=3, temperature=1.5, **options)
        return sum(letters([each.text for each in results]))

    assert score(scorer=lambda texts: [50 * each for each in letters(texts)]) > score()


def test_the_critics_shared_opening_changes_no_probability(load_tiny):
    backbone = load_tiny("causal")._backbone
    critic, text = Critic(backbone, ""), "The food was great and the staff were rude."
    tokens = backbone.vocabulary.encode(text)
    whole = torch.tensor([[*critic._opening, *tokens]])
    plain = backbone.module(whole).logits[0, :-1].log_softmax(1).gather(1, whole[0, 1:, None])[-len(tokens) :, 0]
    assert critic._log_probs(tokens[:3], [tokens[3:], tokens[3:5]])[0] == pytest.approx(plain[3:].tolist(), abs=1e-4)
