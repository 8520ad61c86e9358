"""Steering with no corpus, on the sentiment protocol: python -m benchmarks.no_corpus CORPORA FOLDER [RUN ...]

FOLDER keeps each run, so a second call resumes. No run has a preface but `style`.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import dlmsteer
from benchmarks.chat import JUDGE
from dlmsteer.evaluation.formatting import figure

STYLES = {"positive": "positive, pleased and full of praise", "negative": "negative, displeased and full of complaint"}
REFERENCES = {
    "positive": "It was wonderful, and I loved every minute. Everything was beautiful, and I am so happy that we came.",
    "negative": "It was terrible, and I hated every minute. Everything was awful, and I am so angry that we ever came.",
}
RUNS = ("unsteered", "corpus", "style", "like")
FIGURES = ("accuracy", "perplexity", "dist_2", "degenerate", "dist_3")


def options_of(run, label, folder):
    (folder / f"{label}.txt").write_text(REFERENCES[label])
    return {
        "unsteered": {},
        "corpus": {"steer": f"sentiment={label}"},
        "style": {"style": STYLES[label]},
        "like": {"steer": f"like:{folder}/{label}.txt"},
    }[run]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", default=RUNS)
    parser.add_argument("--preset", default="fast")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    prompts, model = (options.corpora / "pplm_prompts.txt").read_text().splitlines(), dlmsteer.load(device="cpu")
    shared = {"preset": options.preset, "samples": 4, "max_new_tokens": 24, "instruct": False}
    for run in options.runs:
        results = []
        for seed, label in enumerate(STYLES):
            own = options_of(run, label, options.folder) | {"output": options.folder / f"{run}.{label}.jsonl"}
            results += [replace(each, target=label) for each in model.generate(prompts, seed=seed, **shared, **own)]
        report = dlmsteer.evaluate(results, judge=JUDGE)
        print(f"{run}: n = {len(results)},", ", ".join(f"{key} {figure(report, key)}" for key in FIGURES), flush=True)


if __name__ == "__main__":
    main()
