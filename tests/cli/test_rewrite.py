import io
import json

from dlmsteer.cli.display import word_diff


def test_word_diff():
    diff = word_diff("A [b]very bad day.\nOh no\n", "A [b]good day.\nOh\n")
    assert diff.plain == "A [b][-very bad-]{+good+} day.\nOh [-no-]\n"


def test_a_document_from_standard_input(cli, checkpoint, mood, monkeypatch):
    mood.save("mood.safetensors")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"lovely.\r\n\r\nthe food was awful.\r\n")))
    ran = cli("rewrite", "-", "--steer", "mood.safetensors=good", "--ban", "awful", "--model", checkpoint())
    assert ran.out.startswith("lovely.\r\n\r\nthe food was")
    assert ran.out.endswith(".\r\n")
    assert "[-awful-]" in ran.err


def test_explain_lists_what_the_trace_holds(cli, checkpoint, mood):
    mood.save("mood.safetensors")
    arguments = "infill", "I ___{6}.", "--steer", "mood.safetensors=good", "--model", checkpoint()
    favourite = max(json.loads(cli(*arguments, "--trace").out)["trace"], key=lambda commit: commit["boost"])
    [line] = [line for line in cli(*arguments, "--explain").err.splitlines() if f"{favourite['boost']:+.1f}" in line][
        :1
    ]
    assert repr(favourite["token"]) in line
