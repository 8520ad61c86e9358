"""What is kept on disk to make a later start quicker."""

import gc
import os
import shutil
import subprocess
import sys
import time
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import dlmsteer
from dlmsteer.digests import bytes_digest
from dlmsteer.engine.runner import Blanks, ProbeSequence
from dlmsteer.io.storage import cached_arrays, entries
from dlmsteer.models import loading
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels import linear
from dlmsteer.models.kernels.linear import VERSION
from dlmsteer.models.loading import load_compact
from dlmsteer.tasks.rewrite import prompts
from tests.models.kernels.test_packed_copy import QUERIES, correlation

pytestmark = pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="this CPU has no AVX2")


@pytest.fixture
def start(checkpoint, monkeypatch, tmp_path):
    """start() loads the copy in `start.folder` anew. It gives its int8 logits, and whether it converted weights."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("dlmsteer.models.backbone._PACKED_WEIGHTS", (0, 1e9))
    convert, calls = linear._quantised, []
    monkeypatch.setattr(linear, "_quantised", lambda *given, **named: calls.append(1) or convert(*given, **named))

    def start(as_helper=False):
        calls.clear()
        model = dlmsteer.load(start.folder, device="cpu", lazy=True)
        backbone = load_compact(model._vocabulary, "cpu") if as_helper else model._backbone.int8
        return backbone.predict(QUERIES).tolist(), bool(calls)

    start.folder = shutil.copytree(checkpoint("chat"), tmp_path / "model")
    return start


@pytest.mark.parametrize("as_helper", [False, True])
def test_weights_are_converted_once(start, as_helper):
    logits, converted = start(as_helper)
    assert converted
    assert start(as_helper) == (logits, False)


def test_a_run_in_int8_never_converts_the_checkpoint(start, monkeypatch):
    monkeypatch.setattr("dlmsteer.models.loading.pick_dtype", lambda *_: torch.bfloat16)
    model = dlmsteer.load(start.folder, device="cpu", lazy=True)
    reload, dtypes = model._backbone.reload, []
    model._backbone.reload = lambda dtype: dtypes.append(dtype) or reload(dtype)
    assert (model.generate("I", preset="fast", max_new_tokens=3)[0].error, {*dtypes}) == (None, {torch.float32})
    dtypes.clear()
    assert (model.generate("I", preset="paper", max_new_tokens=3)[0].error, dtypes) == (None, [torch.bfloat16])
    assert (model._backbone.stored.dtype, model._backbone.module.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("is_replaced", [False, True], ids=["deleted", "replaced"])
@pytest.mark.parametrize("in_int8", [False, True], ids=["stock", "int8"])
def test_a_loaded_model_keeps_its_weights_whatever_becomes_of_its_folder(
    start, checkpoint, monkeypatch, is_replaced, in_int8
):
    monkeypatch.setattr("dlmsteer.models.loading.pick_dtype", lambda *_: torch.bfloat16)
    backbones = [dlmsteer.load(folder, device="cpu")._backbone for folder in (start.folder, checkpoint("chat"))]
    shutil.rmtree(start.folder)
    if is_replaced:
        path = shutil.copytree(checkpoint("chat"), start.folder) / "model.safetensors"
        save_file({name: -each for name, each in load_file(path).items()}, path, {"format": "pt"})
    bereft, intact = ((each.int8 if in_int8 else each).predict(QUERIES) for each in backbones)
    assert torch.equal(bereft, intact)


def test_a_first_conversion_reads_a_mapping_that_it_then_lets_go(start):
    def reopenings():
        backbone, opened = dlmsteer.load(start.folder, device="cpu")._backbone, []
        reload = backbone.reload
        backbone.reload = lambda dtype: opened.append(reload(dtype)) or opened[-1]
        assert backbone.int8.is_packed
        weights = [weakref.ref(weight) for module in opened for weight in module.parameters()]
        opened.clear()
        gc.collect()
        return weights, any(each() is not None for each in weights)

    (cold, is_kept), (warm, _) = reopenings(), reopenings()
    assert (bool(cold), is_kept, warm) == (True, False, [])


def test_an_edit_that_the_digest_misses_is_not_served_from_the_cache(start, monkeypatch):
    monkeypatch.setattr("dlmsteer.models.loading.checkpoint_digest", lambda name: "the same")
    before, _ = start()
    path = start.folder / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(path).items()}
    weights["model.layers.0.mlp.down_proj.weight"][0] += 1
    save_file(weights, path, {"format": "pt"})
    assert start()[0] != before


def test_a_large_checkpoint_is_sampled_once_and_again_when_it_changes(start, monkeypatch):
    monkeypatch.setattr(loading, "_READ_WHOLE", 0)
    sample, calls = loading.sampled_digest, []
    monkeypatch.setattr(loading, "sampled_digest", lambda paths: calls.append(1) or sample(paths))
    first, second = (loading.checkpoint_digest(str(start.folder)) for _ in range(2))
    assert (second, len(calls)) == (first, 1)
    path = start.folder / "model.safetensors"
    save_file({name: each + 1 for name, each in load_file(path).items()}, path, {"format": "pt"})
    assert loading.checkpoint_digest(str(start.folder)) != first


def test_other_kernels_do_not_read_these_weights(start, monkeypatch):
    start()
    monkeypatch.setattr("dlmsteer.models.kernels.linear.VERSION", "later")
    assert start()[1]


def test_the_stored_numbers_are_those_of_this_version():
    """If this fails, raise `linear.VERSION`, or caches will serve the old numbers. Nothing else voids them."""
    weights = (torch.arange(8 * 128) * 37 % 101 - 50.0).view(8, 128)
    rotation = linear._hadamard(linear._ROTATION)
    found = [linear._quantised([weights], rotation, adds_pairs=each) for each in (False, True)]
    digests = [bytes_digest(array.numpy().tobytes() for array in each.values()) for each in found]
    assert (VERSION, digests) == (1, ["e061ab68b057693a", "e0e67faac0085bed"])


def test_an_upgrade_keeps_the_converted_weights(start, monkeypatch):
    start()
    monkeypatch.setattr("dlmsteer.defaults.VERSION", "later")
    assert not start()[1]


def test_a_checkpoint_of_the_same_size_and_time_is_noticed(start, monkeypatch):
    monkeypatch.setattr(loading, "_READ_WHOLE", 0)
    logits, _ = start()
    digest = loading.checkpoint_digest(str(start.folder))
    path = start.folder / "model.safetensors"
    old = path.stat()
    save_file({name: -each for name, each in load_file(path).items()}, path, {"format": "pt"})
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert path.stat().st_size == old.st_size
    assert loading.checkpoint_digest(str(start.folder)) != digest
    assert start()[0] != logits


def test_a_flipped_bit_in_stored_weights_is_noticed(start):
    logits, _ = start()
    for path in entries("weights"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 64
        path.write_bytes(content)
    assert [start(), start()] == [(logits, True), (logits, False)]


def test_a_damaged_cache_is_mended_and_an_unwritable_one_only_costs_time(start, monkeypatch, tmp_path, cli):
    logits, _ = start()
    for path in entries("weights"):
        path.write_bytes(path.read_bytes()[:-1])
    assert [start(), start()] == [(logits, True), (logits, False)]
    cli("cache", "--clear")
    assert not entries("weights")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "model" / "config.json"))
    assert start() == (logits, True)


WRITER = """
import numpy as np
from dlmsteer.io.storage import cached_arrays, entries
print(flush=True)
while True:
    assert cached_arrays("weights", 1, lambda: {"a": np.ones(10**6)})["a"].sum() == 10**6
    for path in entries("weights"):
        if not path.parent.name.startswith("."):
            path.unlink(missing_ok=True)
