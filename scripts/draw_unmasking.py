"""Save what `scripts/demo` shows as the README's picture: python scripts/draw_unmasking.py docs/figures/unmasking.svg

A text and an attribute may follow, in place of the demo's.
"""

import sys

from rich.console import Console
from rich.terminal_theme import DEFAULT_TERMINAL_THEME

import dlmsteer

TEXT = "The sources need page numbers. When will they be added?"


def draw(path: str, text: str = TEXT, steer: str = "politeness") -> None:
    console = Console(record=True, width=100)
    console.print(dlmsteer.load(lazy=True).compare(text, steer=steer))
    console.save_svg(path, title=f"dlmsteer compare --steer {steer}", theme=DEFAULT_TERMINAL_THEME)


if __name__ == "__main__":
    draw(*sys.argv[1:])
