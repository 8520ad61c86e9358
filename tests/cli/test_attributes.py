import json

from tests.tiny import BAD, GOOD


def test_fit_then_inspect(cli, checkpoint, write):
    write("a.json", json.dumps({"[/good]": GOOD * 9, "bad": BAD * 9}))
    write("names.txt", "lovely\nC++\n")
    fitted = cli(
        "fit", "a.json", "-o", "a.safetensors", "--model", checkpoint(), "--exclude", "names.txt", "--min-docs", 1
    )
    assert (fitted.status, fitted.out) == (0, "")
    assert "[/good] (36 texts)" in fitted.err
    assert "too few cues" in fitted.err
    report = json.loads(cli("inspect", "a.safetensors", "--json", "--top", 30).out)["classes"]["[/good]"]
    assert " lovely" not in [cue["token"] for cue in report["top"]]
    assert set(report["over"]) == {"2", "3", "5"}
    assert "[/good] and bad" in cli("inspect", "a.safetensors").out


def test_inspect_a_builtin(cli):
    ran = cli("inspect", "reading-level", "--json", "--top", 1)
    assert json.loads(ran.out)["classes"]["elementary"]["top"][0]["token"] == "."
    assert "'intermediate' has too few cues" in ran.err


def test_fit_never_replaces_its_corpus(cli, checkpoint, write):
    corpus = write("a.csv", "text,label\na,b\nc,d\n")
    assert cli("fit", corpus, "-o", "a.csv", "--model", checkpoint()).status == 2
    assert corpus.read_text().startswith("text")
