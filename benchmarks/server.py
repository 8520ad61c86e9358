"""Throughput and robustness of a server on loopback: python -m benchmarks.server [options of dlmsteer serve]"""

import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from benchmarks.speed import PROMPTS

CLIENTS, TOKENS = 16, 32
STEERS = [["sentiment=positive"], ["sentiment=negative@0.3"], ["reading-level=elementary"], []]
INVALID = [
    {"max_tokens": 0},
    {"max_tokens": 10**9},
    {"prompt": None},
    {"prompt": "word " * 9000},
    {"prompt": "x" * 300_000},
    {"steer": ["toxicity=toxic"]},
    {"steer": ["no/such/file=a"]},
    {"steer": "sentiment"},
    {"logit_bias": {"-5": 1}},
    {"n": 99},
]


def ask(client, bodies, clients):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda body: client.post("/v1/completions", json=body), bodies))


def rate(client, clients):
    bodies = [{"prompt": PROMPTS[i], "max_tokens": TOKENS, "steer": STEERS[i % 4]} for i in range(2 * clients)]
    start = time.perf_counter()
    replies = ask(client, bodies, clients)
    return sum(reply.json()["usage"]["completion_tokens"] for reply in replies) / (time.perf_counter() - start)


def mixed(rng):
    valid = {"prompt": rng.choice(PROMPTS)[:20], "max_tokens": rng.randint(1, 3), "steer": rng.choice(STEERS)}
    return valid | (rng.choice(INVALID) if rng.random() < 0.5 else {"stream": rng.random() < 0.5})


def main():
    command = [sys.executable, "-m", "dlmsteer", "serve", "--port=0", "--no-playground", *sys.argv[1:]]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            client, process, rng = (
                httpx.Client(base_url=address, timeout=600),
                psutil.Process(server.pid),
                random.Random(0),
            )
            ask(client, [{"prompt": "Warm up", "max_tokens": 4}], 1)
            one = rate(client, 1)
            print(f"1 client: {one:.1f} tokens/s, memory {process.memory_info().rss / 1e9:.2f} GB", flush=True)
            many = rate(client, CLIENTS)
            print(f"{CLIENTS} clients: {many:.1f} tokens/s, {many / one:.1f}× as many", flush=True)
            statuses = Counter()
            for _ in range(5):
                statuses.update(reply.status_code for reply in ask(client, [mixed(rng) for _ in range(100)], CLIENTS))
                print(f"statuses {dict(statuses)}, memory {process.memory_info().rss / 1e9:.3f} GB", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
