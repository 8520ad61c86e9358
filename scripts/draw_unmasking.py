"""Draw the README's picture: python scripts/draw_unmasking.py docs/figures/unmasking.png

One prompt is continued with one seed, unsteered and then steered. The texts are printed too.
"""

import math
import sys
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import dlmsteer

PROMPT = "The hotel"
STEERINGS = (None, "sentiment=positive", "sentiment=negative")
STEPS_SHOWN = 5
MASK = "▒▒▒"
BOOSTED = math.log(2)  # a token that the bias made at least twice as likely
INK = "#1f2328"
FAINT = "#8c959f"
ACCENT = "#bc4c00"


def lines(events: list[dlmsteer.Event]) -> list[tuple[str, list[tuple[str, str]]]]:
    """Return a label and coloured pieces of text, for each of the first steps and for the last."""
    result = events[-1].result
    boosted = {commit.position for commit in result.trace if commit.boost >= BOOSTED}
    last = [commit.token for commit in sorted(result.trace, key=lambda commit: commit.position)]
    length = sum(end <= len(result.text) for end in accumulate(map(len, last)))  # the rest is past the sentence

    def pieces(tokens: list[str | None]) -> list[tuple[str, str]]:
        coloured = [(PROMPT, FAINT)]
        for position, token in enumerate(tokens[:length]):
            if token is None:
                coloured.append((f" {MASK}", FAINT))
            else:
                coloured.append((token, ACCENT if position in boosted else INK))
        return coloured

    steps = [list(event.tokens) for event in events if any(commit.position < length for commit in event.commits)]
    shown = [(f"step {number}", pieces(tokens)) for number, tokens in enumerate(steps[:STEPS_SHOWN], 1)]
    return [*shown, ("end", pieces(last))]


def write(axes: Axes, row: float, column: int, text: str, colour: str, *, bold: bool = False) -> None:
    """Give each character a cell, so that the steps line up."""
    weight = "bold" if bold or colour == ACCENT else "normal"
    for offset, character in enumerate(text):
        axes.text(column + offset, row, character, color=colour, family="monospace", size=10, weight=weight)


def draw(model: dlmsteer.Model, path: str) -> None:
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    row = 0.0
    width = 0
    for steer in STEERINGS:
        events = list(model.stream(PROMPT, steer=steer, sentences=1, trace=True))
        print(f"{steer or 'unsteered'}: {PROMPT}{events[-1].result.text}")
        row += 1.5
        write(axes, row, 1, f"--steer {steer}" if steer else "unsteered", INK, bold=True)
        for label, pieces in lines(events):
            row += 1
            write(axes, row, 3, label, FAINT)
            column = 12
            for text, colour in pieces:
                write(axes, row, column, text, colour)
                column += len(text)
            width = max(width, column + 2)
    axes.set(xlim=(0, width), ylim=(row + 1, 0))
    axes.set_axis_off()
    figure.set_size_inches(width * 0.085, (row + 1) * 0.2)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    draw(dlmsteer.load(), sys.argv[1])
