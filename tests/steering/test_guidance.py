import pytest
import torch

import dlmsteer
from dlmsteer import InputError
from dlmsteer.config import Config
from dlmsteer.steering import guidance
from dlmsteer.steering.base import View
from dlmsteer.steering.guidance import Guides, Reader
from tests import toy


@pytest.fixture
def scene(model, checkpoint):
    """A text whose last two tokens are being predicted, and a way to bind a guide to it."""
    backbone = model._backbone
    tokens = torch.tensor([backbone.vocabulary.encode("The food was great and")])
    size = tokens.shape[1]
    everywhere, places = torch.ones_like(tokens, dtype=torch.bool), torch.tensor([size - 2, size - 1])
    view = View(tokens, everywhere, everywhere, torch.zeros(1), places * 0, places, torch.zeros(1))
    logits = 2 * torch.randn(2, backbone.width, generator=torch.Generator().manual_seed(0)) + backbone.bans

    def bind(spec="positive@1", kind="classifier", **settings):
        [guide] = Guides().resolve(f"{checkpoint(kind)}={spec}")
        return guide.bind(backbone, Config(guide_iterations=1, **settings))

    return view, logits, bind


def log_probs(control, embeddings):
    """The stock model's own answer, for one framed text."""
    stock = control.guide.classifier.model.double()
    table = stock.get_input_embeddings().weight
    return stock(inputs_embeds=torch.cat([table[[0]], embeddings.double(), table[[2]]])[None]).logits[0].log_softmax(0)


@pytest.mark.parametrize("kind", ["classifier", "foreign-classifier"])
@pytest.mark.parametrize("contrast", [0.0, 1.0])
def test_the_gradient_matches_finite_differences(scene, kind, contrast):
    view, logits, bind = scene
    control = bind(kind=kind, guide_contrast=contrast)
    bias, table = control.bias(view, logits), control.reader.embeddings.double()

    def objective(logits):
        chances = log_probs(control, torch.cat([table[view.tokens[0, :-2]], logits.softmax(dim=1) @ table]))
        return chances[2] - contrast * chances[:2].logsumexp(0)

    for place, token in zip([0, 0, 0, 1, 1, 1], logits.topk(3).indices.flatten(), strict=True):
        nudge = torch.zeros_like(logits, dtype=torch.float64)
        nudge[place, token] = 1e-4
        slope = (objective(logits + nudge) - objective(logits - nudge)) / 2e-4
        assert float(bias[place, token]) == pytest.approx(float(slope), rel=0.01, abs=1e-6)


def test_candidates_change_little(scene):
    view, logits, bind = scene
    full, top = (bind(guide_candidates=count).bias(view, 3 * logits) for count in (0, 40))
    assert (full - top).abs().max() < 0.02 * full.abs().max()


def test_exact_guidance_agrees_with_enumeration(scene):
    view, logits, bind = scene
    logits[:, 40:] = -torch.inf
    control = bind("positive@3", guide_method="exact")
    ours, table = control.rescore(view, logits).softmax(dim=1), control.reader.embeddings
    for place, position in enumerate(view.positions):
        weights = logits[place].softmax(0).double()
        for token in weights.nonzero()[:, 0]:
            text = view.tokens[0].index_put((position,), token)
            weights[token] *= log_probs(control, table[text])[2].exp() ** 3
        assert ours[place].tolist() == pytest.approx((weights / weights.sum()).tolist(), abs=1e-4)


def test_first_order_guidance_is_the_slope_toward_each_token(scene):
    view, logits, bind = scene
    control = bind(guide_method="first-order")
    bias, table = control.bias(view, logits), control.reader.embeddings.double()
    text = table[view.tokens[0]]
    for token in (20, 100, int(view.tokens[0, -1])):
        moved = torch.cat([text[:-1], text[-1:].lerp(table[token], 1e-5)])
        slope = (log_probs(control, moved) - log_probs(control, text))[2] / 1e-5
        assert float(bias[1, token]) == pytest.approx(float(slope), rel=0.01, abs=1e-5)


