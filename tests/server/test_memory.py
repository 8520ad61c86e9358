"""Native libraries read their limits once, so each case needs a process of its own."""

import os
import platform
import subprocess
import sys

import pytest

from dlmsteer.models.kernels.linear import cpu_can_pack

pytestmark = pytest.mark.slow

NEW_SHAPES = """
import dlmsteer, psutil, torch
from dlmsteer.models.kernels.linear import exact

multiply, resident = exact(torch.randn(64, 64)), []
for tokens in range(1, 1001):
    multiply(torch.ones(tokens, 64))
    resident.append(psutil.Process().memory_info().rss)
print((resident[-1] - resident[299]) / 1e6)
"""

THREADS = """
import ctypes, sys, threading
from dlmsteer.cli.main import main

try:
    main(["serve", "--api-key="])
except SystemExit:
    together = threading.Barrier(6)
    threads = [threading.Thread(target=lambda: (bytes(9999), together.wait())) for _ in range(6)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    ctypes.CDLL(None).malloc_stats()
"""

STEPS = """
import dlmsteer, resource, sys, torch

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [torch.ones(2**22) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

dlmsteer.load(sys.argv[1], device="cpu")
print(*(faults() for _ in range(6)))
"""


def run(program, *arguments):
    env = {name: value for name, value in os.environ.items() if not name.endswith(("CACHE_CAPACITY", "ARENA_MAX"))}
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True)


@pytest.mark.skipif(not cpu_can_pack(), reason="oneDNN is not in use")
def test_ever_new_shapes_take_no_more_memory():
    assert float(run(NEW_SHAPES).stdout) < 20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators have no such arenas")
def test_a_servers_threads_share_one_heap():
    assert run(THREADS).stderr.count("Arena ") == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is tuned")
def test_a_step_reuses_the_memory_of_the_last(checkpoint):
    first, *_, last = map(int, run(STEPS, checkpoint()).stdout.split())
    assert last < first / 4
