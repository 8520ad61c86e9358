import math

import pytest
import torch

from dlmsteer import InputError
from dlmsteer.engine import masked_simplex
from dlmsteer.steering import tta
from tests import toy
from tests.engine.test_timed import moods


def lost_share(results):
    frames = [frame for result in results for frame in result.frames[1:]]
    return sum(frame.noisy.count(None) for frame in frames) / sum(len(frame.noisy) for frame in frames)


@pytest.mark.parametrize("time", [0.2, 0.5, 0.8])
def test_evidence_is_the_likelihood_ratio_of_simplex_noise(time):
    noise, times = torch.tensor([-1.5, 0.0, 0.7]), torch.full((3,), time)
    entry = tta.add_noise(torch.zeros(3, dtype=torch.long), times, noise[:, None].clone())[:, 0]
    kept, spread = math.cos(math.pi * time / 2), 5 * math.sin(math.pi * time / 2)
    true, other = (torch.distributions.Normal(mean, spread).log_prob(entry) for mean in (10 * kept, 0))
    assert masked_simplex.evidence(times, noise).tolist() == pytest.approx((true - other).tolist(), abs=1e-3)


def test_a_masked_model_denoises_simplex_noise_and_can_be_guided(denoiser, trained):
    model = denoiser("masked")
    one_step, free = (moods(model.generate("", simplex=True, steps=steps, samples=40)) for steps in (1, 40))
    assert free.count(None) <= 12 < one_step.count(None)  # tokens that are drawn together disagree, until revised
    guided = {
        each: model.generate("", simplex=True, guide=f"{trained('guide')}={each}", samples=40) for each in toy.WORDS
    }
    assert sum(moods(results).count(label) for label, results in guided.items()) >= 56  # by chance, at most 40


def test_a_token_is_lost_more_often_the_later_its_timestep(denoiser):
    def at(time, **settings):
        options = {"simplex": True, "steps": 20, "time_start": time, "time_end": time, "samples": 10, "trace": True}
        return denoiser("masked").generate("", **options, **settings)

    assert lost_share(at(0.05)) == 0
    assert 0.02 < lost_share(at(0.5)) < lost_share(at(0.9))
    left_settles = [frame for result in at(0.9, allocation="linear") for frame in result.frames[1:]]
    assert not any(frame.noisy[0] is None for frame in left_settles)
    assert any(frame.noisy[-1] is None for frame in left_settles)


@pytest.mark.parametrize("steps", [None, 1, 2, 5, 12])
def test_an_encoders_text_grows_from_the_left_until_it_is_whole(model, steps):
    events = list(model.stream("The food", simplex=True, max_new_tokens=12, steps=steps))
    drafts = [[token is not None for token in event.tokens] for event in events]
    assert len(drafts) == 1 + (steps or 24)
    assert all(draft == sorted(draft, reverse=True) for draft in drafts)
    assert sum(drafts[1]) == math.ceil(12 / (steps or 12))
    assert drafts[-1] == [True] * 12


def test_an_encoder_sees_few_masks_at_once(model, monkeypatch):
    backbone, seen = model._backbone, []
    ask = backbone.predict
    monkeypatch.setattr(backbone, "predict", lambda queries: seen.extend(queries) or ask(queries))
    model.generate("The food", simplex=True, max_new_tokens=20, time_start=0.0, time_end=0.0)
    assert [query.tokens.count(backbone.mask_id) for query in seen] == [4] * 20  # a new token, and the lookahead


@pytest.mark.parametrize("preset", ["default", "fast", "paper"])
def test_rows_do_not_depend_on_their_batch(denoiser, trained, preset):
    options = {"guide": f"{trained('guide')}=good", "allocation": "adaptive", "steps": 8, "samples": 3}
    options |= {"simplex": True, "preset": preset, "max_new_tokens": 6, "int8": False}
    prompts = ["the food was", "", "the"]
    together, alone = (denoiser("masked").generate(prompts, batch_size=size, **options) for size in (16, 1))
    assert [result.text for result in together] == [result.text for result in alone]


def test_bans_hold_for_tokens_that_are_never_drawn_again(denoiser):
    model, options = denoiser("masked"), {"simplex": True, "samples": 30}
    assert any("was great" in result.text for result in model.generate("", **options))
    assert not any("was great" in result.text for result in model.generate("", ban="was great", **options))


@pytest.mark.parametrize("favourite", [",", " the"])
def test_tokens_that_are_drawn_together_do_not_stutter(model, predict, favourite):
    [token] = model._backbone.vocabulary.encode(favourite)
    predict(model, lambda logits, rows, columns: logits[:, token].fill_(100))
    [result] = model.generate("I", simplex=True, steps=1, max_new_tokens=4)
    assert result.text.count(favourite) == 2
    assert favourite * 2 not in result.text


def test_it_fills_gaps_around_fixed_words(denoiser):
    filled = denoiser("masked").infill("the ___{1} was ___{1} and superb", simplex=True, samples=20)
    assert [toy.mood(result.text) for result in filled].count("good") >= 14


def test_what_cannot_run_so_is_refused(model, load_tiny, denoiser):
    for other in ("llada", "causal"):
        with pytest.raises(InputError, match="simplex needs a masked language model"):
            load_tiny(other).generate("The food", simplex=True)
    with pytest.raises(InputError, match="simplex process, so it has no use for pace"):
        model.generate("The food", simplex=True, pace=0.5)
    with pytest.raises(InputError, match="cannot be made to include"):
        model.generate("The food", simplex=True, include="soup")
    with pytest.raises(InputError, match="Drop --simplex"):
        model.rewrite("The food", simplex=True, ban="food")
    with pytest.raises(InputError, match="uniform process, so it has no use for simplex"):
        denoiser("uniform").generate("", simplex=True)


def test_switched_off_it_changes_nothing(model):
    assert model.generate("The food", simplex=False) == model.generate("The food")


def test_texts_of_different_lengths_keep_their_own_timesteps_in_a_batch(model):
    templates = ["The food ___{2}.", "The food ___{7}."]
    together, alone = (model.infill(templates, simplex=True, batch_size=size, trace=True) for size in (16, 1))
    assert [[frame.time for frame in each.frames] for each in together] == [
        [frame.time for frame in each.frames] for each in alone
    ]
    assert [each.text for each in together] == [each.text for each in alone]