def test_schedule_window_and_direction(scene):
    view, logits, bind = scene
    view = view._replace(progress=torch.tensor([0.25]))
    plain = bind().bias(view, logits)
    assert torch.allclose(bind(guide_schedule="rising").bias(view, logits), 0.25 * plain)
    assert torch.allclose(bind(guide_schedule="falling").bias(view, logits), 0.75 * plain)
    assert bind(guide_start=0.5).bias(view, logits) is None
    toward, away = (bind(spec, guide_contrast=1).bias(view, logits) for spec in ("POSITIVE@1", "positive@-1"))
    assert torch.allclose(away, -toward, atol=1e-6)


def test_several_guides_add_up_or_take_turns(denoiser, trained, monkeypatch):
    calls, shift = [], guidance._Gradient.shift
    monkeypatch.setattr(guidance._Gradient, "shift", lambda self, *a: calls.append(self.guide.label) or shift(self, *a))
    guides = [f"{trained('guide')}={label}" for label in ("good", "bad")]
    denoiser("simplex").generate("", guide=guides, steps=12)
    assert calls == ["good", "bad"] * 12
    calls.clear()
    denoiser("simplex").generate("", guide=guides, steps=12, one_guide=True)
    assert (len(calls), set(calls)) == (12, {"good", "bad"})


@pytest.mark.parametrize("method", ["gradient", "first-order", "exact"])
def test_a_guide_with_another_tokenizer_moves_every_family(any_model, checkpoint, method):
    def confidence(label):
        options = {"guide_method": method, "guide_strength": 2000 if method == "gradient" else 20, "revisions": 1}
        options |= {"pace": 0, "guide_candidates": 16}  # a random classifier has no cues to propose
        guide = f"{checkpoint('foreign-classifier')}={label}"
        results = any_model.generate("The", guide=guide, max_new_tokens=5, samples=6, trace=True, **options)
        return [result.text for result in results], sum(result.frames[-1].confidence for result in results) / 6

    (guided, high), (free, low) = confidence("positive"), confidence("positive@0")
    assert guided != free
    assert method != "exact" or high > low


def test_a_classifiers_cues_are_the_words_that_it_learnt(denoiser, trained):
    backbone = denoiser("masked")._backbone
    for spec, label in [("good", "good"), ("bad", "bad"), ("good@-1", "bad")]:
        [guide] = Guides().resolve(f"{trained('guide')}={spec}")
        best = guide.cues(backbone).topk(2).indices
        assert {backbone.vocabulary.texts[token].strip() for token in best} <= {*toy.WORDS[label]}


def test_a_guide_outside_its_window_changes_nothing(model, checkpoint):
    options = {"max_new_tokens": 6, "samples": 4, "temperature": 0.85}  # a guide lowers the default for the whole run
    guided = model.generate("The", guide=f"{checkpoint('classifier')}=positive", guide_start=1, **options)
    assert [each.text for each in guided] == [each.text for each in model.generate("The", **options)]


def test_the_guide_reads_no_instructions(load_tiny, checkpoint, monkeypatch):
    model, seen, read = load_tiny("llada"), [], Reader.hard_logits
    monkeypatch.setattr(Reader, "hard_logits", lambda self, texts, int8: seen.extend(texts) or read(self, texts))
    guide = f"{checkpoint('classifier')}=positive"
    model.generate("Tell me about the food", guide=guide, max_new_tokens=3)
    assert max(map(len, seen)) <= 3


def test_an_unknown_label_is_refused(checkpoint):
    with pytest.raises(InputError, match="Unknown label 'happy'. Choose from: negative, neutral, positive"):
        Guides().resolve(f"{checkpoint('classifier')}=happy")


def test_a_guide_alone_judges_a_rewrite(denoiser, trained, chat):
    text, guide = "the food was awful and grim", f"{trained('guide')}=good"
    pleased = "the food was great and superb"
    chat.drafts = ["the food was grim and awful", pleased]
    [result] = denoiser("masked").rewrite(text, guide=guide, flip=True, drafter=chat.name)
    assert (result.text, len(chat.asked)) == (pleased, 2)
    assert denoiser("masked").rewrite(pleased, guide=guide)[0].text == pleased


def test_a_shared_guide_keeps_its_precision(checkpoint):
    [guide] = Guides().resolve(f"{checkpoint('classifier')}=positive")
    before = guide.classifier.logits(["The soup was cold."])
    dlmsteer.load(checkpoint(), dtype="bfloat16").generate("The soup", steer=guide, max_new_tokens=2)
    assert guide.classifier.model.dtype == torch.float32
    assert torch.equal(guide.classifier.logits(["The soup was cold."]), before)
