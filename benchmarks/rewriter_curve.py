"""Plot usable rows against examples seen: python -m benchmarks.rewriter_curve FOLDER FIGURE

FOLDER has the blind reading of `benchmarks.rewriter roundN --tune`, for each round N of the recipe.
"""

import argparse
from itertools import accumulate
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from benchmarks.blind import labels, outputs
from benchmarks.rewriter import JOBS
from recipes.rewriter.train import ROUNDS, examples_of

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("figure", type=Path)
    options = parser.parse_args()
    known = labels(options.folder)
    rows = [(system, job, known[key]["usable"]) for system, job, key, _ in outputs(options.folder)]
    seen = list(accumulate(len(examples_of(number)) for number in ROUNDS))

    def usable(number, jobs):
        return 100 * mean(is_usable for system, job, is_usable in rows if system == f"round{number}" and job in jobs)

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for job in JOBS:
        axes.plot(seen, [usable(number, [job]) for number in ROUNDS], marker=".", linewidth=1, alpha=0.7, label=job)
    axes.plot(seen, [usable(number, JOBS) for number in ROUNDS], marker="o", linewidth=2.5, color="black", label="all")
    axes.set(xlabel="Examples seen, at the end of each round", ylabel="Usable (%)", ylim=(0, 100))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(options.figure, dpi=130, metadata={"Software": "dlmsteer"})
