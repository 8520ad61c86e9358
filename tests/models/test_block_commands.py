"""Every command on LLaDA2, Nemotron-Labs-Diffusion and DiffusionGemma: it works, or is refused by name."""

import json
import shutil
from pathlib import Path

import httpx
import pytest

import dlmsteer
from dlmsteer.server.service import Catalogue, Service
from tests import servers, tiny

STEER = ("--steer", "sentiment=positive")
SOURCE = "The food was awful."
CANNOT_READ = "name another model with --reader"


def widened(folder, target):
    """A reader's questions are long in a tiny vocabulary."""
    config = json.loads((shutil.copytree(folder, target) / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = 8192
    (target / "config.json").write_text(json.dumps(config))
    return target


@pytest.fixture(scope="module", params=["llada2", "nemotron", "diffusion-gemma"])
def folder(request, checkpoint, tmp_path_factory):
    return widened(checkpoint(request.param), tmp_path_factory.mktemp("wide") / request.param)


@pytest.fixture(scope="module")
def chat(checkpoint, tmp_path_factory):
    return str(widened(checkpoint("chat"), tmp_path_factory.mktemp("wide") / "chat"))


@pytest.fixture(scope="module")
def reader(folder, chat):
    """The model itself, if its family can read."""
    return chat if folder.name == "diffusion-gemma" else str(folder)


def test_generate_writes_a_run_that_evaluate_scores(cli, checkpoint, folder):
    assert cli("generate", "Hi", "--model", folder, *STEER, "--max-new-tokens", 9, "-o", "run.jsonl").status == 0
    ran = cli("evaluate", "run.jsonl", "--perplexity", checkpoint("causal"), "--json")
    assert json.loads(ran.out)["perplexity"] > 1
    for job in ("--perplexity", "--judge", "--similarity"):
        ran = cli("evaluate", "run.jsonl", "--perplexity", "none", job, folder)
        assert (ran.status, f"{folder} is a diffusion model" in ran.err) == (2, True)


def test_it_drafts_for_itself_and_for_an_encoder_and_takes_another_drafter(checkpoint, folder, chat, reader):
    def never_content(sources, texts):
        return [0.1] * len(texts)

    options = {"style": "cheerful", "checks": [never_content], "verifier": "none", "preset": "fast"}
    for name, drafter in ((folder, None), (checkpoint(), str(folder)), (folder, chat)):
        *drafts, last = dlmsteer.load(name).stream(SOURCE, task="rewrite", drafter=drafter, reader=reader, **options)
        assert any(event.tokens for event in drafts)
        assert (last.result.error, last.result.text, last.result.needs_review) == (None, SOURCE, True)


def test_check_reads_with_it_or_asks_for_a_reader(cli, write, folder, reader):
    ran = cli("check", write("note.md", SOURCE), "--model", folder, "--reader", folder, *STEER, "--threshold", 1)
    assert (ran.status, CANNOT_READ in ran.err) == ((2, True) if reader != str(folder) else (1, False))


def test_it_paraphrases_but_cannot_fill_a_gap(cli, folder):
    ran = cli("rewrite", "Bad.", "--model", folder, *STEER, "--mode", "paraphrase")
    assert (ran.status, bool(ran.out.strip())) == (0, True), ran.err
    assert "cannot see the text after a gap" in cli("infill", "A ___ day", "--model", folder).err


def test_a_table_is_fitted_for_it_and_exported_and_training_is_refused(cli, write, folder):
    rows = [
        {"text": text, "label": label} for label, own in {"good": tiny.GOOD, "bad": tiny.BAD}.items() for text in own
    ]
    corpus = write("corpus.jsonl", "\n".join(map(json.dumps, rows * 10)))
    assert cli("fit", corpus, "-o", "mood.safetensors", "--model", folder, "--min-docs", 1).status == 0
    exported = cli("export", "--steer", "mood.safetensors=good", "--model", folder, "--limit", 3)
    assert len(json.loads(exported.out)["logit_bias"]) == 3
    assert "starts from an encoder" in cli("train", "masked", corpus, "-o", "trained", "--model", folder).err
    assert not Path("trained").exists()


def test_the_server_takes_a_clients_usual_fields_and_rewrites(folder, reader):
    model = dlmsteer.load(folder)
    service = Service(model, Catalogue.load(["sentiment"], model), {"preset": "fast"}, {"reader": reader})
    [letter] = model._vocabulary.encode("z")
    fields = {"max_tokens": 4, "temperature": 0.7, "top_p": 1, "logit_bias": {letter: 100}}
    with servers.running(service, playground=False) as address, httpx.Client(base_url=address, timeout=60) as client:
        reply = client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}], **fields})
        assert reply.json()["choices"][0]["message"]["content"] == "zzzz"
        assert client.post("/v1/rewrite", json={"text": SOURCE, "steer": [STEER[1]]}).status_code == 200
