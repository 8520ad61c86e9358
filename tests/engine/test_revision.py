from statistics import fmean

import pytest

PROMPTS = ["The food", "What a great place, thank", "I"]


def test_revision_rewrites_tokens_and_ends_with_none_masked(any_model):
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "trace": True}
    [draft], [revised] = (any_model.generate("The food", **options, **more) for more in ({}, {"revisions": 4}))
    assert revised.frames[0].tokens == [c.token for c in sorted(draft.trace, key=lambda commit: commit.position)]
    assert len(revised.frames) == 5
    assert None not in revised.frames[-1].tokens
    assert revised.text != draft.text


def test_revised_rows_do_not_depend_on_their_batch(any_model, checkpoint):
    options = {"guide": f"{checkpoint('foreign-classifier')}=positive", "allocation": "adaptive", "max_new_tokens": 6}
    together, alone = (any_model.generate(PROMPTS, batch_size=size, **options) for size in (8, 1))
    assert [result.text for result in together] == [result.text for result in alone]


def test_tokens_are_masked_again_at_their_own_rate(model):
    def policy(now):
        return 800.0 * (now.place > 0.5) + 100

    results = model.generate("The", allocation=policy, revisions=2, max_new_tokens=8, samples=40, trace=True)
    masked = [[token is None for token in frame.noisy] for result in results for frame in result.frames[1:]]
    assert fmean(sum(row[:4]) / 4 for row in masked) == pytest.approx(0.1, abs=0.05)
    assert fmean(sum(row[4:]) / 4 for row in masked) == pytest.approx(0.9, abs=0.05)


def test_a_tables_cues_are_kept_with_no_guide(model, mood):
    options = {"allocation": "adaptive", "allocation_alpha": 0, "max_new_tokens": 12, "pace": 0, "floor": 0}
    for result in model.generate("The", steer=mood["good"].at(1), samples=8, trace=True, **options):
        first, second = result.frames[:2]
        best = first.importance.index(1)
        assert second.noisy[best] == first.tokens[best]


def test_revision_stays_before_the_stop(load_tiny, predict):
    model = load_tiny("llada")
    start = len(model._backbone.vocabulary.encode_chat("Hi", None))

    def stop_at_three(logits, rows, columns):
        logits[:, 4] = 100.0 * (columns == start + 3) - 50

    predict(model, stop_at_three)
    [result] = model.generate("Hi", max_new_tokens=8, block_size=4, revisions=3, time_start=1.0, trace=True)
    assert result.finish_reason == "stop"
    assert {frame.tokens[3] for frame in result.frames} == {"<|end|>"}
    assert model.generate("Hi", max_new_tokens=8, min_new_tokens=5)[0].finish_reason == "length"
