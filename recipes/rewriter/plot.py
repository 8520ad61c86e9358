"""Plot usable drafts against examples seen, from rounds.csv: python recipes/rewriter/plot.py FIGURE"""

import sys
from pathlib import Path

import polars
from matplotlib.figure import Figure

MEASURES = {"usable": "Usable", "meaning": "Facts kept", "style": "In the style"}


def main() -> None:
    rounds = polars.read_csv(Path(__file__).with_name("rounds.csv"))
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for column, label in MEASURES.items():
        width = 2.5 if column == "usable" else 1
        axes.plot(rounds["examples"], rounds[column], marker="o", linewidth=width, label=label)
    axes.set(xlabel="Examples seen, at the end of each round", ylabel="Share of 120 tuning rows (%)", ylim=(40, 100))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(sys.argv[1], dpi=130, metadata={"Software": "dlmsteer"})


if __name__ == "__main__":
    main()
