"""Plot the usable share against cost: python -m benchmarks.usable_plot FIGURE.png NAME=SECONDS,USABLE,READ ...

The seconds come from `benchmarks.generation speed`, and the two counts from a blind reading.
"""

import sys

from matplotlib.figure import Figure
from scipy.stats import binomtest


def main() -> None:
    path, *points = sys.argv[1:]
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    for point in points:
        name, numbers = point.split("=")
        seconds, usable, read = map(float, numbers.split(","))
        low, high = binomtest(int(usable), int(read)).proportion_ci(method="wilson")
        axes.vlines(seconds, 100 * low, 100 * high)
        axes.plot(seconds, 100 * usable / read, "o", color="C0")
        axes.annotate(name, (seconds, 100 * usable / read), xytext=(8, -3), textcoords="offset points")
    axes.margins(x=0.2)
    axes.set(xlabel="Seconds a text, in a batch", ylabel="Usable, %", xlim=(0, None), ylim=(0, 100))
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main()
