import json
import shutil
from collections import Counter

import numpy as np
import pytest

import dlmsteer
from dlmsteer import InputError, SteeringWarning
from dlmsteer.attributes import fitting
from dlmsteer.attributes.fitting import count_tokens
from dlmsteer.io.corpus import Bins, Example
from tests.tiny import BAD, GOOD


def counts(attribute):
    return dict(zip(attribute.classes, attribute._fitted.counts.tolist(), strict=True))


def test_counts_are_exact_across_batches_and_weights(vocabulary, monkeypatch):
    monkeypatch.setattr(fitting, "_BATCH_CHARACTERS", 100)
    long = " ".join(GOOD * 50)  # past the model's window
    found = count_tokens([*(Example(text, "a", 3) for text in BAD), Example(long, "b")], vocabulary)
    for row, texts in zip(found.counts, [BAD * 3, [long]], strict=True):
        expected = Counter(i for text in texts for i in vocabulary.tokenizer.encode(text, add_special_tokens=False))
        assert {token: count for token, count in enumerate(row) if count} == expected
    assert found.texts == (12, 1)


def test_a_mapping_a_table_and_folders_agree(model, write):
    lines = [
        json.dumps({"Review": text, "Class": label})
        for label, texts in [("good", GOOD), ("bad", BAD)]
        for text in texts
    ]
    for number, text in enumerate(GOOD):
        write(f"corpus/good/{number}.txt", text + "\n")
    write("corpus/bad/all.json", json.dumps(BAD))
    write("corpus/bad/.DS_Store", b"\xff")
    expected = counts(dlmsteer.fit({"good": GOOD, "bad": BAD}, model))
    assert counts(dlmsteer.fit(write("a.jsonl", "\n".join(lines)), model)) == expected
    assert counts(dlmsteer.fit("corpus", model)) == expected


