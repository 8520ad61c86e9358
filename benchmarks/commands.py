"""Measure the time and memory of whole commands, and of a server on loopback. Peak memory needs Linux."""

# A child's peak memory starts from its parent's, so this module must not import torch as it loads.

import http.client
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import psutil
import typer

import dlmsteer
from benchmarks.common import PROMPT, Row, new_app

app = new_app(__doc__)

PASS_ON_OPTIONS = {"allow_extra_args": True, "ignore_unknown_options": True}
MOST_GROWTH = 0.05  # what the last half of a soak's requests may add to the server's memory
MEMORY_READINGS = 10
LARGEST_BURST = 64
DROPPED_STREAMS = 0.25


class Cost(NamedTuple):
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def cost_of_python(*arguments: str) -> Cost:
    """Run Python in a new process, and return its time and peak memory."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: python {' '.join(arguments)}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9)


cost_of_dlmsteer = partial(cost_of_python, "-m", "dlmsteer")


@app.command()
def generate() -> None:
    """Compare a warm command for one token with the bare import of its model's class."""
    one_token = ["generate", "The hotel", "--steer", "sentiment=positive", "--max-new-tokens", "1"]
    cost_of_dlmsteer(*one_token)  # fills the disk cache
    imports = []
    commands = []
    for _ in range(3):
        imports.append(cost_of_python("-c", "from transformers import ModernBertForMaskedLM"))
        commands.append(cost_of_dlmsteer(*one_token))
    bare = median_low(imports)
    ours = median_low(commands)
    print(f"the import: {bare}. One token: {ours}, {ours.seconds / bare.seconds:.2f}×")


@app.command()
def rewrite() -> None:
    """Rewrite a short sentence and a longer one. The first run also fills the disk cache."""
    for text in ("Fix the printer.", "That coupon expired on 3 May, so stop asking."):
        print(f"{text} {cost_of_dlmsteer('rewrite', text, '--steer', 'politeness=polite')}", flush=True)


@app.command()
def fit(corpus: Path) -> None:
    """Fit 1, 3 and 10 copies of a corpus that has a header and a row on each line."""
    header, *rows = corpus.read_text(encoding="utf-8").splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        enlarged = Path(folder, corpus.name)
        for copies in (1, 3, 10):
            enlarged.write_text(header + "".join(rows) * copies, encoding="utf-8")
            cost = cost_of_dlmsteer("fit", str(enlarged), "-o", f"{folder}/table.safetensors")
            print(f"{copies * len(rows):>9,} rows: {cost}", flush=True)


# A server


class Server(NamedTuple):
    process: psutil.Process
    port: int


class Request(NamedTuple):
    route: str
    body: Row
    leaves_early: bool = False  # whether the client hangs up after the first line of the answer


