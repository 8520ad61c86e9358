"""`paper` against TTA-Diffusion's sampler, written out as one dense loop on stock models."""

import math

import pytest
import torch
import transformers
from torch.nn.functional import one_hot

import dlmsteer
from dlmsteer import InputError
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.sampling import derive, uniform

STEPS, LENGTH = 20, 5


def plain_loop(row, folder, *, alpha, remember_guided):
    """Yield each step's tokens, and the timesteps of the noise that they then get. Only the noise is the `row`'s."""
    backbone, guide = row.backbone, transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    table, guide_table = backbone.embeddings, guide.get_input_embeddings().weight.detach()
    canvas, size = torch.tensor([token or 0 for token in row.job.canvas.tokens]), len(table)
    places, generator = torch.tensor(row.job.editable), torch.Generator().manual_seed(int(row.key))
    state, belief = 5 * torch.randn(LENGTH, size, generator=generator), torch.zeros(LENGTH, size)
    for step, t in enumerate(reversed(range(STEPS))):
        soft = (state.softmax(1) + belief.softmax(1)) / 2 @ table + t / STEPS * table[backbone.mask_id]
        output = backbone.module(inputs_embeds=table[canvas].index_put((places,), soft)[None])
        logits = belief = output.logits[0, places].detach() + backbone.bans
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
        waits = -torch.log1p(-uniform(derive(derive(row.keys[places], step)[:, None], order)))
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


@pytest.mark.parametrize(("seed", "prompt"), [(0, ""), (1, "the room"), (2, "the")])
@pytest.mark.parametrize("change", [{}, {"allocation": "constant"}, {"self_condition": "unguided"}], ids=str)
def test_paper_gives_the_plain_loops_tokens_and_timesteps(denoiser, trained, monkeypatch, seed, prompt, change):
    rows, make, model = [], Runner.sequence, denoiser("simplex")
    monkeypatch.setattr(Runner, "sequence", lambda self, job: rows.append(make(self, job)) or rows[-1])
    options = {"steps": STEPS, "min_new_tokens": LENGTH, "max_new_tokens": LENGTH, "seed": seed, **change}
    options["top_k"] = model._backbone.width  # cuts nothing, and makes one race of each draw
    [result] = model.generate(prompt, guide=f"{trained('guide')}=good", preset="paper", trace=True, **options)
    alpha = 1 if "allocation" in change else 0.6
    expected = plain_loop(rows[0], trained("guide"), alpha=alpha, remember_guided="self_condition" not in change)
    for frame, (tokens, times) in zip(result.frames, expected, strict=True):
        assert frame.tokens == [model._backbone.vocabulary.texts[token] for token in tokens]
        assert times is None or frame.times == pytest.approx((times / STEPS).tolist(), abs=1e-3)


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
