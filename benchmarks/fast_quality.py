"""What `fast` costs in quality: python -m benchmarks.fast_quality FOLDER

Each preset writes 24 tokens after 30 openings that nothing was tuned on, four times for each sentiment. It resumes.
"""

import argparse
from pathlib import Path

import dlmsteer
from benchmarks.chat import JUDGE
from benchmarks.generation import SENTIMENTS
from benchmarks.rewrite_jobs import TEXTS
from dlmsteer.evaluation.formatting import figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    model, openings = dlmsteer.load(), (TEXTS / "openings.txt").read_text(encoding="utf-8").splitlines()
    targets = {"steer": lambda _, sample: SENTIMENTS[sample % 2], "samples": 8}
    for preset in ("fast", "default"):
        model.generate(openings, preset=preset, max_new_tokens=24, output=folder / f"{preset}.jsonl", **targets)
        report = dlmsteer.evaluate(folder / f"{preset}.jsonl", judge=JUDGE)
        print(preset, *(f"{key} {figure(report, key)};" for key in ("accuracy", "perplexity", "dist_2")), flush=True)


if __name__ == "__main__":
    main()