@contextmanager
def serving(options: list[str]) -> Iterator[Server]:
    """Run `dlmsteer serve` on a free port, with no helper models."""
    fixed = ["--port=0", "--no-playground", "--drafter=none", "--verifier=none"]
    command = [sys.executable, "-m", "dlmsteer", "serve", *fixed, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = announced_port(process.stderr)
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield Server(psutil.Process(process.pid), port)
        finally:
            process.terminate()


def announced_port(log: Iterator[str]) -> int:
    for line in log:
        address = re.search(r"http://127\.0\.0\.1:(\d+)", line)
        if address:
            return int(address[1])
        sys.stderr.write(line)
    sys.exit("The server did not start.")


def send(server: Server, request: Request) -> tuple[int, bytes]:
    """Return the status and the body of the answer."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", f"/v1/{request.route}", json.dumps(request.body), headers)
        with connection.getresponse() as reply:
            return reply.status, reply.readline() if request.leaves_early else reply.read()


@app.command(context_settings=PASS_ON_OPTIONS)
def throughput(context: typer.Context, clients: int = 16) -> None:
    """Compare the tokens a second of one client and of many. Other options go to `dlmsteer serve`."""
    with serving(context.args) as server:
        send(server, Request("completions", {"prompt": "Warm up", "max_tokens": 4}))
        one = tokens_per_second(server, 1)
        print(f"1 client: {one:.1f} tokens/s", flush=True)
        many = tokens_per_second(server, clients)
        print(f"{clients} clients: {many:.1f} tokens/s, {many / one:.1f}× as many")


def tokens_per_second(server: Server, clients: int) -> float:
    """Send two requests for each client. They differ in prompt and steering, as real ones would."""
    steers = [["sentiment=positive"], ["sentiment=negative@0.3"], ["reading-level=elementary"], []]
    requests = []
    for number in range(2 * clients):
        body = {"prompt": f"Day {number}. {PROMPT}", "max_tokens": 32, "steer": steers[number % len(steers)]}
        requests.append(Request("completions", body))
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(partial(send, server), requests))
    elapsed = time.perf_counter() - started
    return sum(json.loads(answer)["usage"]["completion_tokens"] for _, answer in replies) / elapsed


@app.command(context_settings=PASS_ON_OPTIONS)
def soak(context: typer.Context, requests: int = 10_000) -> None:
    """Check that a server's memory levels off. Other options go to `dlmsteer serve`.

    Bursts of completions, chats and rewrites of varied lengths go to a small random model. Some are streamed, and some
    clients leave early. The exit status is 1 if a request fails or the memory still grows.
    """
    from tests import tiny

    texts = {"good": tiny.GOOD, "bad": tiny.BAD}
    with tempfile.TemporaryDirectory() as folder:
        options = save_small_model(Path(folder), texts)
        with serving([*options, *context.args]) as server:
            megabytes, outcomes = send_bursts(server, requests, texts["bad"] + texts["good"])
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:8,} {outcome}")
    growth = megabytes[-1] / megabytes[MEMORY_READINGS // 2 - 1] - 1
    print(f"The last half added {growth:.1%}. The target is under {MOST_GROWTH:.0%}.")
    if growth >= MOST_GROWTH or any(outcome.startswith("failed") for outcome in outcomes):
        sys.exit(1)


def save_small_model(folder: Path, texts: dict[str, list[str]]) -> list[str]:
    """Save a quick model and the attribute `mood`, and return the options that serve them.

    Its layers must run through oneDNN, as a real model's do on a CPU, and only a model of 20 million weights is packed
    for that. A large table of token types adds the weights, and takes no time.
    """
    import transformers

    from tests import tiny

    tokenizer = tiny.tokenizer(chat=True)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "max_position_embeddings": 512}
    config = transformers.RobertaConfig(**tiny.shape(tokenizer) | sizes, type_vocab_size=160_000)
    tiny.randomised(transformers.RobertaForMaskedLM(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    mood = dlmsteer.fit({label: examples * 20 for label, examples in texts.items()}, dlmsteer.load(folder, lazy=True))
    mood.save(folder / "mood.safetensors")
    return [f"--model={folder}", f"--attribute=mood={folder / 'mood.safetensors'}", "--dtype=float32", "--device=cpu"]


def send_bursts(server: Server, total: int, texts: list[str]) -> tuple[list[float], Counter[str]]:
    """Return the server's resident memory after each tenth of the requests, and a count of how they ended."""
    rng = random.Random(0)
    megabytes = []
    outcomes: Counter[str] = Counter()
    print("requests  resident MB")
    with ThreadPoolExecutor(LARGEST_BURST) as pool:
        for reading in range(1, MEMORY_READINGS + 1):
            due = total * reading // MEMORY_READINGS
            while outcomes.total() < due:
                size = min(due - outcomes.total(), rng.randint(1, LARGEST_BURST))
                burst = [random_request(rng, texts) for _ in range(size)]
                outcomes.update(pool.map(partial(outcome_of, server), burst))
            megabytes.append(server.process.memory_info().rss / 1e6)
            print(f"{outcomes.total():8,} {megabytes[-1]:12,.0f}", flush=True)
    return megabytes, outcomes


def random_request(rng: random.Random, texts: list[str]) -> Request:
    [route] = rng.choices(["completions", "chat/completions", "rewrite"], [60, 38, 2])
    if route == "rewrite":
        return Request(route, {"text": rng.choice(texts), "steer": ["mood=good"], "seed": 0})
    length = min(100, 1 + int(rng.expovariate(1 / 12)))
    prompt = " ".join(rng.choices(" ".join(texts).split(), k=length))
    body: Row = {"prompt": prompt} if route == "completions" else {"messages": [{"role": "user", "content": prompt}]}
    body["stream"] = rng.random() < 0.6
    leaves_early = body["stream"] and rng.random() < DROPPED_STREAMS
    body["steer"] = rng.choice([[], ["mood=good"], [f"mood=bad@{rng.random():.2f}"]])
    body["max_tokens"] = rng.randint(8, 64) if leaves_early else rng.randint(1, 3)
    body["seed"] = rng.getrandbits(32)
    return Request(route, body, leaves_early)


def outcome_of(server: Server, request: Request) -> str:
    """Send a request, and say how it ended."""
    status, answer = send(server, request)
    if status != 200 or b'{"error"' in answer:
        return f"failed with {answer[:200]!r}"
    if request.leaves_early:
        return f"{request.route} dropped"
    return f"{request.route} {'streamed' if request.body.get('stream') else 'whole'}"
