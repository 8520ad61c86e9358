"""Tables as LaTeX. They need only the package booktabs, and a user's text in them stays text."""

import re
import unicodedata
from collections.abc import Iterable

from dlmsteer.evaluation.formatting import Grid

_COMMANDS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\, these would be read as its argument
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "–": "--",
    "→": r"$\rightarrow$",
    **{letter: rf"$\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "αβγδεζηθικμνξπρστυφχψω"},
    "λ": r"$\lambda$",  # which Unicode spells without the b
}


def latex_table(grid: Grid) -> str:
    """Return a table environment, with the grid's title as its caption."""
    lines = [
        r"\begin{table}[t]",
        r"\centering\small",
        rf"\caption{{{_escaped(grid.title)}}}",
        rf"\begin{{tabular}}{{{'l' * len(grid.header)}}}",
        r"\toprule",
        _row(grid.header),
        r"\midrule",
        *map(_row, grid.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _row(cells: Iterable[object]) -> str:
    return " & ".join(_escaped(str(cell)) for cell in cells) + r" \\"


def _escaped(text: str) -> str:
    """Put a text on one line, and escape all that LaTeX would read as markup."""
    printable = "".join(filter(str.isprintable, " ".join(text.split())))
    pieces = re.split("(?<=-)(?=-)", printable)  # two hyphens would be joined into a dash
    return "{}".join(piece.translate(str.maketrans(_COMMANDS)) for piece in pieces)
