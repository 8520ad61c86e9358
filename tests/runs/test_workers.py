import json
import subprocess
import sys
import time
from pathlib import Path

import psutil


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
