"""The two promises: released names keep working, and released files keep opening.

Each folder under `released/` in the test data was written by one release, from tiny random models.
"""

import inspect
import json
import os
import re
import shutil
from operator import attrgetter
from pathlib import Path

import pytest

import dlmsteer
from dlmsteer.io.tables import read_table

DATA = os.environ.get("DLMSTEER_TEST_DATA")
RELEASES = sorted(path.parent for path in Path(DATA).resolve().glob("released/*/surface.json")) if DATA else []
PAPER = ["--input", "prompts.csv", "--dtype", "float32", "--preset", "paper", "--max-new-tokens", 8]
RUNS = {
    "run.jsonl": ["--model", "masked-lm", "--steer", "table.safetensors=good", "--trace"],
    "dream.jsonl": ["--model", "dream"],
}
CHANGELOG = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")


@pytest.fixture(params=RELEASES or [None], ids=lambda path: path and path.name)
def release(request, shared, write, tmp_path):
    """A writable copy of one release's files, as the working directory."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for folder in [tmp_path, *filter(Path.is_dir, tmp_path.iterdir())]:
        folder.chmod(0o755)
    return request.param


@pytest.fixture(params=["the same release", "a later release"])
def is_later(request, release, monkeypatch):
    """Run as the release that stored the files, and as a later one."""
    header = json.loads(Path("run.jsonl.journal").read_bytes().splitlines()[0])
    stored = re.search(r'"release": "([\w.]+)"', json.dumps(header))  # the first journals name none
    is_later = request.param == "a later release" or not stored
    monkeypatch.setattr("dlmsteer.defaults.VERSION", "later" if is_later else stored[1])
    return is_later


def records(path):
    """Read a run file. Its probabilities depend on the processor in their last digits."""
    lines = Path(path).read_bytes().splitlines()
    return [json.loads(line, parse_float=lambda text: pytest.approx(float(text), abs=1e-4)) for line in lines]


def exact_records(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def kept(names, owner):
    """A released name may go only if a line under "Upgrading" names it, and says gone, removed or renamed."""
    lines = CHANGELOG.partition("## Upgrading")[2].splitlines()
    # A line that says "In `fit`," speaks of that command or function alone.
    lines = [line for line in lines if "In `" not in line or f"In `{owner.split()[-1]}`," in line]
    removals = "".join(line for line in lines if re.search(r"\b(gone|removed|renamed)\b", line))
    return {name for name in names if f"`{name}`" not in removals}


def cut_short(run):
    """Leave a journal with one row and half of the next, and return that row as a mark has changed it."""
    journal = Path(f"{run}.journal")
    header, first, second, _ = journal.read_bytes().splitlines(keepends=True)
    marked = json.loads(first) | {"output": "as it was stored"}
    journal.write_bytes(header + json.dumps(marked).encode() + b"\n" + second[:20])
    Path(run).unlink()
    return marked


def test_every_command_has_its_flags(release, cli):
    surface = json.loads((release / "surface.json").read_text())
    for name, flags in surface.items():
        if name.startswith("dlmsteer"):
            ran = cli(*name.split()[1:], "--help-all")
            ran = ran if ran.status == 0 else cli(*name.split()[1:], "--help")  # a group of commands
            assert ran.status == 0
            assert kept(flags, name) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", ran.out)), name


def test_every_exported_name_has_its_arguments_or_members(release):
    surface = json.loads((release / "surface.json").read_text())
    for name, members in surface.items():
        if name.startswith("dlmsteer"):
            continue
        thing = attrgetter(name)(dlmsteer)
        if inspect.isclass(thing):
            assert kept(members, name) <= {*dir(thing), *getattr(thing, "__dataclass_fields__", ())}, name
            continue
        parameters = inspect.signature(thing).parameters
        assert kept(members, name) <= set(parameters), name
        positional = [key for key, each in parameters.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
        assert positional == members[: len(positional)], name


def test_every_setting_is_still_a_keyword(release):
    settings = {
        **{"max_new_tokens": 4, "min_new_tokens": 1, "steps": 4, "block_size": 2, "lookahead": 1, "cache": True},
        **{"refresh": 2, "threshold": 0.9, "int8": False, "temperature": 0.5, "top_k": 9, "top_p": 0.9},
        **{"order": "margin", "eos_last": True, "sentences": 0, "clip": 4, "pace": 1, "floor": 0.1},
        **{"layers": "0", "allocation": "linear", "allocation_alpha": 0.5, "allocation_warmup": 1, "monotone": True},
        **{"revisions": 1, "time_start": 0.5, "time_end": 0.1, "time_power": 2, "guide_method": "exact"},
        **{"guide_strength": 1, "guide_iterations": 1, "guide_candidates": 2, "guide_contrast": 0.5},
        **{"guide_schedule": "rising", "guide_start": 0.1, "guide_end": 0.9, "guide_on": "output", "one_guide": True},
    }
    [result] = dlmsteer.load("masked-lm").generate("The", trace=True, **settings)
    assert (len(result.trace), len(result.frames)) == (4, 2)


@pytest.mark.parametrize("run", RUNS)
def test_the_paper_preset_gives_the_same_outputs(release, cli, run):
    assert cli("generate", *PAPER, *RUNS[run], "--output", "again.jsonl").status == 0
    assert exact_records("again.jsonl") == records(release / run)


@pytest.mark.parametrize("run", RUNS)
def test_a_cut_journal_resumes(release, is_later, cli, run):
    marked = cut_short(run)
    ran = cli("generate", *PAPER, *RUNS[run], "--output", run)
    assert ran.status == 0
    assert ("1 finished row(s) are kept, and this release writes the other 2" in ran.err) == is_later
    assert exact_records(run) == [
        marked if each["index"] == marked["index"] else each for each in records(release / run)
    ]
    assert "another release" not in cli("generate", *PAPER, *RUNS[run], "--output", run).err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["--seed", 1], "seed (0 → 1)"),
        (["--temperature", 0.5], "temperature (1.0 → 0.5)"),
        (["--preset", "default"], "preset (paper → default)"),
        (["--steer", "table.safetensors=bad"], "steering"),
        (["--input", "corpus.csv"], "the inputs"),
    ],
)
def test_a_stored_run_refuses_another_command(release, is_later, cli, change, cause):
    cut_short("run.jsonl")
    ran = cli("generate", *PAPER, *RUNS["run.jsonl"], "--output", "run.jsonl", *change)
    assert (ran.status, cause in ran.err) == (2, True)


def test_a_stored_rewrite_opens_and_resumes(release, cli):
    if not Path("rewritten.xlsx").exists():
        pytest.skip("This release stored no rewrite")
    assert [row["id"] for row in read_table(Path("rewritten.xlsx")).rows] == ["007", "008", "009"]
    cut_short("rewritten.xlsx")
    options = ["--input", "prompts.csv", "--dtype", "float32", "--drafter", "none", "--verifier", "none"]
    assert cli("rewrite", *options, *RUNS["run.jsonl"], "--output", "rewritten.xlsx").status == 0
    rows = list(read_table(Path("rewritten.xlsx")).rows)
    assert [row["id"] for row in rows] == ["007", "008", "009"]
    assert (rows[0]["output"], rows[0]["rewrite_status"]) == ("as it was stored", "kept")


def test_a_run_file_is_evaluated(release, cli):
    ran = cli("evaluate", "run.jsonl", "--judge", "guide", "--perplexity", "none", "--json")
    assert json.loads(ran.out)["by_target"]["good"]["n"] == 3


@pytest.mark.parametrize("file", ["table.safetensors", "directions.safetensors"])
def test_an_attribute_opens_steers_and_saves(release, file):
    model, attribute = dlmsteer.load("masked-lm", dtype="float32"), dlmsteer.load_attribute(file)
    attribute.save("copy.safetensors")
    plain, steered, copied = (
        model.generate("The food", steer=steer, preset="paper", max_new_tokens=8)[0].text
        for steer in (None, attribute["bad"].at(3), "copy.safetensors=bad@3")
    )
    assert attribute.classes == ("good", "bad")
    assert plain != steered == copied


def test_a_refitted_table_steers_as_the_stored_one(release):
    model = dlmsteer.load("masked-lm", dtype="float32")
    stored, refitted = (
        model.generate("I", steer=attribute["good"], preset="paper", max_new_tokens=8, trace=True)
        for attribute in (dlmsteer.load_attribute("table.safetensors"), dlmsteer.fit("corpus.csv", model, min_docs=1))
    )
    assert stored == refitted


@pytest.mark.parametrize("process", ["masked", "simplex", "uniform"])
@pytest.mark.slow
def test_a_trained_model_writes_and_follows_its_guide(release, process):
    model = dlmsteer.load(f"{process}-denoiser", dtype="float32")
    good, bad = (
        [each.text for each in model.generate("", guide=f"guide={label}@500", preset="paper", steps=4, samples=4)]
        for label in ("good", "bad")
    )
    assert all(good + bad)
    assert good != bad
