"""The notebook, run with tiny models in the place of those that it names."""

import json
import re
import shutil
from pathlib import Path

import pytest

from dlmsteer.models.vocabulary import Vocabulary
from tests.tiny import save_adapter

ROOT = Path(__file__).parents[1]
NOTEBOOK = ROOT / "notebooks/first-hour.ipynb"
CELLS = json.loads(NOTEBOOK.read_bytes())["cells"]
TONES = "recipes/rewriter/pairs/1-tones.tsv"


def sources(kind):
    return ["".join(cell["source"]) for cell in CELLS if cell["cell_type"] == kind]


@pytest.fixture
def run(write, checkpoint, tmp_path, monkeypatch, caplog):
    """run(changes) executes every cell, with these patterns replaced, and returns the variables."""
    caplog.set_level("WARNING", "dlmsteer")  # so that the level which the notebook sets is undone
    write(TONES, "".join((ROOT / TONES).read_text(encoding="utf-8").splitlines(keepends=True)[:100]))
    adapter = write("adapter/rewriter.json", "").parent
    styles = ["paraphrase", "polite", "impolite"]
    save_adapter(checkpoint(), adapter, styles)
    monkeypatch.setattr("dlmsteer.defaults.REWRITER_FOLDER", adapter)
    entailment = shutil.copytree(checkpoint("classifier"), tmp_path / "entailment")
    config = entailment / "config.json"
    config.write_text(config.read_text().replace('"positive"', '"entailment"'))
    tiny = {
        r"distilbert/[\w-]+": checkpoint("classifier"),
        r"cross-encoder/[\w-]+": entailment,
        r"judge=\{": f'judge={{"base": "{checkpoint("roberta")}", ',
        r"sources=\d+": "sources=2, max_new_tokens=8",
        r"(model\.compare\(.*)\)": r"\1, min_new_tokens=6, max_new_tokens=8)",
    }

    def run(changes):
        cells = sources("code")
        for pattern, small in (tiny | changes).items():
            assert any(re.search(pattern, code) for code in cells), pattern  # or a real model would load
            cells = [re.sub(pattern, str(small), code) for code in cells]
        variables = {"__name__": "__main__"}
        for code in cells:
            exec(code, variables)
        return variables

    return run


def latex_rows(printed):
    """Return the cells of each row of the printed table, by its first."""
    rows = [line.removesuffix(r" \\").split(" & ") for line in printed.splitlines() if " & " in line]
    return {first: rest for first, *rest in rows}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::dlmsteer.SteeringWarning")
def test_every_cell_runs(run, tmp_path, monkeypatch, capsys):
    systems = set()
    encode = Vocabulary.encode_chat

    def noting_system(vocabulary, text, system=None, *rest):
        systems.add(system)
        return encode(vocabulary, text, system, *rest)

    monkeypatch.setattr(Vocabulary, "encode_chat", noting_system)
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")  # as Jupyter does
    made = run({})

    assert {*made["classes"]} == {"unsteered", "polite", "neutral", "impolite"}
    assert "the step that unmasked it" in made["classes"]._repr_html_()
    assert {*made["table"]["class"]} == {"polite", "impolite"}
    label = made["target"].label
    assert [*made["ideas"]] == ["unsteered", label, f"{label}, fading", f"{label}, where_unsure"]
    assert len({tuple(commit.boost for commit in result.trace) for result in made["ideas"].values()}) == 4

    printed = capsys.readouterr().out
    rows = latex_rows(printed)
    assert [*rows] == ["Method", "Prompt", "DLM-SWAI", "Mine"]
    assert rows.pop("Method")[:3] == ["n", "Accuracy", "Meaning kept"]
    assert all(n == "4" and "%" in accuracy and "%" in meaning for n, accuracy, meaning, *_ in rows.values())
    assert r"\caption{Steering on the task tones, with the model diffusion." in printed
    assert [run["scores"]["failed"] for run in made["report"].results["runs"]] == [0, 0, 0]
    assert systems - {None} == {"paraphrase", "polite", "impolite"}  # the rewriter follows only the names of styles
    assert (tmp_path / "runs/first-hour/report.html").exists()

    assert len({span.time for span in made["guided"]["positive"].spans if span.step}) > 1
    assert "mean timestep" in made["guided"]._repr_html_()


@pytest.mark.slow
def test_one_line_changes_the_corpus(run, write, capsys):
    rows = [f"{word} number {number},{word}" for number in range(30) for word in ("billing", "shipping")]
    write("tickets.csv", "\n".join(["text,label", *rows]))
    with pytest.warns(match="not taught the style"):
        made = run({"corpus = .*# PUT YOUR OWN CSV HERE, as in: ": ""})
    assert {*made["attribute"].classes} == {"billing", "shipping"}
    assert [*latex_rows(capsys.readouterr().out)] == ["Method", "Prompt", "DLM-SWAI", "Mine"]


def test_it_stores_no_output_and_every_link_leads_somewhere():
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in CELLS)
    for file, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", "".join(sources("markdown"))):
        headings = re.findall(r"^#+ (.*)", (NOTEBOOK.parent / file).read_text(encoding="utf-8"), re.MULTILINE)
        assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings], (file, anchor)
