"""The form in which a model runs, on simulated machines."""

import itertools
import json
import shutil
import threading
import weakref

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dlmsteer
from dlmsteer import InputError, memory
from dlmsteer.models import footprint, hardware, loading
from dlmsteer.models.footprint import Weights, count_weights
from dlmsteer.models.kernels import fused, linear
from dlmsteer.models.kernels.cache import Query

pytestmark = pytest.mark.skipif(not linear.cpu_can_pack(), reason="only an x86 CPU can pass for the others")

GIB = 2**30
DREAM = Weights(matrices=6_525_288_448, tables=1_089_994_752, others=333_312, is_half=True)
LLADA = Weights(matrices=6_979_321_856, tables=1_035_993_088, others=266_240, is_half=True)
MODERNBERT = Weights(matrices=344_195_072, tables=51_576_832, others=109_760, is_half=False)
QUERIES = [Query(range(10, 30), [3, 19], range(20))]
CPUS = ["arm", "avx2", "bfloat16"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """machine(kind, GiB) simulates a CPU with 3 GiB taken by other programs, or a device with so much free."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("DLMSTEER_MEMORY_GB", raising=False)

    def simulate(kind, size, weights=None):
        monkeypatch.setattr(footprint, "host_memory", lambda: (size * GIB, (size - 3) * GIB))
        monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: kind == "bfloat16")
        monkeypatch.setattr(linear, "cpu_has", lambda feature: False)
        for module in (linear, fused):
            monkeypatch.setattr(module, "cpu_can_pack", lambda: kind != "arm")
        if kind not in CPUS:
            monkeypatch.setattr(hardware, "free_memory", lambda device: size * GIB)
            monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: kind == "cuda")
            monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: True)
            monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: size * GIB)
            monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 0)
        if weights:  # then a tiny checkpoint passes for a large one
            monkeypatch.setattr(loading, "count_weights", lambda *_: weights)
        return torch.device("cpu" if kind in CPUS else kind.removeprefix("old "))

    return simulate


@pytest.fixture
def halved(checkpoint, tmp_path):
    """halved(kind) is the folder of a tiny model in bfloat16, as the large ones are published."""

    def save(kind):
        folder = shutil.copytree(checkpoint(kind), tmp_path / kind)
        weights = {name: weight.bfloat16() for name, weight in load_file(folder / "model.safetensors").items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
        return folder

    return save


def plan(weights, device):
    return footprint.plan_for("M", weights, device, hardware.pick_dtype(None, device), asked="auto", may_convert=True)


@pytest.mark.parametrize("weights", [DREAM, LLADA], ids=["Dream", "LLaDA"])
@pytest.mark.parametrize(
    ("kind", "size", "default", "exact"),
    [
        *((kind, 8, None, None) for kind in CPUS),
        *((kind, 16, "int8", None) for kind in CPUS),
        ("avx2", 32, "int8", "widened"),
        ("avx2", 256, "int8", "widened"),
        ("arm", 32, "widened", "widened"),
        ("arm", 256, "widened", "widened"),
        ("bfloat16", 24, "int8", "stock"),
        ("bfloat16", 32, "stock", "stock"),
        ("cuda", 24, "stock", "stock"),
        ("cuda", 12, "int8", None),
        ("cuda", 7.5, "int4", None),
        ("cuda", 4, None, None),
        ("old cuda", 15, "int8", None),
        ("old cuda", 7.5, None, None),
        ("mps", 21, "stock", "stock"),
        ("mps", 10.6, "int8", None),
        ("mps", 5.3, None, None),
    ],
)
def test_a_large_model_takes_the_most_exact_form_that_fits(machine, caplog, weights, kind, size, default, exact):
    chosen = plan(weights, machine(kind, size))
    for form, expected in [(chosen.default, default), (chosen.exact, exact)]:
        if expected:
            chosen.require(form)
            assert form.kind == expected
        else:
            with pytest.raises(InputError, match=r"M needs about [\d.]+ GB in \w+.*, and [\d.]+ GB is free"):
                chosen.require(form)
    assert (f"M runs in {chosen.default.name}" in caplog.text) == (default not in (None, "stock"))


@pytest.mark.parametrize("kind", [*CPUS, "cuda", "mps"])
def test_a_small_model_runs_as_usual_and_says_nothing(machine, caplog, kind):
    chosen = plan(MODERNBERT, machine(kind, 8))
    assert chosen.default.kind == chosen.exact.kind == ("packed" if kind in ("avx2", "bfloat16") else "stock")
    assert not caplog.text


def test_a_second_copy_is_made_only_where_there_is_room(machine, checkpoint, monkeypatch):
    monkeypatch.setattr("dlmsteer.models.backbone._PACKED_WEIGHTS", (0, 1e9))
    for size, is_packed in [(32, True), (10, False)]:
        machine("bfloat16", size, Weights(1_900_000_000, 100_000_000, 0, is_half=True))
        assert dlmsteer.load(checkpoint("chat"), device="cpu")._backbone.prepared().is_packed == is_packed


def test_a_card_without_the_extra_is_told_to_install_it(machine, monkeypatch):
    monkeypatch.setattr(footprint, "find_spec", lambda name: None)
    chosen = plan(DREAM, machine("cuda", 12))
    with pytest.raises(InputError, match=r"free on cuda. Use --dtype int8, which needs the 'gpu' extra"):
        chosen.require(chosen.default)


def test_a_small_card_quantises_as_it_loads_and_keeps_the_sampler(machine, checkpoint, monkeypatch):
    card = machine("cuda", 12, DREAM)
    load, scheme = loading._load, loading.storage_scheme
    monkeypatch.setattr(loading, "pick_device", lambda _: card)
    monkeypatch.setattr(loading, "_load", lambda words, _, *rest: load(words, torch.device("cpu"), *rest))
    monkeypatch.setattr(loading, "storage_scheme", lambda dtype, _: scheme(dtype, card))
    model = dlmsteer.load(checkpoint("dream"))
    assert "Int8" in model._backbone.precision
    settings = model.settings(dlmsteer.options.GenerateOptions())
    assert not (settings.cache or settings.threshold or settings.int8)
    assert model.generate("I", max_new_tokens=2)[0].error is None
    with pytest.raises(InputError, match="in bfloat16, .* Drop --preset paper"):
        model.generate("I", preset="paper")


@pytest.mark.parametrize("kind", CPUS)
@pytest.mark.parametrize("family", ["dream", "llada"])
def test_a_laptop_runs_every_task_in_int8_and_refuses_paper(machine, halved, caplog, kind, family):
    machine(kind, 16, DREAM)
    model = dlmsteer.load(halved(family), device="cpu")
    assert "runs in int8 by default here, in about 8.8 GB" in caplog.text
    assert not {"module", "int8", "packed"} & vars(model._backbone).keys()  # `load` has made no copy
    steer = dlmsteer.fit_activations({"good": ["It is great."], "bad": ["It is awful."]}, model)["good"]
    results = [*model.generate("I", steer=steer, max_new_tokens=3), *model.infill("It was ___{2}.")]
    assert [result.error for result in results] == [None, None]
    assert {"module", "int8", "packed"} & vars(model._backbone).keys() == {"int8"}
    assert not model.settings(dlmsteer.options.GenerateOptions()).cache
    for exact in ({"preset": "paper"}, {"int8": False}):
        with pytest.raises(InputError, match="needs about 16.4 GB .* Drop --preset paper or --no-int8"):
            model.generate("I", **exact)


@pytest.mark.parametrize("family", ["dream", "llada", "modernbert", "roberta", "chat"])
def test_sixteen_bits_with_float32_arithmetic_are_exact_and_copy_no_matrix(machine, halved, family):
    folder = halved(family)
    exact = dlmsteer.load(folder, device="cpu", dtype="float32")
    machine("arm", 64, DREAM)
    model = dlmsteer.load(folder, device="cpu")
    torch.testing.assert_close(model._backbone.predict(QUERIES), exact._backbone.predict(QUERIES), atol=1e-4, rtol=0)
    options = {"preset": "paper", "max_new_tokens": 4}
    assert model.generate("I", **options)[0].text == exact.generate("I", **options)[0].text
    copied = [name for name, weight in model._backbone.module.named_parameters() if weight.dim() == 2]
    assert all("position" in name or "token_type" in name for name in copied)


def test_int8_is_the_same_on_a_cpu_without_the_kernels(machine, halved):
    folder = halved("dream")
    logits = []
    for kind in ("avx2", "arm"):
        machine(kind, 16, DREAM)
        backbone = dlmsteer.load(folder, device="cpu")._backbone.prepared()
        assert backbone.is_packed
        assert backbone.module.get_input_embeddings().table.dtype == torch.bfloat16
        logits.append(backbone.predict(QUERIES))
    assert torch.equal(*logits)


@pytest.mark.parametrize(
    ("size", "flags", "remedy"), [(8, [], "Close other programs"), (16, ["--dtype", "float32"], "Drop --dtype")]
)
def test_what_cannot_fit_is_refused_before_any_weight_loads(machine, checkpoint, monkeypatch, cli, size, flags, remedy):
    machine("avx2", size, DREAM)
    monkeypatch.setattr(loading, "_load", None)
    status, out, err = cli("generate", "I", "--model", checkpoint("dream"), "--device", "cpu", *flags)
    assert (status, out, remedy in err, err.count("\n")) == (2, "", True, 1)


def test_the_user_can_state_the_memory(machine, monkeypatch):
    device = machine("bfloat16", 8)
    monkeypatch.setenv("DLMSTEER_MEMORY_GB", "17")
    assert plan(DREAM, device).default.kind == "stock"
    for wrong in ("16GB", "0", "nan"):
        monkeypatch.setenv("DLMSTEER_MEMORY_GB", wrong)
        with pytest.raises(InputError, match="must be a number of gigabytes"):
            plan(DREAM, device)


@pytest.mark.parametrize(
    ("listed", "mount", "limit", "usage", "prefix", "unlimited"),
    [
        ("0::/pod/job", "", "memory.max", "memory.current", "", "max"),
        ("4:memory:/pod/job\n0::/", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63),
    ],
    ids=["v2", "v1"],
)
@pytest.mark.parametrize("limited", ["pod/job", "pod", ""])
def test_a_containers_limit_counts_and_its_page_cache_does_not(
    write, tmp_path, listed, mount, limit, usage, prefix, unlimited, limited
):
    assert memory.host_memory(tmp_path)[1] > 10**6
    write("proc/self/cgroup", listed)
    for group in ("pod/job", "pod", ""):
        folder = f"sys/fs/cgroup/{mount}/{group}"
        write(f"{folder}/{limit}", f"{9000 if group == limited else unlimited}\n")
        write(f"{folder}/{usage}", "5000\n")
        write(f"{folder}/memory.stat", f"anon 2000\n{prefix}active_file 1000\n{prefix}inactive_file 2000\n")
    assert memory.host_memory(tmp_path)[1] == 7000


def test_headers_are_read_on_disk_or_else_on_the_hub(halved, tmp_path, monkeypatch):
    folder = halved("dream")
    module = transformers.Qwen2ForCausalLM.from_pretrained(folder)
    module.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    weights = count_weights(str(folder), folder)
    assert (weights.total, weights.is_half) == (module.num_parameters(), True)
    assert weights.tables == 2 * module.lm_head.weight.numel()
    assert count_weights("some/name", tmp_path / "shards") == weights

    max((tmp_path / "shards").glob("*.safetensors")).unlink()  # as when a download was cut off
    on_hub = {"some/name": huggingface_hub.get_local_safetensors_metadata(folder)}
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", on_hub.__getitem__)
    assert count_weights("some/name", tmp_path / "shards") == weights
    assert count_weights("other/name", tmp_path / "shards") is None


def test_headers_that_only_the_download_gives_still_count(machine, halved, monkeypatch):
    machine("avx2", 16)
    answers = iter([None, DREAM])
    monkeypatch.setattr(loading, "count_weights", lambda *_: next(answers))
    assert dlmsteer.load(halved("dream"), device="cpu")._backbone.needs_int8


def test_a_conversion_maps_one_part_at_a_time_and_threads_share_it(machine, halved, monkeypatch):
    machine("avx2", 16, DREAM)
    monkeypatch.setattr("dlmsteer.models.backbone._PACKED_WEIGHTS", (0, 1e9))
    monkeypatch.setattr(fused, "_STAGE_BYTES", 1)
    backbone = dlmsteer.load(halved("dream"), device="cpu")._backbone
    replace, sources, stages = fused._replace, [], []

    def watched(module, source, names, packers):
        stages.append((len(names), sum(earlier() is not None for earlier in sources[1:])))
        sources.append(weakref.ref(source.lm_head.weight))
        replace(module, source, names, packers)

    monkeypatch.setattr(fused, "_replace", watched)
    threads = [threading.Thread(target=backbone.prepared) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert stages == [(1, 0)] * (len(backbone.layers) + 1)


def test_only_slow_work_reports_its_progress(machine, halved, monkeypatch, caplog, cli):
    machine("avx2", 16, DREAM)
    command = ["generate", "I", "--model", halved("dream"), "--min-new-tokens", 3, "--max-new-tokens", 3]
    reports = ["in int8: 1 of 3 parts", "pass of the model: 1 of 2 layers"]
    for seconds_a_step in (0, 11):
        monkeypatch.setattr("dlmsteer.progress.monotonic", itertools.count(step=seconds_a_step).__next__)
        assert cli(*command, "--device", "cpu").status == 0
        assert [report in caplog.text for report in reports] == [seconds_a_step > 0] * 2


def test_a_very_large_model_is_laid_out_from_its_first_task_with_small_passes(checkpoint, monkeypatch):
    asked = set()
    int8 = linear.int8
    monkeypatch.setattr(linear, "int8", lambda *weights, **how: asked.add(how["lays_out"]) or int8(*weights, **how))
    monkeypatch.setattr("dlmsteer.models.backbone.VERY_LARGE", 0)
    model = dlmsteer.load(checkpoint("llada"), device="cpu")
    for preset, conversions in [("default", {False}), ("fast", {True}), ("default", set()), ("fast", set())]:
        asked.clear()
        [result] = model.generate("I", preset=preset, int8=True, max_new_tokens=4)
        assert (result.error, asked) == (None, conversions)