"""


def test_two_processes_and_their_kill_leave_no_half_of_an_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    writers = [subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) for _ in range(2)]
    try:
        assert all(each.stdout.readline() for each in writers)
        time.sleep(0.5)
        assert [each.poll() for each in writers] == [None, None]
    finally:
        for each in writers:
            each.kill()
            each.communicate()
    assert cached_arrays("weights", 1, lambda: {"a": torch.ones(10**6).numpy()})["a"].sum() == 10**6


@pytest.mark.slow
def test_writing_a_text_imports_no_library_for_tables(checkpoint):
    program = f"import dlmsteer, sys; dlmsteer.load({str(checkpoint())!r}).generate('I'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded
    assert not {"polars", "openpyxl", "xlsxwriter", "openai"}.intersection(loaded)


def test_a_helpers_reading_of_its_instructions_outlasts_the_process(checkpoint, monkeypatch, tmp_path, cli):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    predict, computed = Backbone.predict, []
    monkeypatch.setattr(
        Backbone, "predict", lambda self, all_: computed.extend(len(q.computed) for q in all_) or predict(self, all_)
    )
    monkeypatch.setattr(prompts, "_MAX_EXAMPLES", 1)
    monkeypatch.setitem(prompts._WORDS, "draft", prompts._WORDS["draft"] | {"system": "Edit.", "ask": "{text}"})
    options = {"steer": "formality=formal", "drafter": str(checkpoint("chat")), "reader": "none", "trace": True}

    def never(sources, texts):
        return [0] * len(texts)

    def run():
        computed.clear()
        [result] = dlmsteer.load(checkpoint()).rewrite("It is awful lol.", preset="fast", checks=never, **options)
        assert result.error is None
        return result, max(computed)

    (cold, longest), (warm, shorter) = run(), run()
    assert (cold, shorter < longest / 3) == (warm, True)
    for path in (tmp_path / "dlmsteer" / "derived").iterdir():
        path.write_bytes(path.read_bytes()[:50])
    assert run() == (cold, longest)
    assert "derived: 0 files" not in cli("cache").out
    assert "deleted" in cli("cache", "--clear").out
    assert "derived: 0 files" in cli("cache").out


def test_a_helper_reads_after_an_opening_of_any_length(load_tiny):
    helper = load_compact(load_tiny("chat")._vocabulary, "cpu")
    tokens = list(range(10, 50))
    whole, shared = (ProbeSequence(helper, Blanks(tokens, [39], shared)).query() for shared in (0, 21))
    assert len(shared.computed) == 18
    assert correlation(helper.predict([shared]), helper.predict([whole])) > 0.995


def test_the_cache_drops_what_was_used_longest_ago(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("dlmsteer.io.storage._MOST_BYTES", {"derived": 2500})
    made = []
    for key in "abacab":
        cached_arrays("derived", key, lambda key=key: made.append(key) or {"array": torch.zeros(250).numpy()})
        time.sleep(0.02)
    assert made == [*"abcb"]
