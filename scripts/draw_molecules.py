"""Plot QED against validity over γ: python scripts/draw_molecules.py results.json docs/figures/molecules.png

The results come from `recipes/cpu/molecules.toml`. Beside them stand the points of TTA-Diffusion's slides.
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


def draw(results: Path, figure: Path) -> None:
    curves = defaultdict(list)
    for run in json.loads(results.read_text())["runs"]:
        if run["swept"] and run["swept"][0] == "guide_strength":
            strength = run["swept"][1]
            curves[run["method"]].append((f"{strength:g}", run["scores"]))
    for method, points in SLIDES.items():
        for strength, (valid, qed) in points.items():
            curves[f"{method}, slides"].append((str(strength), {"valid": valid / SLIDES_SAMPLES, "qed": qed}))
    figure.write_bytes(tradeoff_plot(curves, "valid", "qed"))


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
