import pytest

import dlmsteer
from dlmsteer import InputError
from dlmsteer.steering.scores import cues


def script(predict, model, text, start):
    """Make the model sure of `text`, from the column `start`."""
    tokens = model._backbone.vocabulary.encode(text)

    def edit(logits, rows, columns):
        for row, column in enumerate(columns):
            logits[row, tokens[column - start]] = 100

    predict(model, edit)
    return len(tokens)


@pytest.mark.parametrize(("prompt", "whole"), [("I", "I love it"), ("I ", "I love it")])
def test_input_plus_output_is_the_whole_text(model, predict, prompt, whole):
    [result] = model.generate(prompt, max_new_tokens=script(predict, model, " love it", 2))
    assert result.input + result.text == whole


def test_one_sentence_ends_the_work(load_tiny, predict):
    model = load_tiny("llada")
    length = script(predict, model, " love it. The food was great", 1)
    [result] = model.generate("I", chat=False, max_new_tokens=length, sentences=1, trace=True, block_size=1)
    assert (result.text, result.finish_reason) == (" love it.", "stop")
    assert len(result.trace) < length


def test_a_long_prompt_fails_alone(any_model):
    short, long = any_model.generate(["Hi", "great " * 300], max_new_tokens=3)
    assert short.error is None
    assert (long.text, long.finish_reason) == (None, "error")
    assert "window holds 25" in long.error


def test_steering_strings_and_objects_agree(model, mood, tmp_path):
    mood.save(path := tmp_path / "a=b.safetensors")

    def text(steer):
        [result] = model.generate("The", steer=steer, max_new_tokens=8)
        return result.target, result.text

    assert text(f"{path}=GOOD") == text(mood["good"]) != text(None)
    assert text(f"{path}=good@-2") == text(-mood["good"].at(2))
    assert text([f"{path}=good@-auto", mood["bad"]])[0] == "not good + bad"
    assert text(f"{path}=good@0")[1] == text(None)[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steer": "sentiment=happy"}, "Unknown class 'happy'. Choose from: positive, negative"),
        ({"steer": "mood=happy"}, "Unknown attribute 'mood'.*reading-level"),
        ({"steer": "sentiment"}, "ATTRIBUTE=CLASS"),
        ({"steer": "sentiment=positive@nan"}, "strength must be a finite number"),
        ({"steer": "sentiment=positive@0,5"}, "must be a number"),
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"max_new_tokens": 10**9}, "from 1 to 8,192"),
        ({"samples": 0}, "samples must be"),
        ({"order": "best"}, "Unknown order"),
        ({"preset": "slow"}, "Unknown preset"),
        ({"max_tokens": 3}, "Unknown setting 'max_tokens'"),
        ({"system": "Be kind"}, "no chat template"),
    ],
)
def test_refusals_name_the_cause(model, options, cause):
    with pytest.raises(InputError, match=cause):
        model.generate("Hi", **options)


def test_the_real_model_is_steered(real_model):
    sentiment = dlmsteer.load_attribute("sentiment", real_model)
    results = [
        real_model.generate("The hotel was", steer=sentiment[label], max_new_tokens=8, samples=2)
        for label in ("positive", "negative")
    ]
    encode = real_model._backbone.vocabulary.encode
    weights = cues(sentiment["positive"].table, "positive", 8).weights
    positive, negative = (sum(weights[encode(result.text)].sum() for result in each) for each in results)
    assert positive > 0 > negative
