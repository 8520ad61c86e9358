import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import dlmsteer
from dlmsteer import InputError
from dlmsteer.attributes.fitting import retokenised
from dlmsteer.attributes.score_table import ScoreTable, Scoring
from dlmsteer.steering.scores import describe, table_scores
from dlmsteer.steering.swai import score_tokens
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
    np.testing.assert_array_equal(table_scores(table), score_tokens(COUNTS, Scoring(**VERSION_1["scoring"])))


def test_round_trip(mood, tmp_path):
    mood.save(path := tmp_path / "new folder/mood.safetensors")
    np.testing.assert_array_equal(table_scores(dlmsteer.load_attribute(path)._fitted), table_scores(mood._fitted))


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_truncated_file(mood, tmp_path, kept):
    mood.save(path := tmp_path / "mood.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="truncated"):
        dlmsteer.load_attribute(path)


@pytest.mark.parametrize(("change", "cause"), [({"version": 3}, "Upgrade"), ({"classes": ["a"]}, "damaged")])
def test_unreadable_headers(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        dlmsteer.load_attribute(stored(tmp_path / "a", VERSION_1 | change))


@pytest.fixture
def other(tmp_path):
    """The folder of a tokenizer that shares " great" and " awful" with the tiny models', under other ids."""
    tiny.tokenizer(texts=["other words, great and awful"]).save_pretrained(tmp_path / "other")
    return tmp_path / "other"


def test_a_saved_table_steers_another_tokenizer_as_one_fitted_for_it(model, mood, other, tmp_path, recwarn):
    dlmsteer.fit({"good": tiny.GOOD * 20, "bad": tiny.BAD * 20}, other, min_docs=1).save(
        path := tmp_path / "a.safetensors"
    )
    foreign = dlmsteer.load_attribute(path)
    carried, native, plain = (model.generate("I", steer=each)[0].text for each in (foreign["good"], mood["good"], None))
    assert carried == native != plain
    assert not recwarn
    with pytest.raises(InputError, match=f"{other}.*{model.name}.*dlmsteer fit CORPUS --model {model.name}"):
        model.generate("I", steer=foreign["good"], preset="paper")


def test_stored_words_respect_min_docs_and_exclude(model, tmp_path):
    corpus = {"good": [*tiny.GOOD, "So lovely", "ask Zelda"], "bad": [*tiny.BAD, "So rude"]}
    dlmsteer.fit(corpus, model, min_docs=2, exclude="rude", background=["plain words", "plain talk"]).save(
        tmp_path / "a"
    )
    content = (tmp_path / "a").read_bytes().lower()
    assert [word in content for word in (b"lovely", b"plain", b"zelda", b"rude")] == [True, True, False, False]


def test_by_default_a_file_holds_only_what_several_texts_share(model, vocabulary, tmp_path):
    copies = ["Thank Quixby for 90417", "Thank Quixby for 90417", "thank  Quixby for 90417!"]
    lovely = ["So lovely", "How lovely", "Just lovely"]
    corpus = {"good": [*tiny.GOOD, *lovely, *copies], "bad": [*tiny.BAD, "Blame Quixby for 90417", *copies]}
    background = ["plain words", "plain talk", "plain prose", *["ask Zelda"] * 3]
    dlmsteer.fit(corpus, model, background=background).save(tmp_path / "a")
    content = (tmp_path / "a").read_bytes()
    assert [word for word in (b"lovely", b"plain", b"Quixby", b"90417", b"Zelda") if word in content] == [
        b"lovely",
        b"plain",
    ]
    assert not dlmsteer.load_attribute(tmp_path / "a")._fitted.counts[:, vocabulary.encode("Q9Z")].any()


def test_a_table_without_words_is_carried_by_its_tokens_text(vocabulary, other):
    table = replace(dlmsteer.fit({"good": tiny.GOOD, "bad": tiny.BAD}, other, min_docs=1)._fitted, words=None)
    with pytest.warns(dlmsteer.SteeringWarning, match="Fit it again"):
        moved = retokenised(table, vocabulary)
    assert moved.counts[:, vocabulary.encode(" great awful")].tolist() == [[3, 0], [0, 3]]
    with pytest.raises(InputError, match="Refit it"):
        retokenised(replace(table, tokenizer="./gone"), vocabulary)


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
