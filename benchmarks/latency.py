"""How long a short request waits behind a long one: python -m benchmarks.latency [--model NAME]"""

import argparse
import threading
import time
from statistics import median

import dlmsteer

PROMPT = "After weeks of rain the council said that"
REVIEW = "The soup was terrible and the waiter was rude. We waited an hour for a dirty table. "


def short_request(model):
    start = time.perf_counter()
    model.generate(PROMPT, steer="sentiment=positive", max_new_tokens=8)
    return time.perf_counter() - start


def behind(model, stream):
    """Time a short request that arrives while `stream` is being read."""
    reader = threading.Thread(target=list, args=[stream])
    reader.start()
    time.sleep(1)
    seconds = short_request(model)
    assert reader.is_alive(), "the long request ended first"
    stream.close()
    reader.join()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="answerdotai/ModernBERT-base")
    model = dlmsteer.load(parser.parse_args().model, device="cpu")
    model.rewrite(REVIEW, steer="sentiment=positive", mode="edit")  # warm up
    alone = median(short_request(model) for _ in range(5))
    print(f"8 tokens alone: {alone:.2f} s")
    document = "".join(f"On day {day}: {REVIEW}" for day in range(99))[:5000]
    for name, make in {
        "300 tokens": lambda: model.stream(PROMPT, max_new_tokens=300),
        "a rewrite of 5,000 characters": lambda: model.stream(
            document, task="rewrite", steer="sentiment=positive", mode="edit"
        ),
    }.items():
        seconds = median(behind(model, make()) for _ in range(3))
        print(f"behind {name}: {seconds:.2f} s, {seconds / alone:.1f}× as long", flush=True)


if __name__ == "__main__":
    main()
