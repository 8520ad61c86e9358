import functools
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import huggingface_hub.constants
import pytest
from hypothesis import settings
from playwright.sync_api import expect, sync_playwright

import dlmsteer
from dlmsteer.cli.main import main
from dlmsteer.defaults import REWRITER_FOLDER
from dlmsteer.models.families.rewriter import Adapter
from tests import servers, tiny, toy
from tests.tasks.rewrite.scripted import Scripted

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

# A test is slow if it has the marker, or needs one of these fixtures.
SLOW_FIXTURES = {"browser", "own_ray", "real_model", "trained"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keep what the tests derive out of the user's cache. Models stay where huggingface_hub has put them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_helpers(checkpoint, tmp_path_factory):
    """A real drafter, reader or critic loads only where a test asks for one. The editor is tiny, and cannot judge."""
    editor = tiny.save_adapter(checkpoint(), tmp_path_factory.mktemp("editor"), Adapter.read(REWRITER_FOLDER).styles)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dlmsteer.defaults.EDITOR_FOLDER", editor)
        patch.setattr("dlmsteer.defaults.CHAT_MODEL", "none")
        patch.setattr("dlmsteer.defaults.CRITIC", "none")
        yield


@pytest.fixture(scope="session")
def shared():
    if not (folder := os.environ.get("DLMSTEER_TEST_DATA")):
        pytest.skip("DLMSTEER_TEST_DATA does not name the folder of corpora and checkpoints")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(kind) is the folder of a tiny random model."""
    save = functools.cache(lambda kind: tiny.save(kind, tmp_path_factory.mktemp(kind)))
    return lambda kind="modernbert": save(kind)


@pytest.fixture(scope="session")
def load_tiny(checkpoint):
    return functools.cache(lambda kind: dlmsteer.load(checkpoint(kind), device="cpu", dtype="float32"))


@pytest.fixture(scope="session")
def model(load_tiny):
    return load_tiny("modernbert")


@pytest.fixture(scope="session", params=["modernbert", "roberta", "llada", "dream"])
def any_model(request, load_tiny):
    return load_tiny(request.param)


@pytest.fixture(scope="session")
def real_model():
    return dlmsteer.load(device="cpu", dtype="float32")


@pytest.fixture(scope="session")
def vocabulary(model):
    return model._backbone.vocabulary


@pytest.fixture(scope="session")
def mood(model):
    return dlmsteer.fit({"good": tiny.GOOD * 20, "bad": tiny.BAD * 20}, model, min_docs=1)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """trained(process) is the folder of a denoiser for the toy language, and trained("guide") that of its guide."""
    return functools.cache(functools.partial(toy.train, tmp_path_factory.mktemp("trained")))


@pytest.fixture(scope="session")
def denoiser(trained):
    return functools.cache(lambda process: dlmsteer.load(trained(process), device="cpu", dtype="float32"))


@pytest.fixture
def write(tmp_path, monkeypatch):
    """write(name, text) makes a file in a fresh working directory."""
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, write):
    """cli(*arguments) runs the command line in this process."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Ran(stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def predict(monkeypatch):
    """predict(model, edit) lets `edit(logits, rows, columns)` change a model's logits in place."""

    def install(model, edit):
        backbone = model._backbone.packed  # a tiny model is its own
        original = backbone.logits

        def edited(inputs, attention, rows, columns, **options):
            logits = original(inputs, attention, rows, columns, **options)
            edit(logits, rows, columns)
            return logits

        monkeypatch.setattr(backbone, "logits", edited)

    return install


@pytest.fixture(scope="module")
def browser():
    """Chromium, which reaches only loopback."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def chat():
    """A scripted drafter and reader on loopback."""
    with servers.serving(scripted := Scripted()) as address:
        scripted.name = f"scripted@{address}"
        yield scripted


@pytest.fixture
def llm(monkeypatch, tmp_path):
    """A scripted LLM on loopback, as the default endpoint, with an empty cache of verdicts."""
    with servers.serving(scripted := servers.Llm()) as address:
        monkeypatch.setenv("OPENAI_BASE_URL", address)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield scripted
