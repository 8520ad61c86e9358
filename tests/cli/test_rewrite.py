import io
import json

from dlmsteer.cli.display import word_diff


def test_word_diff():
    diff = word_diff("A [b]very bad day.\nOh no\n", "A [b]good day.\nOh\n")
    assert diff.plain == "A [b][-very bad-]{+good+} day.\nOh [-no-]\n"


def test_a_document_from_standard_input(cli, checkpoint, mood, chat, monkeypatch):
    chat.drafts = ["the food was bland."]
    monkeypatch.setattr("dlmsteer.defaults.CHAT_MODEL", chat.name)
    mood.save("mood.safetensors")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"lovely.\r\n\r\nthe food was awful.\r\n")))
    ran = cli("rewrite", "-", "--steer", "mood.safetensors=good", "--ban", "awful", "--model", checkpoint())
    assert ran.out.startswith("lovely.\r\n\r\nthe food was")
    assert ran.out.endswith(".\r\n")
    assert "[-awful-]" in ran.err


def test_a_document_keeps_its_mark_and_its_last_line(cli, checkpoint, mood, monkeypatch):
    mood.save("mood.safetensors")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffa great, lovely day".encode())))
    ran = cli("rewrite", "-", "--steer", "mood.safetensors=good", "--model", checkpoint())
    assert (ran.out, "already:" in ran.err) == ("\ufeffa great, lovely day", True)


def test_a_file_run_records_and_counts_the_statuses(cli, checkpoint, mood, write):
    mood.save("mood.safetensors")
    write("in.txt", "a great, lovely day\nthe food\n")
    ran = cli("rewrite", "--input", "in.txt", "--steer", "mood.safetensors=good", "--model", checkpoint())
    assert [json.loads(line)["rewrite_status"] for line in ran.out.splitlines()] == ["already", "kept"]
    assert "1 already, 0 reached, 0 closer, 1 kept." in ran.err


def test_each_of_a_hundred_edits_shows_on_its_own():
    assert (
        word_diff("the soup was bad and " * 100, "the soup was good and " * 100).plain.count("[-bad-]{+good+}") == 100
    )


def test_explain_lists_what_the_trace_holds(cli, checkpoint, mood):
    mood.save("mood.safetensors")
    arguments = "infill", "I ___{6}.", "--steer", "mood.safetensors=good", "--model", checkpoint()
    favourite = max(json.loads(cli(*arguments, "--trace").out)["trace"], key=lambda commit: commit["boost"])
    [line] = [line for line in cli(*arguments, "--explain").err.splitlines() if f"{favourite['boost']:+.1f}" in line][
        :1
    ]
    assert repr(favourite["token"]) in line
