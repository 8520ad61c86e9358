import numpy as np
import pytest

from dlmsteer.evaluation.quality import stability
from dlmsteer.evaluation.statistics import correlation


def frame(noisy, predicted, tokens, confidences):
    texts = {"noisy": list(noisy), "predicted": list(predicted), "tokens": list(tokens)}
    return (
        texts
        | {"time": 0.5, "importance": [0, 1, 0.5, 0, 0]}
        | dict(zip(("predicted_confidence", "confidence"), confidences, strict=True))
    )


def test_diagnostics_match_worked_values():
    frames = [
        frame("?????", "aaaaa", "abcde", (0.1, 0.9)),
        frame("a???e", "aXcdY", "abcde", (0.6, 0.8)),
        frame("abcd?", "abcde", "abcde", (0.8, 0.8)),
    ]
    expected = {"fluctuation": 0.4, "forgetting": 0.2, "key_change": 0.5, "confidence_drop": 0.15}
    assert stability(frames) == pytest.approx(expected)
    assert stability(frames[:1]) == {}


def test_correlation_matches_numpy_and_skips_gaps():
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    assert correlation([*x, None], [*y, 1.0])(np.ones((1, 21)))[0] == pytest.approx(np.corrcoef(x, y)[0, 1])
