import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import dlmsteer
from dlmsteer import InputError
from dlmsteer.attributes.analysis import describe
from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.attributes.scores import Scoring, score_tokens
from tests import tiny

COUNTS = np.array([[5, 1, 0], [1, 5, 0]])
VERSION_1 = {
    "format": "token scores",
    "version": 1,
    "classes": ["a", "b"],
    "tokenizer": "some/model",
    "vocabulary_sha256": "0",
    "texts": [2, None],
    "scoring": {"alpha": 0.5, "prior": "uniform", "score": "log-odds"},
    "source": {},
}


def stored(path, header):
    save_file({"counts": COUNTS}, path, metadata={"dlmsteer": json.dumps(header)})
    return path


def test_version_1_files_open(tmp_path):
    table = dlmsteer.load_attribute(stored(tmp_path / "a", VERSION_1))._fitted
    assert (table.classes, table.texts) == (("a", "b"), (2, None))
    np.testing.assert_array_equal(table.scores, score_tokens(COUNTS, Scoring(**VERSION_1["scoring"])))


def test_round_trip(mood, tmp_path):
    mood.save(path := tmp_path / "new folder/mood.safetensors")
    np.testing.assert_array_equal(dlmsteer.load_attribute(path)._fitted.scores, mood._fitted.scores)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_truncated_file(mood, tmp_path, kept):
    mood.save(path := tmp_path / "mood.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="truncated"):
        dlmsteer.load_attribute(path)


@pytest.mark.parametrize(("change", "cause"), [({"version": 2}, "Upgrade"), ({"classes": ["a"]}, "damaged")])
def test_unreadable_headers(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        dlmsteer.load_attribute(stored(tmp_path / "a", VERSION_1 | change))


def test_a_table_for_another_tokenizer_is_refused(model, checkpoint, tmp_path):
    tiny.tokenizer(texts=["other words"]).save_pretrained(other := tmp_path / "other")
    foreign = dlmsteer.fit({"good": tiny.GOOD, "bad": tiny.BAD}, other)
    with pytest.raises(InputError, match=f"{other}.*{checkpoint()}.*dlmsteer fit CORPUS --model {checkpoint()}"):
        model.generate("Hi", steer=foreign["good"])


def test_description(vocabulary):
    scores = np.zeros((2, vocabulary.size), np.float32)
    scores[0, 100:112], scores[1, 110:114] = np.arange(14, 2, -1), 2.5
    table = ScoreTable(
        classes=("a", "b"), tokenizer="", fingerprint=vocabulary.fingerprint, imported=scores, texts=(None, None)
    )
    report = describe(table, vocabulary, top=1)
    assert report["classes"]["a"]["top"] == [{"token": vocabulary.texts[100], "id": 100, "score": 14}]
    assert report["classes"]["a"]["over"] == {"2": 12, "3": 11, "5": 9}
    assert report["overlap"][0]["jaccard"]["100"] == pytest.approx(2 / 14, abs=1e-4)
    [warning] = report["warnings"]
    assert "'b' has too few cues" in warning
