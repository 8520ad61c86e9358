import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlmsteer
from benchmarks.plain_loop import plain_loop
from dlmsteer.config import Config
from dlmsteer.engine.sampling import plan_commits, plan_times
from dlmsteer.options import Options, resolve

PROMPTS = ["The food was", "What a day, and what a place to spend it in. We", "I"]


def assert_matches_oracle(model, steering, prompts, length, block, steps):
    """The oracle takes the network and its special tokens from the backbone. Our side is the public API alone."""
    settings = {"max_new_tokens": length, "block_size": block, "steps": steps * (length // block), "temperature": 0}
    results = model.generate(prompts, steer=steering, preset="paper", chat=False, trace=True, **settings)
    backbone = model._backbone
    before, after = backbone.frame(chat=False)
    bias = backbone.bans.clone()
    bias[: len(steering.scores)] += backbone.paper_strength * steering.scores.clamp(-8, 8)
    expected = plain_loop(
        backbone.module,
        [before + backbone.vocabulary.encode(prompt) for prompt in prompts],
        bias,
        mask_id=backbone.mask_id,
        length=length,
        block=block,
        steps=steps,
        temperature=0,
        suffix=after,
        shift=backbone.shift,
    )
    for result, tokens in zip(results, expected.tolist(), strict=True):
        end = next((i + 1 for i, token in enumerate(tokens) if token in backbone.stop_ids), length)
        written = {commit.position: commit.token for commit in result.trace}
        assert [written[position] for position in range(end)] == [backbone.token_texts[token] for token in tokens[:end]]


@pytest.mark.parametrize("kind", ["modernbert", "llada", "dream"])
@pytest.mark.parametrize(("block", "steps"), [(24, 128), (24, 5), (8, 3), (6, 1)])
def test_the_paper_preset_gives_the_plain_loops_tokens(load_tiny, mood, kind, block, steps):
    assert_matches_oracle(load_tiny(kind), mood["good"], PROMPTS, 24, block, steps)


def test_the_same_on_the_real_model(real_model):
    steering = dlmsteer.load_attribute("sentiment", real_model)["positive"]
    assert_matches_oracle(real_model, steering, ["The lake", "Once upon a time"], 8, 8, 128)


def test_the_paper_preset_never_changes(model):
    paper = resolve(Options(preset="paper"), model._backbone, {"top_k": 5})
    assert (paper.temperature, paper.top_k, paper.top_p, paper.steps, paper.int8) == (1, 0, 1, 128, False)
    assert (paper.pace, paper.floor, paper.instruct, paper.clip) == (0, 0, False, 8)
    assert (paper.block_size, paper.lookahead, paper.order) == (None, 0, "confidence")
    assert not (paper.cache or paper.eos_last or paper.threshold)


def test_the_bias_changes_the_unmasking_order(model, mood, predict, vocabulary):
    the, great = vocabulary.encode(" the great")

    def sure_of_the_then_fairly_sure_of_great(logits, rows, columns):
        logits.zero_()
        logits[columns == 2, the], logits[columns == 3, great] = 8, 6

    predict(model, sure_of_the_then_fairly_sure_of_great)
    options = {"preset": "paper", "max_new_tokens": 2, "temperature": 0, "trace": True}
    [plain], [steered] = (model.generate("I", steer=steer, **options) for steer in (None, mood["good"].at(1)))
    assert plain.text == steered.text == " the great"
    assert [commit.position for commit in plain.trace] == [0, 1]
    assert [commit.position for commit in steered.trace] == [1, 0]


@given(
    st.integers(1, 20),
    st.integers(1, 25),
    st.integers(1, 40),
    st.integers(0, 3),
    st.sampled_from(["confidence", "margin", "entropy", "random"]),
)
def test_any_length_block_and_step_count(model, length, block, steps, lookahead, order):
    options = {"block_size": block, "steps": steps, "lookahead": lookahead, "order": order}
    [result] = model.generate("Hi", max_new_tokens=length, trace=True, **options)
    assert sorted(commit.position for commit in result.trace) == list(range(length))
    assert "".join(commit.token for commit in sorted(result.trace, key=lambda commit: commit.position)) == result.text
    assert result.trace[-1].step < steps


def test_worked_schedules():
    assert plan_commits([10], 4) == [[2, 2, 2, 4]]
    assert plan_commits([4, 4, 1], None) == [[1] * 4, [1] * 4, [1]]
    assert plan_commits([3], 128) == [[1, 1, 1]]
    assert plan_times(Config(), 4) == [1, 0.75, 0.5, 0.25, 0]
    assert plan_times(Config(time_start=0.75, time_end=0.25, time_power=2), 2) == [0.75, 0.375, 0.25]


@pytest.mark.parametrize("options", [{"preset": "paper"}, {"cache": True, "block_size": 5, "order": "random"}, {}])
def test_a_rows_output_does_not_depend_on_its_batch(any_model, mood, options):
    def texts(batch_size, seed=7):
        options_ = {"steer": mood["bad"], "samples": 2, "max_new_tokens": 12, "temperature": 1, **options}
        return [result.text for result in any_model.generate(PROMPTS, seed=seed, batch_size=batch_size, **options_)]

    assert texts(1) == texts(4) == texts(6) != texts(6, seed=8)
    assert len(set(texts(6))) > 3


def test_sampling_settings_leave_the_order_alone(model):
    def first(**options):
        [result] = model.generate("The food", preset="paper", max_new_tokens=12, trace=True, **options)
        return result.trace[0].position

    assert first() == first(temperature=0.01) == first(top_p=0.01) == first(top_k=1) != 0


def test_ties_go_left(model, predict):
    predict(model, lambda logits, rows, columns: logits.zero_())
    [result] = model.generate("I", preset="paper", max_new_tokens=20, trace=True)
    assert [commit.position for commit in result.trace] == list(range(20))


@pytest.mark.parametrize("order", ["confidence", "margin", "entropy", "random"])
def test_nan_fails_its_row_alone(model, predict, order):
    def poison_the_long_prompt(logits, rows, columns):
        logits[columns > 10] = torch.nan

    predict(model, poison_the_long_prompt)
    results = model.generate(PROMPTS, max_new_tokens=4, order=order)
    assert [result.finish_reason for result in results] == ["length", "error", "length"]
    assert results[1].text is None
    assert "NaN" in results[1].error


@pytest.mark.parametrize(("kind", "stop"), [("llada", "<|eot_id|>"), ("dream", "<|im_end|>"), ("dream", "<|end|>")])
def test_a_row_leaves_the_batch_at_its_stop(load_tiny, predict, kind, stop):
    model, passes = load_tiny(kind), []
    vocabulary = model._backbone.vocabulary
    start = len(vocabulary.encode_chat("Hi", None))

    def two_letters_then_stop(logits, rows, columns):
        passes.append(1)
        logits.zero_()
        logits[:, vocabulary.ids["a"]] = 100
        logits[columns == start + 2, vocabulary.ids[stop]] = 200

    predict(model, two_letters_then_stop)
    [result] = model.generate("Hi", preset="paper", max_new_tokens=30)
    assert (result.text, result.finish_reason, len(passes)) == ("aa", "stop", 3)


def test_eos_last_keeps_a_confident_eos_from_emptying_the_answer(load_tiny, predict):
    model = load_tiny("llada")
    vocabulary = model._backbone.vocabulary
    start = len(vocabulary.encode_chat("Hi", None))

    def stop_at_once_if_the_end_is_written_first(logits, rows, columns):
        logits.zero_()
        logits[columns > start, vocabulary.ids["<|end|>"]] = 100
        logits[columns == start, vocabulary.ids["a" if len(columns) == 2 else "<|end|>"]] = 12

    predict(model, stop_at_once_if_the_end_is_written_first)
    results = [model.generate("Hi", max_new_tokens=2, temperature=0, eos_last=last)[0] for last in (False, True)]
    assert [(result.text, result.finish_reason) for result in results] == [("", "empty"), ("a", "stop")]
