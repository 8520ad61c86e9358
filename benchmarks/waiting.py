"""Where people wait: python -m benchmarks.waiting {start,sentence,table} [CORPORA]

`start` times a warm command for one token against the bare import of its model's class. `sentence` times a rewrite of
one sentence, with its style new to the cache and then warm. Both give peak memory too, on Linux. `table` times
60 checked rewrites against one greedy draft of each in stock transformers, with both sides' models loaded.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

IMPORT = ["-c", "from transformers import ModernBertForMaskedLM"]
ONE_TOKEN = ["-m", "dlmsteer", "generate", "The hotel", "--steer", "sentiment=positive", "--max-new-tokens", "1"]
CURT = ["Fix the printer.", "That coupon expired on 3 May, so stop asking."]
TABLE_JOBS, TABLE_ROWS = ("soften", "simplify", "clean"), 20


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


def table(corpora):
    # A child's peak memory starts from its parent's, so the other actions must not import these.
    from benchmarks.clock import seconds
    from benchmarks.rewrite_jobs import sources
    from benchmarks.stock_drafts import StockDrafter
    from benchmarks.workbench import Workbench

    bench, stock, times = Workbench(), StockDrafter(), []
    for job in TABLE_JOBS:
        *rows, spare = sources(job, corpora)[: TABLE_ROWS + 1]
        texts, styles = [row.text for row in rows], bench.work(spare.text, spare.steer).target.styles
        rewrite = partial(bench.model.rewrite, steer=spare.steer)
        rewrite(spare.text)  # warm up
        times.append([seconds(rewrite, texts), *(seconds(stock, styles, texts, shown) for shown in (True, False))])
        print("{}: ours {:.0f} s. Stock: {:.0f} s, or {:.0f} s with no examples".format(job, *times[-1]), flush=True)
    ours, same, bare = map(sum, zip(*times, strict=True))
    print(f"ours takes {ours:.0f} s: {ours / same:.2f}× the time of the same drafts, {ours / bare:.2f}× of bare ones")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["start", "sentence", "table"])
    parser.add_argument("corpora", type=Path, nargs="?", help="for table")
    options = parser.parse_args()
    {"start": start, "sentence": sentence, "table": partial(table, options.corpora)}[options.action]()
