"""Rows join, leave and fail, and none of it changes another row's text."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

import dlmsteer
from dlmsteer.engine import masked
from dlmsteer.server.service import Catalogue
from dlmsteer.steering import swai


def text_of(events):
    [result] = [event.result for event in events if event.result]
    return result.text


@pytest.fixture
def passes(monkeypatch):
    """passes(model) is a list that gets the number of rows in each of the model's passes."""

    def watch(model):
        sizes, predict = [], model._backbone.predict
        monkeypatch.setattr(model._backbone, "predict", lambda queries: sizes.append(len(queries)) or predict(queries))
        return sizes

    return watch


def test_a_row_that_joins_midway_shares_steps_and_keeps_its_text(any_model, mood, passes):
    first = {"steer": mood["good"], "max_new_tokens": 20, "min_new_tokens": 20, "cache": True, "block_size": 4}
    second = {"steer": mood["bad"].at(1), "max_new_tokens": 6, "min_new_tokens": 6, "temperature": 2, "top_k": 5}
    alone = [any_model.generate("The food", **first)[0].text, any_model.generate("I", **second)[0].text]
    sizes, running = passes(any_model), any_model.stream("The food", **first)
    list(islice(running, 6))
    joined = text_of(any_model.stream("I", **second))
    assert [text_of(running), joined] == alone
    assert sizes == [1] * 5 + [2] * 6 + [1] * 9


def test_four_threads_get_the_texts_of_one(any_model, mood):
    def write(seed):
        options = {"steer": mood["good"] if seed % 2 else None, "cache": seed % 3 == 0, "max_new_tokens": 8 + seed}
        return [each.text for each in any_model.generate(["The food", "I"], seed=seed, **options)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, range(8))) == [write(seed) for seed in range(8)]


def test_a_closed_stream_takes_no_more_steps_and_frees_its_cache(model, passes):
    sizes, cancelled = passes(model), model.stream("I", max_new_tokens=50)
    list(islice(cancelled, 3))
    cancelled.close()
    model.generate("The", max_new_tokens=4)
    assert (sizes, list(cancelled)) == ([1] * 6, [])
    assert not model._backbone.cache._pages


def test_a_stream_that_another_thread_closes_in_mid_step_ends_quietly(model, monkeypatch):
    stream = model.stream("I", max_new_tokens=50)
    predict = model._backbone.predict

    def close_and_predict(queries):
        with ThreadPoolExecutor() as pool:
            pool.submit(stream.close).result()
        return predict(queries)

    monkeypatch.setattr(model._backbone, "predict", close_and_predict)
    assert not any(event.result for event in stream)


def test_a_row_whose_vetoes_leave_no_token_fails_alone(model):
    class Nothing(dlmsteer.Control):
        def allows(self, token, context):
            return False

    class Silence(dlmsteer.Steering):
        def bind(self, backbone, config):
            return Nothing()

    results = model.generate(["I", "We"], steer=lambda index, sample: None if index else Silence(""), max_new_tokens=3)
    assert [each.finish_reason for each in results] == ["error", "length"]
    assert "no token" in results[0].error


def test_a_long_file_starts_only_as_many_rows_as_fit_the_budget(model, passes):
    sizes = passes(model)
    model.generate(["The food was great " * 20] * 200, max_new_tokens=1)
    assert sum(sizes) == 200
    assert 20 < max(sizes) < 60


def test_at_most_twelve_functions_lie_between_generate_and_the_bias(model, mood, monkeypatch):
    stacks = []
    add = swai.apply_bias
    monkeypatch.setattr(swai, "apply_bias", lambda *tensors: stacks.append(traceback.extract_stack()) or add(*tensors))
    model.generate("I", steer=mood["good"], preset="paper", max_new_tokens=1)
    names = [frame.name for frame in stacks[0][:-1] if Path(dlmsteer.__file__).parent in Path(frame.filename).parents]
    assert names[0] == "generate"
    assert len(names[1:]) <= 12


def test_calls_with_the_same_steering_are_steered_as_one_batch(model, mood, monkeypatch):
    sizes = []
    steer = masked.steer
    monkeypatch.setattr(
        masked, "steer", lambda batch, logits: sizes.append(len(batch.sequences)) or steer(batch, logits)
    )
    catalogue = Catalogue({"mood": mood})
    specs = ["mood=good", "mood=good", "mood=bad"]
    streams = [model.stream("I", steer=catalogue.steering([spec]), sentences=1, min_new_tokens=9) for spec in specs]
    for stream in streams:
        next(stream), next(stream)  # its masks, and its first step
    assert sorted(sizes[-2:]) == [1, 2]
    for stream in streams:
        stream.close()
