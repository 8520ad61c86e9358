"""Plot QED against validity over γ, beside the slides: python -m benchmarks.molecule_plot results.json FIGURE.png

The results come from `recipes/cpu/molecules.toml`.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from dlmsteer.evaluation.plots import tradeoff_plot

SLIDES_SAMPLES = 1024
SLIDES = {  # by γ: the valid samples, and their mean QED
    "D-CBG": {1: (989, 0.474), 10: (721, 0.585)},
    "adaptive": {1: (998, 0.494), 10: (756, 0.591)},
}


def main() -> None:
    results, figure = map(Path, sys.argv[1:])
    curves = defaultdict(list)
    for run in json.loads(results.read_text())["runs"]:
        if run["swept"] and run["swept"][0] == "guide_strength":
            curves[run["method"]].append((f"{run['swept'][1]:g}", run["scores"]))
    for method, points in SLIDES.items():
        for strength, (valid, qed) in points.items():
            curves[f"{method}, slides"].append((str(strength), {"valid": valid / SLIDES_SAMPLES, "qed": qed}))
    figure.write_bytes(tradeoff_plot(curves, "valid", "qed"))


if __name__ == "__main__":
    main()
