"""The benchmarks' command line, and the blind reading, whose stored answers must stay valid."""

import re
from pathlib import Path

import pytest

from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.common import write_jsonl

ROOT = Path(__file__).parents[1]


@pytest.fixture
def benchmark(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        assert ending.value.code == 0, arguments
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_benchmark_imports_and_has_help(name, benchmark):
    assert f"python -m benchmarks {name}" in benchmark(name, "--help")


def test_every_benchmark_that_the_manual_names_exists(benchmark):
    manual = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    assert "python -m benchmarks." not in manual
    for command in set(re.findall(r"python -m benchmarks((?: [a-z][a-z-]*)+)", manual)):
        benchmark(*command.split(), "--help")


def test_the_blind_reading_asks_once_for_a_text_and_scores_every_system_that_wrote_it(benchmark, tmp_path):
    rows = [{"input": "Go.", "steer": "politeness=polite", "output": "Please go."}]
    write_jsonl(tmp_path / "first.soften.jsonl", rows)
    write_jsonl(tmp_path / "second.soften.jsonl", rows)
    [sheet] = benchmark("blind", "sheets", tmp_path).splitlines()
    assert Path(sheet).read_text().endswith('yyn".\n\n[c28a5f] polite\nSource: Go.\nOutput: Please go.\n')
    assert benchmark("blind", "sheets", tmp_path) == ""

    (tmp_path / "answers").mkdir()
    (tmp_path / "answers/1.txt").write_text("c28a5f yny")
    scores = benchmark("blind", "score", tmp_path)
    for system in ("first", "second"):
        assert f"{system}, soften, n = 1: usable 0.0" in scores


def test_the_forced_choice_scores_the_classes_in_the_order_shown(benchmark, tmp_path):
    classes = ("polite", "neutral", "impolite")
    rows = [{"input": "Go.", "steer": f"politeness={label}", "output": label} for label in classes]
    write_jsonl(tmp_path / "first.politeness.jsonl", rows)
    sheet = Path(benchmark("blind", "choice-sheet", tmp_path).strip()).read_text()
    letters = re.findall(r"^\d\. (\w)", sheet, re.MULTILINE)

    (tmp_path / "answers").mkdir()
    (tmp_path / "answers/1.txt").write_text(f"2f3377 = {' '.join(letters)}")
    assert "1 sources: accuracy 100.0" in benchmark("blind", "choice-score", tmp_path)
