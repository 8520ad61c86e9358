import re

import pytest


def test_gaps_are_filled_and_the_rest_is_kept(any_model, mood):
    [result] = any_model.infill("Cafe\u0301:\t___{5}, and  ___ [MASK].\n", steer=mood["good"], trace=True)
    assert re.fullmatch(r"Cafe\u0301:\t\S.*, and  \S.* \[MASK\]\.\n", result.text)
    assert result.task == "infill"
    assert sorted(commit.position for commit in result.trace) in [list(range(5 + n)) for n in (1, 2, 3, 4)]


def test_the_neighbours_choose_the_length(model, predict, vocabulary):
    great, stop = vocabulary.encode(" great.")

    def stop_belongs_in_column_5(logits, rows, columns):
        logits.zero_()
        logits[:, great] = 20
        logits[columns == 5, stop] = 40

    predict(model, stop_belongs_in_column_5)
    assert model.infill("I ___.")[0].text == "I great great great."


@pytest.mark.parametrize(
    ("text", "cause"), [("No gap", "needs 1 to 100 gaps"), ("___{0}", "length must be"), ("___{300}", "window")]
)
def test_a_bad_template_fails_alone(model, text, cause):
    bad, good = model.infill([text, "I ___"])
    assert cause in bad.error
    assert good.error is None
