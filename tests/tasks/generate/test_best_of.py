import re

import pytest
import torch

import dlmsteer
from dlmsteer import InputError
from dlmsteer.models.scorers import Critic

PROMPTS = ["The food", "What a", "I"]


def letters(texts):
    return [len(re.findall("[a-z]", text)) for text in texts]


@pytest.mark.parametrize("kind", ["modernbert", "llada", "dream", "causal", "bd3lm"])
def test_the_best_of_six_whole_texts_is_given(load_tiny, kind):
    seen = []

    def scorer(texts):
        seen.extend(texts)
        return [1000 * count for count in letters(texts)]

    settings = {"chat": False, "max_new_tokens": 16, "min_new_tokens": 16, "temperature": 1.5, "int8": False}
    [plain] = load_tiny(kind).generate("The food", **settings)
    [best] = load_tiny(kind).generate("The food", scorer=scorer, **settings)
    assert (len(seen), seen[0]) == (6, f"The food{plain.text}")
    assert f"The food{best.text}" in seen
    assert letters([f"The food{best.text}"]) == [max(letters(seen))]


def test_a_draw_that_fails_loses(model):
    class Picky(dlmsteer.Steering):
        def fault(self, text):
            return None if text == " great" else "It is not great."

    options = {"steer": Picky(""), "regex": " (awful|great)", "temperature": 100, "top_k": 0, "samples": 8}
    plain = sum(result.text == " great" for result in model.generate("I", **options))
    ranked = sum(result.text == " great" for result in model.generate("I", preset="best", **options))
    assert plain < ranked


def test_a_ranked_row_does_not_depend_on_its_batch(model, mood, checkpoint):
    def texts(**options):
        settings = {"critic": str(checkpoint("causal")), "max_new_tokens": 12, "int8": False}
        return [each.text for each in model.generate(PROMPTS, steer=mood["good"], **settings, **options)]

    assert texts(batch_size=6) == texts() != texts(seed=1)


@pytest.mark.parametrize("kind", ["causal", "modernbert"])
def test_a_ranked_stream_only_grows_and_its_trace_spells_the_text(load_tiny, kind):
    events = list(load_tiny(kind).stream("I", scorer=letters, max_new_tokens=20, min_new_tokens=20, trace=True))
    result = events[-1].result
    assert all(result.text.startswith(event.text) for event in events)
    assert sorted(commit.position for commit in result.trace) == list(range(20))
    assert events[-1].commits == result.trace


@pytest.mark.parametrize("scorer", [lambda texts: [], lambda texts: [float("nan")] * len(texts), lambda _: "abc", 3])
def test_a_scorer_that_gives_no_numbers_is_named(model, scorer):
    with pytest.raises(InputError, match="scorer must|be callable"):
        model.generate("I", scorer=scorer, max_new_tokens=4)


def test_infill_takes_the_fill_that_the_scorer_likes(model):
    def score(**options):
        results = model.infill(["I ___{3} it.", "The ___{3} was sad."], samples=3, temperature=1.5, **options)
        return sum(letters([each.text for each in results]))

    assert score(scorer=lambda texts: [50 * each for each in letters(texts)]) > score()


def test_the_critic_scores_what_follows_the_shared_start_by_the_stock_models_probabilities(load_tiny):
    backbone = load_tiny("causal")._backbone
    texts = ["The food was great and the staff were rude.", "The food was awful."]
    shared = len(backbone.vocabulary.encode("The food was"))
    endings = []
    for text in texts:
        tokens = backbone.vocabulary.encode(text)
        whole = torch.tensor([[*backbone.frame(chat=False)[0], *tokens]])
        log_probs = backbone.module(whole).logits[0, :-1].log_softmax(1).gather(1, whole[0, 1:, None])[:, 0]
        endings.append(log_probs[shared - len(tokens) :].clamp(max=-0.7))
    expected = [float((ending - torch.cat(endings).mean()).sum()) for ending in endings]
    assert Critic(backbone, "")(texts) == pytest.approx(expected, abs=1e-3)
