"""A file is replaced only by one of its own kind."""

import json
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import dlmsteer
from dlmsteer import InputError
from dlmsteer.evaluation.plots import png
from dlmsteer.evaluation.recipes.report import write_report
from tests.tiny import BAD, GOOD

RESULTS = {"version": 1, "recipe": {"title": "Mine", "notes": ""}, "judges": {}, "runs": []}


@pytest.mark.parametrize("command", ["fit", "fit-activations"])
def test_fitting_replaces_an_attribute_and_never_weights(cli, checkpoint, write, mood, command):
    write("a.json", json.dumps({"warm": GOOD * 3, "cold": BAD * 3}))
    weights = Path(shutil.copy(checkpoint() / "model.safetensors", "model.safetensors"))
    before = weights.read_bytes()
    ran = cli(command, "a.json", "-o", weights, "--model", checkpoint())
    assert (ran.status, weights.read_bytes() == before) == (2, True)
    assert "is not an attribute" in ran.err
    mood.save("earlier.safetensors")
    assert cli(command, "a.json", "-o", "earlier.safetensors", "--model", checkpoint()).status == 0
    assert dlmsteer.load_attribute("earlier.safetensors").classes == ("warm", "cold")


def test_save_keeps_a_users_file_and_fills_an_empty_one(mood, write):
    with pytest.raises(InputError, match="is not an attribute"):
        mood.save(notes := write("notes.txt", "mine"))
    assert notes.read_text() == "mine"
    mood.save(write("temporary", ""))
    assert dlmsteer.load_attribute("temporary").classes == mood.classes


@pytest.mark.parametrize(
    "name", ["results.json", "report.md", "report.html", "report.tex", "report.csv", "figures/3.png"]
)
def test_a_report_keeps_a_users_file(write, name):
    mine = write(f"out/{name}", '{"runs": "mine"}')
    with pytest.raises(InputError, match="already exists"):
        write_report(RESULTS, Path("out"))
    assert [path.read_text() for path in Path("out").resolve().rglob("*.*")] == ['{"runs": "mine"}']
    mine.unlink()
    write("out/figures/4.png", png(Figure(figsize=(1, 1))))
    for title in ("First", "Second"):
        write_report(RESULTS | {"recipe": {"title": title, "notes": ""}}, Path("out"))
    assert Path("out/report.md").read_text().startswith("# Second")


def test_an_experiment_is_refused_before_its_work(cli, write):
    write("report.md", "My thesis")
    ran = cli("experiment", write("r.toml", '[tasks.a]\ncorpus = "absent.csv"\n[methods.ours]'), "-o", ".")
    assert (ran.status, "report.md already exists" in ran.err) == (2, True)


def test_figures_keep_a_users_picture(model, write):
    results = model.generate("The food", allocation="linear", trace=True, max_new_tokens=6, samples=2)
    picture = write("plots/timesteps.png", b"\x89PNG mine")
    with pytest.raises(InputError, match="is not a plot"):
        dlmsteer.evaluate(results, perplexity="none", figures="plots")
    assert picture.read_bytes() == b"\x89PNG mine"
    picture.write_bytes(earlier := png(Figure(figsize=(1, 1))))
    dlmsteer.evaluate(results, perplexity="none", figures="plots")
    assert picture.read_bytes() != earlier
