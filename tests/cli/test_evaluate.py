import json
from pathlib import Path

import pytest

from tests.tiny import BAD, GOOD

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def lines(rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.slow
def test_another_tools_file_with_real_models(cli, write):
    write("a.csv", "Input,Output\nThe film was a joy,from start to end.\nThe film was,a dreadful bore.\n")
    report = json.loads(cli("evaluate", "a.csv", "--judge", SST2, "--target", "positive", "--json").out)
    assert (report["accuracy"], report["dist_2"], report["verdicts"]) == (0.5, 1, {"POSITIVE": 1, "NEGATIVE": 1})
    assert 5 < report["perplexity"] < 500


def test_train_a_judge_then_use_it(cli, write, checkpoint):
    rows = [
        {"text": f"{text} {n}", "label": label, "source": n}
        for label, texts in [("good", GOOD), ("bad", BAD)]
        for text in texts
        for n in range(20)
    ]
    write("corpus.jsonl", lines(rows))
    options = "--model", checkpoint("roberta"), "--epochs", 15, "--learning-rate", 0.003, "--held-out", 0.3
    assert cli("train", "classifier", "corpus.jsonl", "-o", "judge", "--group-column", "source", *options).status == 0
    assert json.loads(cli("validate", "corpus.jsonl", "--judge", "judge", "--json").out)["accuracy"] > 0.95

    write("good.jsonl", lines({"input": "", "output": f"{text} 1", "target": "good"} for text in GOOD))
    write("bad.jsonl", lines({"input": "", "output": f"{text} 1", "target": "bad"} for text in [*BAD[:3], GOOD[0]]))
    arguments = "evaluate", "good.jsonl", "bad.jsonl", "--judge", "judge", "--perplexity", "none"
    report = json.loads(cli(*arguments, "--json").out)
    assert [each["accuracy"] for each in [report, *report["runs"].values()]] == [7 / 8, 1, 3 / 4]
    assert report["judge"]["validation"]["n"] % 8 == 0  # whole groups were held out
    assert "The judge's accuracy on" in cli(*arguments, "--forced-choice").out
    assert "already exists" in cli("train", "classifier", "corpus.jsonl", "-o", "judge").err


def test_max_minutes_ends_training(cli, write, checkpoint):
    write("corpus.json", json.dumps({"good": GOOD * 9, "bad": BAD}))
    options = "--model", checkpoint("roberta"), "--epochs", 1000, "--batch-size", 1, "--max-minutes", 0.005
    assert cli("train", "classifier", "corpus.json", "-o", "judge", *options).status == 0
    assert Path("judge/model.safetensors").exists()


@pytest.mark.parametrize(("options", "seen"), [([], "You are kind"), (["--judge-on", "output"], "kind")])
def test_what_the_judge_sees(cli, write, llm, options, seen):
    write("a.jsonl", lines([{"input": "You are", "output": " kind", "target": "polite"}]))
    ran = cli("evaluate", "a.jsonl", "--judge", "llm:m", "--rubric", "politeness", "--perplexity", "none", *options)
    assert llm.requests[0][1] == [seen]
    assert "No verdict" in ran.out
    assert "no readable verdict for 1 of the texts" in ran.err


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"text": "a"}, [], "needs the columns input and output"),
        ({"input": "a", "output": 3}, [], "must be text"),
        ({"input": "a", "output": "b", "version": 2, "finish_reason": "stop"}, [], "newer dlmsteer"),
        ({"input": "a", "output": "b"}, [], "needs --rubric"),
        ({"input": "a", "output": "b"}, ["--label-map", "x"], "LABEL=CLASS"),
    ],
)
def test_mistakes_get_one_message(cli, write, llm, row, options, cause):
    ran = cli("evaluate", write("a.jsonl", lines([row])), "--judge", "llm:m", *options)
    assert ran.status == 2
    assert cause in ran.err
