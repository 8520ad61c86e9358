import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dlmsteer.config import Config
from dlmsteer.tasks.runs import inputs
from dlmsteer.tasks.runs.journal import locked


def records(text):
    return [json.loads(line) for line in text.split("\n") if line]


@pytest.fixture
def generate(cli, checkpoint):
    return lambda *arguments: cli(
        "generate", "--model", checkpoint(), "--dtype=float32", "--max-new-tokens=6", *arguments
    )


def test_one_prompt_prints_the_librarys_text(generate, model):
    [result] = model.generate("[bold]Hi", steer="sentiment=positive", max_new_tokens=6, seed=3)
    assert generate("[bold]Hi", "--steer", "sentiment=positive", "--seed", 3)[:2] == (0, f"[bold]Hi{result.text}\n")


def test_show_and_trace(generate):
    shown = generate("Hi", "--show")
    assert shown.out == generate("Hi").out
    assert [line.count("░") for line in shown.err.splitlines() if line.startswith("Hi")] == [5, 4, 3, 2, 1, 0]
    assert [commit["step"] for commit in records(generate("Hi", "--trace").out)[0]["trace"]] == list(range(6))


def test_a_file_run_keeps_order_columns_and_failed_rows(generate, write):
    write("in.csv", f"id,Prompt,output\n007,What a long day,x\n2,{'great ' * 300},y\n3,,z\n4,I,w\n")
    ran = generate("--input", "in.csv", "--output", "out.jsonl", "--samples", 2, "--steer", "sentiment=POSITIVE")
    rows = records(Path("out.jsonl").read_text())
    assert (ran.status, ran.out) == (0, "")
    assert "4 of 8 outputs failed" in ran.err
    assert [(row["index"], row["sample"]) for row in rows] == [(i, s) for i in range(4) for s in range(2)]
    assert [row["output"] is None for row in rows[::2]] == [False, True, True, False]
    assert rows[0] | {"output": ""} == {
        **{"version": 1, "index": 0, "sample": 0, "task": "continue", "target": "positive"},
        **{"input": "What a long day", "output": "", "finish_reason": "length", "error": None},
        **{"id": "007", "input_output": "x"},
    }


def test_template_and_system(cli, checkpoint, write):
    write("in.jsonl", '{"Source": "one {two} three", "n": 1}')
    arguments = "--input", "in.jsonl", "--template", "{{Redo}} {source:2w} ({n})", "--system", "Paraphrase."
    [row] = records(cli("generate", "--model", checkpoint("dream"), "--max-new-tokens", 4, *arguments).out)
    assert (row["task"], row["input"], row["Source"]) == ("chat", "{Redo} one {two} (1)", "one {two} three")


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_file(generate, checkpoint, write):
    write("in.txt", "\n".join(f"Day {number}" for number in range(150)))
    arguments = ["--input", "in.txt", "--output", "out.jsonl"]
    command = [sys.executable, "-m", "dlmsteer", "generate", "--model", checkpoint(), "--dtype=float32"]
    journal = Path("out.jsonl.journal")
    with subprocess.Popen([*command, "--max-new-tokens=6", "--batch-size=1", *arguments]) as process:
        while process.poll() is None and not (journal.exists() and journal.read_bytes().count(b"\n") > 3):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    finished = journal.read_bytes().rpartition(b"\n")[0]
    journal.write_bytes(finished + b'\n{"version": 1, "ind')

    assert "seed (0 → 1)" in generate(*arguments, "--seed", 1).err
    assert generate(*arguments).status == 0
    assert finished.partition(b"\n")[2] in journal.read_bytes()
    assert journal.read_bytes().count(b"\n") == 151
    assert Path("out.jsonl").read_text() == generate("--input", "in.txt").out


@pytest.mark.parametrize("change", [["--temperature", 0.3], ["--steer", "sentiment=negative"], ["--input", "b.txt"]])
def test_other_settings_are_refused_until_overwrite(generate, write, change):
    write("a.txt", "One"), write("b.txt", "Two")
    arguments = ["--input", "a.txt", "--output", "out.jsonl"]
    generate(*arguments)
    before = Path("out.jsonl").read_text()
    assert generate(*arguments, *change).status == 2
    assert Path("out.jsonl").read_text() == before
    assert generate(*arguments, *change, "--overwrite").status == 0


def test_a_rerun_spares_an_edited_output_and_a_failed_run_binds_no_settings(generate):
    assert "Every row failed" in generate("Hi", "--output", "out.jsonl", "--max-new-tokens", 999).err
    assert generate("Hi", "--output", "out.jsonl").status == 0
    Path("out.jsonl").write_text("mine")
    assert generate("Hi", "--output", "out.jsonl").status == 0
    assert Path("out.jsonl").read_text() == "mine"


def test_two_runs_cannot_share_an_output(generate, write):
    with locked(Path("out.jsonl")):
        assert "Another run" in generate("Hi", "--output", "out.jsonl").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either one text or --input"),
        (["Hi", "--top-p", "nan"], "top_p must be"),
        (["Hi", "--steer", "sentiment=glad"], "Unknown class"),
        (["Hi", "--model", "./nowhere"], "no such folder"),
        (["great " * 300], "window"),
        (["Hi", "--template", "{text.__class__}"], "Unknown column"),
        (["Hi", "--template", "{text"], "Cannot read the template"),
        (["Hi", "--output", "mine.jsonl"], "has no journal"),
        (["Hi", "--output", "out.doc"], "ends in .jsonl"),
        (["--input", "mine.jsonl", "--output", "mine.jsonl", "--overwrite"], "replace the input"),
        (["--input", "three.txt"], "limit of 2 rows"),
    ],
)
def test_mistakes_get_one_message(generate, write, monkeypatch, arguments, cause):
    monkeypatch.setattr(inputs, "MAX_ROWS", 2)
    mine = write("mine.jsonl", '{"text": "Hi"}')
    write("three.txt", "a\nb\nc")
    ran = generate(*arguments)
    assert (ran.status, ran.out, mine.read_text()) == (2, "", '{"text": "Hi"}')
    assert cause in ran.err
    assert ran.err.count("Error:") == 1


def test_help_groups_every_setting_behind_the_everyday_options(cli):
    page = cli("generate", "--help-all").out
    assert all(f"--{name.replace('_', '-')}" in page for name in Config.model_fields)
    order = [page.index(part) for part in ("--steer", "--input", "Files:", "Sampling:", "--top-k", "Timesteps:")]
    assert order == sorted(order)


def test_help_loads_no_heavy_library():
    code = "import sys, dlmsteer.cli.main; print(*sorted({'torch', 'transformers', 'polars'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
