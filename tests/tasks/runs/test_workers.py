import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import psutil
import pytest

from dlmsteer.errors import InputError
from dlmsteer.tasks.runs.workers import Workers, connected


@pytest.mark.slow
def test_two_ray_workers_give_one_processs_rows_though_one_is_killed(cli, write, checkpoint, mood):
    mood.save("mood.safetensors")
    write("in.csv", "id,text\n" + "".join(f"{number},The food {'was ' * (number % 5)}\n" for number in range(24)))
    options = ["--input", "in.csv", "--model", checkpoint(), "--dtype", "float32", "--steer", "mood.safetensors=good"]
    options += ["--max-new-tokens", 48, "--batch-size", 1]
    assert cli("generate", *options, "-o", "one.jsonl").status == 0

    command = [sys.executable, "-m", "dlmsteer", "generate", *map(str, options), "-o", "ray.jsonl", "--workers", "2"]
    journal = Path("ray.jsonl.journal")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        while driver.poll() is None and not (journal.exists() and len(journal.read_bytes().splitlines()) > 1):
            time.sleep(0.02)
        assert driver.poll() is None, driver.stderr.read()
        family = psutil.Process(driver.pid).children(recursive=True)
        workers = [each for each in family if each.status() != "zombie" and "_Worker" in " ".join(each.cmdline())]
        assert not any("dashboard.py" in " ".join(each.cmdline()) for each in family if each.status() != "zombie")
        max(workers, key=lambda each: ".submit" in " ".join(each.cmdline())).kill()
        finished = len(journal.read_bytes().splitlines()) - 1
        assert driver.communicate(timeout=300) and driver.returncode == 0
    assert finished < 24
    assert Path("ray.jsonl").read_bytes() == Path("one.jsonl").read_bytes()
    assert sorted(json.loads(line)["index"] for line in journal.read_bytes().splitlines()[1:]) == list(range(24))


def test_workers_need_a_file(cli):
    assert "rows of --input" in cli("generate", "Hi", "--workers", 2).err
    assert "with --workers" in cli("generate", "Hi", "--ray-address", "auto").err


@pytest.fixture(scope="module")
def own_ray():
    """A program's own Ray, on loopback. Like a Mac's, it counts one GPU that is no CUDA card."""
    with patch.dict("os.environ", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
        import ray

        with patch("ray._private.node.Node.start_api_server"):
            ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False)
        yield ray
        ray.shutdown()


def test_a_running_ray_is_used_and_left_running(own_ray):
    kept = own_ray.put("mine")
    for address in (None, "auto", own_ray.get_runtime_context().gcs_address):
        with connected(address, 2):
            assert own_ray.cluster_resources()["GPU"] == 1
    with pytest.raises(InputError, match="already connected"), connected("local", 2):
        pass
    assert own_ray.get(kept) == "mine"


def test_workers_share_apples_gpu_but_not_a_card(own_ray, monkeypatch):
    monkeypatch.setattr(own_ray, "remote", Mock())
    monkeypatch.setattr(own_ray, "get", lambda _: {"task": "continue"})
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: SimpleNamespace(type="mps"))
    assert Workers(Mock(), 2, use_gpus=True)._resources == {"num_gpus": 0, "num_cpus": 1}
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: SimpleNamespace(type="cuda"))
    with pytest.raises(InputError, match="room for 1 workers, one a GPU"):
        Workers(Mock(), 2, use_gpus=True)


def test_the_last_of_two_runs_stops_the_ray_that_the_first_started(own_ray, monkeypatch):
    ray = Mock()
    ray.is_initialized = lambda: ray.init.called
    for name in ("init", "shutdown", "is_initialized", "get_runtime_context"):
        monkeypatch.setattr(f"ray.{name}", getattr(ray, name))
    with ExitStack() as second:
        with connected(None, 1):
            second.enter_context(connected(None, 1))
        assert not ray.shutdown.called
    assert (ray.init.call_count, ray.shutdown.call_count) == (1, 1)
