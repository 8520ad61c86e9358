import json

import pytest
import torch
import transformers

import dlmsteer
from dlmsteer import InputError
from dlmsteer.steering.base import Prompt
from dlmsteer.steering.baselines import prompt_steering
from tests.tiny import BAD, GOOD


def test_a_prefix_steers_a_masked_lm_and_stays_out_of_the_result(model, write):
    write("words.json", json.dumps({"Glad": "What a great day:"}))
    [steered] = model.generate("The food", steer="prompt:words.json=glad", max_new_tokens=6)
    [by_hand] = model.generate("What a great day: The food", max_new_tokens=6)
    assert (steered.input, steered.text, steered.target) == ("The food", by_hand.text, "Glad")


def test_an_instruction_joins_the_system_message():
    prompt = prompt_steering("politeness", "POLITE").reword(Prompt("Go away", "Paraphrase.", chat=True))
    assert prompt[:3] == ("Go away", "Paraphrase. Write politely, with clear courtesy.", True)
    assert "formal" in prompt_steering("", "formal").reword(Prompt("Hi", None, chat=True)).system


@pytest.mark.parametrize(("spec", "cause"), [("prompt=formal@2", "no strength"), ("prompt:tone=formal", "JSON file")])
def test_bad_prompt_steering(model, spec, cause):
    with pytest.raises(InputError, match=cause):
        model.generate("Hi", steer=spec)


@pytest.fixture
def directions(any_model, tmp_path):
    dlmsteer.fit_activations({"good": GOOD, "bad": BAD}, any_model).save(tmp_path / "a.safetensors")
    return dlmsteer.load_attribute(tmp_path / "a.safetensors")


def test_a_direction_is_the_difference_of_mean_states(any_model, directions):
    backbone = any_model._backbone
    before, after = backbone.frame(chat=False)

    def mean_state(texts):
        states = []
        for text in texts:
            tokens = torch.tensor([before + backbone.vocabulary.encode(text) + after])
            hidden = backbone.module(tokens, output_hidden_states=True).hidden_states[1][0]
            states.append(hidden[len(before) : tokens.shape[1] - len(after)])
        return torch.nn.functional.normalize(torch.cat(states), dim=1).mean(dim=0)

    fitted = torch.tensor(directions._fitted.vectors[0, 0])
    assert torch.cosine_similarity(fitted, mean_state(GOOD) - mean_state(BAD), dim=0) > 0.9999


def test_activation_steering_acts_only_while_asked(any_model, directions):
    def text(steer, **settings):
        return any_model.generate("The", steer=steer, max_new_tokens=12, temperature=0, **settings)[0].text

    plain = text(None)
    assert len({plain, text(directions["good"].at(2)), text(directions["good"].at(2), layers="0")}) == 3
    assert text(directions["good"].at(0)) == text(None) == plain


def test_activation_steering_spares_the_other_rows_of_its_pass(any_model, directions):
    def texts(steer):
        return [each.text for each in any_model.generate(["The"] * 2, steer=steer, max_new_tokens=12, temperature=0)]

    steering = directions["bad"].at(2)
    steered, plain = texts(steering), texts(None)
    assert texts(lambda index, sample: None if index else steering) == [steered[0], plain[1]] != plain


@pytest.mark.parametrize(("layers", "cause"), [("2", "layers 0 to 1"), ("3-1", "rising ranges")])
def test_bad_layers(model, layers, cause):
    steering = dlmsteer.fit_activations({"good": GOOD, "bad": BAD}, model, max_texts=2)["good"]
    with pytest.raises(InputError, match=cause):
        model.generate("Hi", steer=steering, layers=layers)


def test_the_table_steers_an_autoregressive_model(checkpoint):
    name = checkpoint("causal")
    steering = dlmsteer.fit({"good": GOOD * 20, "bad": BAD * 20}, name, min_docs=1)["good"]
    processor = dlmsteer.logits_processor(steering.at(100), name, clip=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = model.generate(torch.tensor([[20]]), logits_processor=[processor], max_new_tokens=5, do_sample=False)
    assert (steering.scores[tokens[0, 1:]] > 0.9).all()
    assert processor(tokens, torch.zeros(1, model.config.vocab_size)).max() == 100
