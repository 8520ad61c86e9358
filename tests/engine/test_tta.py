"""`paper` against TTA-Diffusion's sampler, written out as one dense loop on stock models."""

import json
import math
import shutil

import pytest
import torch
import transformers
from torch.nn.functional import one_hot

import dlmsteer
from dlmsteer import InputError
from dlmsteer.engine.sampling import derive_keys, sequence_key, uniform
from tests import tiny

STEPS, LENGTH = 20, 5
CHANGES = [{}, {"allocation": "constant"}, {"self_condition": "unguided"}]


def plain_loop(denoiser, guide, prompt, bans, *, seed, alpha, remember_guided):
    """Yield each step's tokens, and the timesteps of the noise that they then get. Only the random numbers are ours."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(denoiser)
    module = transformers.AutoModelForMaskedLM.from_pretrained(denoiser)
    guide = transformers.AutoModelForSequenceClassification.from_pretrained(guide)
    table, guide_table = (each.get_input_embeddings().weight.detach() for each in (module, guide))
    *start, end = tokenizer(prompt)["input_ids"]
    canvas, size = torch.tensor([*start, *[0] * LENGTH, end]), len(table)
    places, key = len(start) + torch.arange(LENGTH), sequence_key((seed, 0, 0))
    keys, generator = derive_keys(key, 1 + torch.arange(LENGTH)), torch.Generator().manual_seed(int(key))
    state, belief = 5 * torch.randn(LENGTH, size, generator=generator), torch.zeros(LENGTH, size)
    for step, t in enumerate(reversed(range(STEPS))):
        soft = (state.softmax(1) + belief.softmax(1)) / 2 @ table + t / STEPS * table[tokenizer.mask_token_id]
        output = module(inputs_embeds=table[canvas].index_put((places,), soft)[None])
        logits = belief = output.logits[0, places].detach() + bans
        if t == 0:
            yield logits.argmax(1), None
            return
        for _ in range(3):
            logits = logits.detach().requires_grad_()
            read = guide_table[canvas].index_put((places,), logits.softmax(1) @ guide_table)
            bad, good = guide(inputs_embeds=read[None]).logits[0].log_softmax(0)
            slope, by_token = torch.autograd.grad(good - bad / 200, (logits, read))
            logits = logits.detach() + 2000 * slope
        belief = logits if remember_guided else belief
        chances, order = logits.softmax(1).sort(descending=True)
        chances[chances.cumsum(1) - chances >= 0.99] = 0
        waits = -torch.log1p(-uniform(derive_keys(derive_keys(keys, step)[:, None], order)))
        tokens = order.gather(1, (chances / waits).argmax(1, keepdim=True))[:, 0]
        norms = by_token.norm(dim=1)
        low, high = norms[1:-1].aminmax()  # the prompt counts
        importance = (norms[places] - low) / (high - low + 1e-8)
        times = (alpha * t + (1 - alpha) * ((1 - importance) * t)).long().clamp(1, STEPS - 1) - 1
        yield tokens, times
        curve = ((torch.arange(STEPS).double() / STEPS + 1e-4) / (1 + 1e-4) * math.pi / 2).cos() ** 2
        kept = (curve / curve[0])[times, None]
        noise = 5 * torch.randn(LENGTH, size, generator=generator)
        state = (kept.sqrt() * (10 * one_hot(tokens, size) - 5) + (1 - kept).sqrt() * noise).float()


@pytest.fixture(scope="module")
def untrained(checkpoint, tmp_path_factory):
    """The folders of a random simplex denoiser and a random guide."""
    denoiser, guide = tmp_path_factory.mktemp("simplex"), tmp_path_factory.mktemp("guide")
    shutil.copytree(checkpoint("roberta"), denoiser, dirs_exist_ok=True)
    config = json.loads((denoiser / "config.json").read_text())
    config["dlmsteer"] = {
        "process": "simplex",
        "timesteps": STEPS,
        "token_times": False,
        "lengths": [1] * 16,
        "version": 1,
    }
    (denoiser / "config.json").write_text(json.dumps(config))
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(guide)
    labelled = transformers.RobertaConfig(**tiny.shape(tokenizer), id2label={0: "bad", 1: "good"})
    tiny.randomised(transformers.RobertaForSequenceClassification(labelled)).save_pretrained(guide)
    return denoiser, guide


def assert_matches_oracle(denoiser, guide, seed, prompt, change):
    model = dlmsteer.load(denoiser, device="cpu", dtype="float32")
    bans, texts = model._backbone.bans, model._backbone.vocabulary.texts  # for the oracle
    options = {"steps": STEPS, "min_new_tokens": LENGTH, "max_new_tokens": LENGTH, "seed": seed, **change}
    options["top_k"] = len(bans)  # cuts nothing, and makes each sample one Gumbel-max
    [result] = model.generate(prompt, guide=f"{guide}=good", preset="paper", trace=True, **options)
    variant = {"alpha": 1 if "allocation" in change else 0.6, "remember_guided": "self_condition" not in change}
    expected = plain_loop(denoiser, guide, prompt, bans, seed=seed, **variant)
    for frame, (tokens, times) in zip(result.frames, expected, strict=True):
        assert frame.tokens == [texts[token] for token in tokens]
        assert times is None or frame.times == pytest.approx((times / STEPS).tolist(), abs=1e-3)


@pytest.mark.parametrize(("seed", "prompt"), [(0, ""), (1, "The food")])
@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_paper_gives_the_plain_loops_tokens_and_timesteps(untrained, seed, prompt, change):
    assert_matches_oracle(*untrained, seed, prompt, change)


@pytest.mark.parametrize(("seed", "prompt"), [(0, ""), (1, "the room"), (2, "the")])
@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_the_same_on_a_trained_model(trained, seed, prompt, change):
    assert_matches_oracle(trained("simplex"), trained("guide"), seed, prompt, change)


@pytest.mark.parametrize("setting", [{"self_condition": "guided"}, {"tta_details": True}])
def test_only_a_trained_simplex_denoiser_takes_its_settings(model, setting):
    for simplex in (False, True):
        with pytest.raises(InputError, match=f"no use for {next(iter(setting))}"):
            model.generate("The", simplex=simplex, **setting)


@pytest.mark.parametrize("steps", [1, 2])
def test_paper_runs_with_the_fewest_steps_and_keeps_to_bans(denoiser, steps):
    results = denoiser("simplex").generate("", preset="paper", steps=steps, ban="the", samples=4)
    assert all(result.text and "the" not in result.text.split() for result in results)


def test_the_default_forgets_the_guide_and_allocates_and_paper_remembers_it(trained):
    model = dlmsteer.load(trained("simplex"), device="cpu")

    def texts(**options):
        return model.generate("", guide=f"{trained('guide')}=good", samples=8, steps=8, trace=True, **options)

    assert texts() == texts(self_condition="unguided", allocation="adaptive") != texts(allocation="constant")
    assert texts() != texts(self_condition="guided")
    assert texts(preset="paper") == texts(preset="paper", self_condition="guided")
