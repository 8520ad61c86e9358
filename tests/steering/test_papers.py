"""The files that read like the papers hold the code that runs."""

import pytest

import dlmsteer
from dlmsteer.steering import paced, swai, tta
from tests.tiny import BAD, GOOD


@pytest.fixture
def called(monkeypatch):
    """called(module, *names) returns a set, which gets the name of each of those functions that is called."""

    def watch(module, *names):
        seen = set()

        def watched(name, function):
            return lambda *arguments: seen.add(name) or function(*arguments)

        for name in names:
            monkeypatch.setattr(module, name, watched(name, getattr(module, name)))
        return seen

    return watch


def test_the_paper_preset_runs_dlm_swai_and_none_of_our_additions(model, called):
    names = {"dirichlet_prior", "log_odds", "z_score", "steering_bias", "apply_bias"}
    papers = called(swai, *names)
    ours = called(paced, "paced_control", "floored")
    table = dlmsteer.fit({"good": GOOD, "bad": BAD}, model, min_docs=1)
    model.generate("The", steer=table["good"], preset="paper", max_new_tokens=2)
    assert papers == names
    assert not ours
    model.generate("The", steer=table["good"], max_new_tokens=2)
    assert ours == {"paced_control", "floored"}


def test_a_guided_simplex_run_calls_tta_diffusion(denoiser, trained, called):
    names = {"guidance_step", "token_importance", "normalise", "token_timesteps", "add_noise", "authors_times"}
    model = denoiser("simplex")
    guide = f"{trained('guide')}=good"
    seen = called(tta, *names)
    model.generate("", guide=guide, preset="paper", steps=2, max_new_tokens=3)
    assert seen == names
