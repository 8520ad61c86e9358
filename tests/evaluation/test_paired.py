import pytest

from dlmsteer.evaluation.quality import differences


def test_a_small_steady_gain_shows_among_large_differences_between_inputs():
    baseline = [{"accuracy": number % 2 == 0} for number in range(200)]
    run = [{"accuracy": number % 2 == 0 or number < 20} for number in range(200)]
    found = differences(run, baseline, range(200))
    low, high = found["intervals"]["accuracy"]
    assert found["accuracy"] == pytest.approx(0.05)
    assert 0.01 < low < 0.05 < high < 0.09  # either run's own interval is 14 points wide
    assert found["qed"] is None
