import math
from itertools import product

import pytest
import torch

import dlmsteer
from dlmsteer import InputError
from dlmsteer.engine import uniform
from dlmsteer.steering import tta
from dlmsteer.training.denoiser import redrawn
from tests import toy

PROCESSES = ["simplex", "uniform", "masked"]


def moods(results):
    return [toy.mood(result.input.lower() + result.text) for result in results]


@pytest.mark.parametrize("time", [0.1, 0.35, 0.9])
def test_simplex_noise_has_the_closed_forms_mean_and_variance(time):
    count, kept = 20_000, math.cos(math.pi * time / 2) ** 2
    noise = torch.randn(count, 3, generator=torch.Generator().manual_seed(0))
    state = tta.add_noise(torch.ones(count, dtype=torch.long), torch.full((count,), time), noise) - 5 * kept**0.5
    assert state.mean(dim=0).tolist() == pytest.approx([kept**0.5 * each for each in (-5, 5, -5)], abs=0.1)
    assert state.var(dim=0).tolist() == pytest.approx([25 * (1 - kept)] * 3, rel=0.05)


def test_uniform_noise_keeps_a_token_as_the_closed_form_says():
    torch.manual_seed(0)
    noisy = redrawn(torch.zeros(20_000, dtype=torch.long), torch.full((20_000,), 0.4), torch.arange(4))
    assert (noisy.bincount() / 20_000).tolist() == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.01)


@pytest.mark.parametrize(("t", "s"), [(1.0, 0.7), (0.6, 0.5), (0.3, 0.0)])
def test_the_uniform_posterior_agrees_with_enumeration(t, s):
    prior = [0.5, 0.2, 0.3, 0.0]

    def q(after, before, kept):
        return kept * (after == before) + (1 - kept) / 4

    for noisy in range(4):
        joint = torch.zeros(4)
        for clean, middle in product(range(4), repeat=2):
            joint[middle] += prior[clean] * q(middle, clean, 1 - s) * q(noisy, middle, (1 - t) / (1 - s))
        arguments = (torch.tensor([each]) for each in ([*prior, 0.0], noisy, t, s))
        ours = uniform.posterior(*arguments, torch.arange(5) < 4).softmax(dim=1)[0]
        assert ours.tolist() == pytest.approx([*(joint / joint.sum()).tolist(), 0], abs=1e-6)


@pytest.mark.parametrize("process", PROCESSES)
def test_a_tiny_model_learns_the_toy_language_and_can_be_guided(denoiser, trained, process):
    free = moods(denoiser(process).generate("", samples=40))
    assert min(free.count("good"), free.count("bad")) >= 6
    assert free.count(None) <= 14
    guided = {
        each: denoiser(process).generate("", guide=f"{trained('guide')}={each}", samples=40) for each in toy.WORDS
    }
    assert sum(moods(results).count(label) for label, results in guided.items()) >= 56  # by chance, at most 40


@pytest.mark.parametrize("process", ["simplex", "uniform"])
def test_a_table_steers_alone_and_with_a_guide(denoiser, trained, process):
    model = denoiser(process)
    table = dlmsteer.fit({label: [e.text for e in toy.EXAMPLES if e.label == label] for label in toy.WORDS}, model)
    assert moods(model.generate("", steer=table["bad"], samples=20)).count("good") <= 2
    both = model.generate("", steer=table["bad"], guide=f"{trained('guide')}=bad", allocation="adaptive", samples=20)
    assert moods(both).count("good") == 0
    assert both[0].target == "bad"


@pytest.mark.parametrize("process", PROCESSES)
def test_rows_do_not_depend_on_their_batch(denoiser, trained, process):
    options = {"guide": f"{trained('guide')}=good", "allocation": "shuffled", "steps": 6, "samples": 3}
    prompts = ["the food was", "", "the"]
    together, alone = (denoiser(process).generate(prompts, batch_size=size, **options) for size in (16, 1))
    assert [result.text for result in together] == [result.text for result in alone]


@pytest.mark.parametrize("process", ["simplex", "uniform"])
def test_prompts_lengths_fixed_words_and_bans(denoiser, process):
    model = denoiser(process)
    assert moods(model.generate("The room was grim", samples=20)).count("bad") >= 14
    assert {len(result.text.split()) for result in model.generate("", samples=20)} == {6, 7}
    assert {len(result.text.split()) for result in model.generate("", min_new_tokens=7, samples=8)} == {7}
    assert len(model.generate("", max_new_tokens=1, allocation="linear")[0].text.split()) == 1
    filled = [result.text for result in model.infill("the ___{1} was ___{1} and superb", samples=20)]
    assert [toy.mood(text) for text in filled].count("good") >= 14
    assert all(text.endswith(" and superb") for text in filled)
    assert not any("food" in result.text for result in model.generate("", ban="food", samples=20))


def test_frames_show_each_tokens_timestep(denoiser, trained):
    options = {"guide": f"{trained('guide')}=good", "allocation": "adaptive", "self_condition": "guided"}
    [result] = denoiser("simplex").generate("", steps=10, trace=True, **options)
    assert "".join(result.frames[-1].tokens).strip() == result.text
    assert sorted(commit.position for commit in result.trace) == list(range(len(result.text.split())))
    frame, next_frame = result.frames[2:4]
    assert frame.times == pytest.approx([next_frame.time * (1 - 0.4 * g) for g in frame.importance], abs=0.002)
    assert (result.frames[-1].confidence > 0.5) == (toy.mood(result.text) == "good")


def test_a_setting_that_the_process_cannot_use_is_refused(denoiser):
    with pytest.raises(InputError, match="simplex process, so it has no use for block_size"):
        denoiser("simplex").generate("", block_size=4)
    with pytest.raises(InputError, match="Rewriting needs a masked model"):
        denoiser("uniform").rewrite("the food", ban="food")
    with pytest.raises(InputError, match="only with --allocation"):
        denoiser("masked").generate("", monotone=True)


def test_nan_fails_only_its_own_row(denoiser, predict):
    def spoil(logits, rows, columns):
        logits[(rows == 0) & (rows.max() > 0)] = torch.nan

    predict(denoiser("simplex"), spoil)
    results = denoiser("simplex").generate("", samples=2, steps=3, ban="food")
    assert sorted(result.finish_reason for result in results) == ["error", "length"]
