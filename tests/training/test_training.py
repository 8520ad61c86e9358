import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

import dlmsteer
from dlmsteer import InputError
from dlmsteer.digests import digest
from dlmsteer.training.classifier import train_classifier
from dlmsteer.training.denoiser import redrawn, train_denoiser
from dlmsteer.training.loop import CHECKPOINT, Observer, orthogonalised
from dlmsteer.training.plans import ClassifierPlan, DenoiserPlan
from tests import toy

pytestmark = pytest.mark.slow

PLAN = DenoiserPlan(process="simplex", epochs=1, **toy.SMALL | {"batch_size": 64})
SMALL = ["--width", 32, "--depth", 1, "--epochs", 1]


@pytest.fixture
def corpus(write):
    return write("toy.csv", "text,label\n" + "".join(f"{each.text},{each.label}\n" for each in toy.EXAMPLES))


def card(folder):
    return json.loads(Path(folder, "config.json").read_text())["dlmsteer"]


def losses(log):
    return [float(loss) for loss in re.findall(r"Validation\s+loss\s+(\d+\.\d+)", log)]


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    def kill(share):
        if share > 0.5:
            raise KeyboardInterrupt

    train_denoiser(toy.EXAMPLES, tmp_path / "whole", PLAN, "cpu", Observer())
    with pytest.raises(KeyboardInterrupt):
        train_denoiser(toy.EXAMPLES, tmp_path / "cut", replace(PLAN, checkpoint_minutes=0), "cpu", Observer(kill))
    with pytest.raises(InputError, match="unfinished run with other texts or settings"):
        train_denoiser(toy.EXAMPLES[1:], tmp_path / "cut", PLAN, "cpu", Observer())
    lines = []
    train_denoiser(toy.EXAMPLES, tmp_path / "cut", PLAN, "cpu", Observer(log=lines.append))
    assert any(line.startswith("Resuming at step") for line in lines)
    assert not (tmp_path / "cut" / CHECKPOINT).exists()
    whole, cut = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "cut"))
    assert all(torch.equal(whole[name], cut[name]) for name in whole)


def test_a_fraction_of_an_epoch_takes_its_share_of_the_updates_and_the_whole_schedule(tmp_path):
    def shares(epochs):
        seen = []
        train_denoiser(toy.EXAMPLES, tmp_path / str(epochs), replace(PLAN, epochs=epochs), "cpu", Observer(seen.append))
        return seen

    whole = len(shares(1))
    assert len(shares(1.5)) == round(1.5 * whole)
    half = shares(0.5)
    assert len(half) == round(0.5 * whole) > 1
    assert half[-1] == pytest.approx(1 - 0.5 / len(half))
    assert len(shares(0.001)) == 1


def test_whole_epochs_make_the_same_plan_however_they_are_spelt():
    assert digest(asdict(replace(PLAN, epochs=1.0))) == digest(asdict(PLAN))


def test_a_failed_first_checkpoint_gives_one_message_and_the_run_restarts(cli, corpus, write, monkeypatch):
    def full_disk(*arguments, **options):
        raise SafetensorError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Cannot write.*No space left"):
        patch.setattr("dlmsteer.training.loop.save_file", full_disk)
        train_denoiser(toy.EXAMPLES, Path("out"), replace(PLAN, checkpoint_minutes=0), "cpu", Observer())
    write(f"out/.{CHECKPOINT}.1.partial", "cut off")
    with pytest.raises(InputError, match="training is unfinished"):
        dlmsteer.load("out")
    assert cli("train", "simplex", corpus, "-o", "out", *SMALL).status == 0
    assert not list(Path("out").glob("*checkpoint*"))