def test_fit_needs_no_weights(checkpoint, tmp_path):
    shutil.copytree(checkpoint(), tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors"))
    assert dlmsteer.fit({"good": GOOD, "bad": BAD}, tmp_path / "light").classes == ("good", "bad")


def test_labels_typed_differently_are_one_class(model, write):
    attribute = dlmsteer.fit(write("a.csv", "text,label\na,GOOD\nb,Good.\nc, Good\nd,Good\ne,bad\n"), model, min_docs=1)
    assert attribute.classes == ("Good", "bad")
    assert attribute["gOOd"].label == "Good"


def test_incomplete_rows_are_skipped_aloud(model, write):
    with pytest.warns(SteeringWarning, match="Skipped 1 .* no label"):
        dlmsteer.fit(write("a.csv", "text,label\na,good\nb,\nc,bad\n"), model, min_docs=1)


def test_bins(model, write):
    path = write("a.csv", "text,stars\nawful,1\nmeh,3\ngreat,3.5\nlovely,5\n")
    attribute = dlmsteer.fit(path, model, bins="bad, 2.5, _, 3.5, good", min_docs=1)
    assert counts(attribute) == counts(dlmsteer.fit({"bad": ["awful"], "good": ["great", "lovely"]}, model, min_docs=1))
    assert Bins.parse("2,4").names == ("below 2", "2 to 4", "4 and up")


@pytest.mark.parametrize("spec", ["", "a", "a,b,c", "a,2", "a,3,b,2,c", "a,nan,b", "2,2"])
def test_bad_bins(spec):
    with pytest.raises(InputError, match="rising numbers"):
        Bins.parse(spec)


def test_background(model, vocabulary, write):
    good, bad = write("good.txt", "\n".join(GOOD)), write("bad.txt", "\n".join(BAD))
    expected = counts(dlmsteer.fit({"target": GOOD, "background": BAD}, model, min_docs=1))
    assert counts(dlmsteer.fit(good, model, background=bad, min_docs=1)) == expected
    english = dlmsteer.fit({"warm": GOOD * 5}, model, background="English", min_docs=1)
    assert english["warm"].scores[vocabulary.encode(" lovely")].item() > 3


def test_min_docs_counts_texts_not_occurrences(model, vocabulary):
    attribute = dlmsteer.fit({"a": ["so great great great food", "so food"], "b": ["so food"]}, model, min_docs=2)
    great, food = vocabulary.encode(" great food")
    assert (counts(attribute)["a"][great], counts(attribute)["a"][food]) == (0, 2)


def test_exclusions_take_whole_words_and_stay_out_of_the_file(model, tmp_path):
    noisy = dlmsteer.fit(
        {"a": ["Thanks ANN, we cannot ship A123."], "b": ["No"]}, model, exclude=["Ann", r"\d+"], min_docs=1
    )
    assert counts(noisy) == counts(dlmsteer.fit({"a": ["Thanks, we cannot ship A."], "b": ["No"]}, model, min_docs=1))
    noisy.save(tmp_path / "a.safetensors")
    assert b"Ann" not in (tmp_path / "a.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("corpus", "options", "cause"),
    [
        ({"good": GOOD}, {}, "only one class, 'good'.*--background"),
        ({"good": GOOD, "bad": [" "]}, {}, "'bad' is empty"),
        ({"good": GOOD, "bad": "one text"}, {}, "list of texts"),
        ({"good": ["a" * 1_000_001], "bad": BAD}, {}, "over the limit"),
        ({"good": ["a\ud800"], "bad": BAD}, {}, "surrogate"),
        ({str(n): ["a"] for n in range(300)}, {}, "more than 256 classes"),
        ({"good": GOOD, "bad": BAD}, {"alpha": float("nan")}, "alpha must be a finite number"),
        ({"good": GOOD, "bad": BAD}, {"min_docs": 99}, "No token"),
        ({"good": GOOD, "bad": BAD}, {"exclude": "("}, "regular expression"),
        ({"good": GOOD, "bad": BAD}, {"exclude": r"\d*"}, "matches empty text"),
        ("text,label\na,good\n,bad\nc,ugly\n", {}, "'bad' of .* is empty"),
        ("text,score\na,1\nb,2\n", {"bins": "low,1.5,middle,3,high"}, "'high' of .* is empty"),
        ('text,score\na,"1,5"\n', {"bins": "2"}, "row 1: the score '1,5' is not a number"),
        ("text,mood\na,good\n", {}, "text, mood.*--label-column"),
    ],
)
def test_refusals_name_the_cause(model, write, corpus, options, cause):
    with pytest.raises(InputError, match=cause):
        dlmsteer.fit(write("a.csv", corpus) if isinstance(corpus, str) else corpus, model, **options)


def test_import_of_the_authors_format(model, write):
    write("scores/scores_POLITE.json", '{"20": 1.5, "21": -2, "99999": 0}')
    write("scores/scores_RUDE.json", '{"21": 2}')
    dlmsteer.fit("scores", model).save("a.safetensors")
    attribute = dlmsteer.load_attribute("a.safetensors")
    assert attribute.classes == ("POLITE", "RUDE")
    np.testing.assert_array_equal(attribute["polite"].scores[19:23], [0, 1.5, -2, 0])


@pytest.mark.parametrize(
    ("content", "cause"), [('{"99999": 1}', "does not have"), ('{"a": 1}', "must map"), ('{"1": NaN}', "finite")]
)
def test_bad_imports(model, write, content, cause):
    with pytest.raises(InputError, match=cause):
        dlmsteer.fit(write("scores/scores_A.json", content).parent, model)


def test_a_whole_number_is_one_class_however_it_is_written(model, write):
    rows = "".join(f"{text},{label}\n" for text, label in [("so good", "1"), ("fine", "1.0"), ("so bad", "0")] * 2)
    assert dlmsteer.fit(write("a.csv", "text,label\n" + rows), model, min_docs=1).classes == ("1", "0")
