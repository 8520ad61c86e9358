"""Where people wait: python -m benchmarks.waiting {start,sentence}

`start` times a warm command for one token against the bare import of its model's class. `sentence` times a rewrite of
one sentence, with its style new to the cache and then warm. Both give peak memory too, on Linux.
"""

import argparse
import os
import subprocess
import sys
import time
from statistics import median_low
from typing import NamedTuple

IMPORT = ["-c", "from transformers import ModernBertForMaskedLM"]
ONE_TOKEN = ["-m", "dlmsteer", "generate", "The hotel", "--steer", "sentiment=positive", "--max-new-tokens", "1"]
CURT = ["Fix the printer.", "That coupon expired on 3 May, so stop asking."]


class Cost(NamedTuple):
    seconds: float
    gigabytes: float

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def cost(arguments):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: python {' '.join(arguments)}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1e6)


def start(times=3):
    cost(ONE_TOKEN)  # fills the cache
    pairs = [(cost(IMPORT), cost(ONE_TOKEN)) for _ in range(times)]
    bare, ours = map(median_low, zip(*pairs, strict=True))
    print(f"the import: {bare}. One token: {ours}, {ours.seconds / bare.seconds:.2f}×")


def sentence():
    for name, text in zip(("first", "warm"), CURT, strict=True):
        print(f"{name}: {cost(['-m', 'dlmsteer', 'rewrite', text, '--steer', 'politeness=polite'])}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    actions = {"start": start, "sentence": sentence}
    parser.add_argument("action", choices=actions)
    actions[parser.parse_args().action]()