def test_train_reduce_guide_and_generate_from_the_command_line(cli, corpus):
    ran = cli("train", "simplex", corpus, "-o", "base", *SMALL, "--held-out", 0.1, "--token-times")
    assert losses(ran.err)[-1] < losses(ran.err)[0]
    assert "Samples:" in ran.err
    assert cli("train", "reduce", corpus, "--model", "base", "-o", "few", "--max-minutes", 0.005).status == 0
    assert (card("base")["timesteps"], card("few")["timesteps"], card("few")["token_times"]) == (5000, 50, True)
    assert cli("train", "classifier", corpus, "--denoiser", "few", "-o", "guide", "--epochs", 1).status == 0
    options = ["--model", "few", "--guide", "guide=GOOD", "--allocation", "adaptive", "--steps", 5, "--samples", 8]
    assert cli("generate", "", *options, "--trace", "-o", "run.jsonl").status == 0
    report = cli("evaluate", "run.jsonl", "--judge", "guide", "--perplexity", "none", "--json", "--figures", "plots")
    assert all(0 <= json.loads(report.out)[name] <= 1 for name in ("fluctuation", "forgetting", "key_change"))
    assert sorted(path.name for path in Path("plots").iterdir()) == ["fluctuation.png", "timesteps.png"]
    assert cli("generate", "the", "--model", "few", "--preset", "paper", "--guide", "guide=bad").status == 0


@pytest.mark.parametrize("process", ["simplex", "uniform", "masked"])
def test_training_starts_from_a_pretrained_masked_lm(cli, corpus, checkpoint, process):
    options = ["--epochs", 1, "--held-out", 0.1, "--learning-rate", 0.01]
    ran = cli("train", process, corpus, "--model", checkpoint("roberta"), "-o", "out", *options)
    assert losses(ran.err)[-1] < losses(ran.err)[0]
    assert dlmsteer.load("out").generate("the", steps=2)[0].text


@pytest.mark.parametrize(("process", "median_time"), [("uniform", 0.06), ("masked", 0.4)])
def test_a_guide_trains_at_the_noise_where_its_process_needs_it(trained, tmp_path, monkeypatch, process, median_time):
    plan, seen = ClassifierPlan(denoiser=str(trained(process)), epochs=3, **toy.SMALL), []

    def record(tokens, times, choices):
        seen.append(times)
        return redrawn(tokens, times, choices)

    monkeypatch.setattr("dlmsteer.training.classifier.redrawn", record)
    train_classifier(toy.EXAMPLES, tmp_path / "guide", plan, "cpu", Observer())
    assert torch.cat(seen).median().item() == pytest.approx(median_time, abs=0.05)


def test_two_processes_train_one_model(corpus):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = ["-m", "dlmsteer", "train", "simplex", corpus, "-o", "out", *SMALL, "--device", "cpu", "--held-out", 0.1]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ran = subprocess.run([*launch, *map(str, command)], capture_output=True, text=True, env=environment, check=False)
    assert ran.returncode == 0, ran.stderr
    first, last = losses(ran.stderr)
    assert last < first
    assert card("out")["process"] == "simplex"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["simplex", "--width", 40], "multiple of 32"),
        (["simplex", "--model", "some/encoder", "--depth", 2], "has its own depth"),
        (["masked", "--token-times"], "told no time"),
        (["reduce", "--model", "scratch"], "needs --model DIR"),
        (["reduce", "--model", "m", "--timesteps", "50,200"], "must fall"),
        (["reduce", "--model", "m", "--timesteps", "many"], "Cannot read the timesteps"),
        (["uniform", "--max-minutes", "nan"], "max_minutes must be"),
    ],
)
def test_mistakes_are_refused(cli, corpus, arguments, cause):
    ran = cli("train", arguments[0], corpus, "-o", "out", *arguments[1:])
    assert (ran.status, cause in ran.err) == (2, True)


def test_a_finished_model_is_never_overwritten(cli, corpus, trained):
    assert "already exists" in cli("train", "simplex", corpus, "-o", trained("simplex")).err


def test_a_model_from_a_newer_release_is_refused(trained, tmp_path):
    for file in trained("simplex").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes().replace(b'"version": 1\n', b'"version": 2\n'))
    with pytest.raises(InputError, match="newer dlmsteer"):
        dlmsteer.load(tmp_path)


@pytest.mark.parametrize("shape", [(8, 32), (32, 8)])
def test_muon_keeps_an_updates_directions_and_evens_their_sizes(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 5, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    sizes = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < sizes.diag().min() <= sizes.diag().max() < 1.25
