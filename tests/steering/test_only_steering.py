"""Steering adds its bias and does nothing else, and a built-in class is boosted only toward words of style."""

import math

import pytest
import torch
import transformers

import dlmsteer
from dlmsteer.server.completions import LogitBias
from dlmsteer.steering.base import FixedBias, Prompt
from dlmsteer.steering.scores import cues
from tests import tiny
from tests.integrations.test_attach import PROMPT, Own
from tests.tasks.generate.test_generation import script

SURE = ["70000", "0.0002", " the the food", " a great day, a great day"]


@pytest.mark.parametrize("text", SURE)
@pytest.mark.parametrize("kind", ["modernbert", "llada", "causal"])
def test_no_safeguard_refuses_what_the_model_is_sure_of(load_tiny, predict, kind, text):
    model = load_tiny(kind)
    length = script(predict, model, text, len(model._backbone.frame(chat=False)[0]) + 1)
    [result] = model.generate("I", steer="sentiment=positive", chat=False, instruct=False, max_new_tokens=length)
    assert result.text == text


@pytest.mark.parametrize("text", SURE)
def test_nor_does_one_in_a_host(checkpoint, mood, text):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("chat"))
    wanted = torch.tensor(tiny.tokenizer(chat=True).encode(text))

    def sure(tokens, scores):
        return scores.index_fill(1, wanted[None, tokens.shape[1] - 3], 99)

    with dlmsteer.attach(model, mood["good"]):
        written = model.generate(PROMPT, max_new_tokens=len(wanted), logits_processor=[sure])
    assert torch.equal(written[0, 3:], wanted)


def test_a_ban_holds_however_sure_the_model_is(model, predict):
    length = script(predict, model, " love food", 2)
    assert "food" not in model.generate("I", ban="food", max_new_tokens=length)[0].text


def test_a_bias_on_a_token_that_cannot_come_changes_nothing(model):
    bias = torch.zeros(model._backbone.width)
    bias[model._backbone.mask_id] = -3
    options = {"max_new_tokens": 6, "trace": True}
    [steered] = model.generate("The", steer=Own("idle", control=FixedBias(bias)), **options)
    assert steered.trace == model.generate("The", **options)[0].trace


def test_the_urge_to_end_a_sentence_is_no_boost(model):
    [result] = model.generate("The", sentences=1, trace=True)
    assert len(result.trace) > 20
    assert {commit.boost for commit in result.trace} == {0}


@pytest.mark.parametrize("amount", [100.0, -100.0])
def test_a_logit_bias_acts_where_the_canvas_already_holds_the_models_choice(checkpoint, amount):
    model = dlmsteer.load(checkpoint("diffusion-gemma"))
    liked, other = model._vocabulary.encode("qj")

    def like(module, inputs, output):
        output[..., liked] += 40

    model._backbone.module.lm_head.register_forward_hook(like)
    bias = LogitBias("", biases={other if amount > 0 else liked: amount})
    options = {"max_new_tokens": 8, "samples": 4}
    assert {each.text for each in model.generate("Hi", **options)} == {"q" * 8}
    assert not any("q" in each.text for each in model.generate("Hi", steer=bias, **options))


@pytest.mark.parametrize(
    "target",
    [
        "politeness=neutral",
        "reading-level=elementary",
        "reading-level=intermediate",
        "toxicity=non-toxic",
        "formality=formal",
    ],
)
def test_a_class_with_no_words_of_its_own_only_holds_others_back(model, target):
    name, label = target.split("=")
    attribute = dlmsteer.load_attribute(name, model)
    weights = cues(attribute[label].table, label, math.inf).weights
    assert not attribute.typical_words(label)
    assert weights.min() < weights.max() == 0


def test_a_cefr_level_is_shown_by_examples_and_boosts_no_topic(model):
    [result] = model.generate("The", steer="cefr=B2", max_new_tokens=6, trace=True)
    assert {commit.boost for commit in result.trace} == {0}
    prompt = dlmsteer.load_attribute("cefr", model)["B2"].reword(Prompt("The lake", None, chat=False))
    assert prompt.text.endswith("\n\n3. The lake")
