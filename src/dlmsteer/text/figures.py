"""Showing how texts were written: one `Figure`, which draws itself in a terminal and in a notebook.

Users' text is shown as text: never as markup or control codes.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from html import escape
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein
from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table
from rich.text import Text

MASK = " ░"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FAVOURED_STYLE = "bold dark_orange"


class Span(NamedTuple):
    """A stretch of a text: one token that the model wrote, or what stands between two such tokens."""

    text: str
    step: int | None = None  # in which the token was last written, from 1
    is_favoured: bool = False  # whether steering made it at least twice as likely
    time: float | None = None  # its own t/T, as a mean over the run, where tokens have timesteps

    @property
    def captions(self) -> list[str]:
        """The lines that stand under a token."""
        step = f"{self.step}{'*' if self.is_favoured else ''}"
        return [step] if self.time is None else [step, f"{self.time:.2f}"]


def aligned(tokens: Sequence[Span], text: str, template: str = "") -> list[Span]:
    """Cut a text into its tokens and what lies between. Words that it took over from a `template` are no tokens.

    A token that is not in the text, such as one after its end, is left out.
    """
    written = "".join(token.text for token in tokens)
    matcher = SequenceMatcher(None, written, _without_words_of(template, text), autojunk=False)
    in_text = {a + offset: b + offset for a, b, size in matcher.get_matching_blocks() for offset in range(size)}
    spans = []
    written_end = 0
    text_end = 0
    for token in tokens:
        word = token.text.strip()
        start = in_text.get(written_end + token.text.index(word))
        written_end += len(token.text)
        if word and start is not None and start >= text_end and text.startswith(word, start):
            spans += [Span(text[text_end:start]), token._replace(text=word)]
            text_end = start + len(word)
    return [span for span in [*spans, Span(text[text_end:])] if span.text]


def _without_words_of(template: str, text: str) -> str:
    """Blank out the words that a text shares with its template, so that no token matches them."""
    old_words = re.findall(r"\w+|\W", template)
    words = re.findall(r"\w+|\W", text)
    for block in Levenshtein.opcodes(old_words, words).as_matching_blocks():
        for index in range(block.b, block.b + block.size):
            words[index] = re.sub(r"\S", "\0", words[index])
    return "".join(words)


@dataclass(frozen=True)
class Figure:
    """Labelled texts with their favoured tokens lit, then the order in which each unmasked, then notes."""

    texts: Sequence[tuple[str, Sequence[Span]]]
    notes: Sequence[str]

    @property
    def _tokens(self) -> list[tuple[str, list[Span]]]:
        """The label and tokens of each text that the model wrote."""
        rows = [(label, [span for span in spans if span.step]) for label, spans in self.texts]
        return [(label, tokens) for label, tokens in rows if tokens]

    @property
    def _legend(self) -> str:
        tokens = [token for _, row in self._tokens for token in row]
        sentences = ["Under each token is the step that unmasked it." if tokens else "No token was written."]
        if any(token.time is not None for token in tokens):
            sentences.append("Under that is its mean timestep t/T. A smaller one means less noise.")
        if any(token.is_favoured for token in tokens):
            sentences.append("* Steering made it at least twice as likely.")
        return " ".join(sentences)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        label_width = min(max(cell_len(plain(label).plain) for label, _ in self.texts), options.max_width // 3)
        token_width = options.max_width - label_width - 2
        texts = [(label, Text().join(map(_lit, spans))) for label, spans in self.texts]
        yield _grid(texts, label_width)
        yield plain(f"\n{self._legend}", "dim")
        yield _grid([(label, _captioned(tokens, token_width)) for label, tokens in self._tokens], label_width)
        yield plain("\n" + " ".join(self.notes), "dim")

    def html(self) -> str:
        texts = [(label, "".join(map(_marked, spans))) for label, spans in self.texts]
        tokens = [(label, "".join(map(_html_token, row))) for label, row in self._tokens]
        notes = _escaped(" ".join(self.notes))
        content = f"{_html_table(texts)}<p>{self._legend}</p>{_html_table(tokens)}<p>{notes}</p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'  # or a notebook reads $5 to $6 as LaTeX


# In a terminal


def plain(text: str, style: str = "") -> Text:
    """Return text for the terminal, with each control character spelt as its escape."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n")), style)


def _lit(span: Span) -> Text:
    return plain(span.text, _FAVOURED_STYLE if span.is_favoured else "")


def _grid(rows: Sequence[tuple[str, Text]], label_width: int) -> Table:
    table = Table.grid()
    table.add_column(style="bold", width=label_width + 2, overflow="fold")
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(plain(label), text)
    return table


def _captioned(tokens: Sequence[Span], width: int) -> Text:
    """Set tokens side by side with their captions under them, and wrap them at `width`."""
    lines: list[Text] = []
    for token in tokens:
        cells = [_lit(token), *(Text(caption, "dim") for caption in token.captions)]
        cell_width = max(cell.cell_len for cell in cells) + 1
        if not lines or lines[-1].cell_len + cell_width > width:
            lines += [Text() for _ in cells]
        for line, cell in zip(lines[-len(cells) :], cells, strict=True):
            line.append(set_cell_size(cell.plain, cell_width), cell.style)
    return Text("\n").join(lines)


# In a notebook


def _escaped(text: str) -> str:
    return escape(plain(text).plain)


def _marked(span: Span) -> str:
    return f"<mark>{_escaped(span.text)}</mark>" if span.is_favoured else _escaped(span.text)


def _html_token(token: Span) -> str:
    captions = "".join(f'<br><small style="opacity:.7">{caption}</small>' for caption in token.captions)
    return f'<span style="display:inline-block;margin-right:.5em;text-align:center">{_marked(token)}{captions}</span>'


def _html_table(rows: Sequence[tuple[str, str]]) -> str:
    style = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
    lines = [f"<tr><th {style}>{_escaped(label)}</th><td {style}>{cell}</td></tr>" for label, cell in rows]
    return f"<table>{''.join(lines)}</table>"
