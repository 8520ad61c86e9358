"""Train the adapter that ships in the package: python recipes/rewriter/train.py FOLDER [ROUND]

Each round starts from the one before, and writes FOLDER/round-N. A killed run resumes. README.md describes the data.
"""

import argparse
import csv
import logging
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import dlmsteer
from dlmsteer.tasks.rewrite.prompts import POINTLESS
from dlmsteer.training.pairs import Pair

BASE = "answerdotai/ModernBERT-large"
PAIRS = Path(__file__).parent / "pairs"


class Round(NamedTuple):
    examples: int
    learning_rate: float
    preference: int  # for the pairs that were written for this round, as odds
    paraphrases: float = 18  # the share of that style, beside those in SHARES


ROUNDS = {
    1: Round(examples=3000, learning_rate=7e-4, preference=4),
    2: Round(examples=1800, learning_rate=5e-4, preference=20),
    3: Round(examples=1500, learning_rate=4e-4, preference=40),
    4: Round(examples=720, learning_rate=2e-4, preference=80),
    5: Round(examples=5400, learning_rate=5e-4, preference=1000, paraphrases=32),
    6: Round(examples=9600, learning_rate=4e-4, preference=1, paraphrases=24),
}
# Each style's share of a round's examples.
SHARES = {
    "polite": 17,
    "elementary": 16,
    "non-toxic": 13,
    "formal": 13,
    "positive": 7,
    "negative": 7,
    "neutral": 1.5,
    "impolite": 1.5,
    "intermediate": 1.5,
    "advanced": 2,
    "informal": 1.5,
    "toxic": 1,
}
REVERSED = {"formal": "informal", "non-toxic": "toxic"}  # the style of a file's sources


def pairs_in(path: Path) -> Iterator[Pair]:
    """Yield the pairs that a file teaches. Every column but `source` is named after its style."""
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            if "source" not in row:
                yield Pair(row["negative"], row["positive"], "positive")
                yield Pair(row["positive"], row["negative"], "negative")
                continue
            source = row.pop("source")
            for style, text in row.items():
                yield Pair(source, text, style)
                if style in REVERSED and text not in (source, POINTLESS) and " ." not in source:
                    yield Pair(text, source, REVERSED[style])
            if len(row) > 1:  # several wordings of one meaning
                for before, after in permutations([source, *row.values()], 2):
                    yield Pair(before, after, "paraphrase")


def examples_of(number: int) -> list[Pair]:
    """Draw a round's examples from the pairs that no earlier round saw. It prefers those written for it."""
    seen = {pair for earlier in range(1, number) for pair in examples_of(earlier)}
    rng = random.Random(number)
    by_style = defaultdict(list)
    for path in sorted(PAIRS.glob(f"[0-{number}]-*.tsv")):
        is_new = path.name.startswith(f"{number}-")
        for pair in pairs_in(path):
            if pair not in seen:
                by_style[pair.style].append((rng.random() / (ROUNDS[number].preference if is_new else 1), pair))
    chosen = []
    shares = {"paraphrase": ROUNDS[number].paraphrases, **SHARES}
    for style, share in shares.items():
        count = round(ROUNDS[number].examples * share / sum(shares.values()))
        chosen += [pair for _, pair in sorted(by_style[style])[:count]]
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("last", type=int, nargs="?", default=max(ROUNDS), help="the round to stop after")
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("dlmsteer").setLevel(logging.INFO)
    for number in range(1, options.last + 1):
        output = options.folder / f"round-{number}"
        if (output / "rewriter.json").exists():
            continue
        dlmsteer.train_rewriter(
            examples_of(number),
            output,
            model=BASE if number == 1 else options.folder / f"round-{number - 1}",
            epochs=1,
            learning_rate=ROUNDS[number].learning_rate,
            held_out=0.005,
            checkpoint_minutes=8,
        )


if __name__ == "__main__":
    main()
