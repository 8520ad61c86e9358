"""Writing blocks as Markdown, and as one self-contained HTML page. Users' text stays text in both."""

import base64
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from dlmsteer.evaluation.formatting import Grid
from dlmsteer.io.disk import replacing


class Heading(NamedTuple):
    level: int
    text: str


class Picture(NamedTuple):
    caption: str
    png: bytes

    @property
    def as_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


class Prose(Grid):
    """A grid of long texts. On a narrow screen, each row's cells stand one under another."""

    css_class = "prose"


Block = Heading | Grid | Picture | str


def write_html(blocks: Sequence[Block], path: Path) -> None:
    """The first block is the page's title."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    _write(path, templates.get_template("report.html").render(blocks=blocks).encode())


def write_markdown(blocks: Sequence[Block], path: Path) -> None:
    """Pictures go into the folder `figures` beside the file."""

    def row(cells: Iterable[object]) -> str:
        return f"| {' | '.join(_literal(str(cell)) for cell in cells)} |"

    parts = []
    for number, block in enumerate(blocks):
        match block:
            case Heading(level, text):
                parts.append(f"{'#' * level} {_literal(text)}")
            case Grid(title, header, rows):
                lines = [row(header), "|---" * len(header) + "|", *map(row, rows)]
                parts += [f"**{_literal(title)}**", "\n".join(lines)]
            case Picture(caption, png):
                _write(path.parent / f"figures/{number}.png", png)
                parts.append(f"![{_literal(caption)}](figures/{number}.png)")
            case str():
                parts.append(_literal(block))
    _write(path, ("\n\n".join(parts) + "\n").encode())


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def _literal(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", " ".join(text.split()))
