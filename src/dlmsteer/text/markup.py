"""Finding the prose in plain text, Markdown and HTML."""

import re
from collections.abc import Callable, Iterator
from enum import IntEnum
from html.parser import HTMLParser
from itertools import accumulate
from typing import Any

from markdown_it import MarkdownIt, rules_inline


class Role(IntEnum):
    """What a character is."""

    LAYOUT = 0  # outside any prose: code blocks, list markers, block tags, front matter
    PROSE = 1
    WRAP = 2  # a line break inside a paragraph, with the next line's indent and quote marks
    VERBATIM = 3  # part of a sentence, but not its words: code, a link, an inline tag


_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n|\Z)")
_FRONT_MATTER = re.compile(r"\ufeff?(?:(---|\+\+\+)[ \t]*\r?\n(?=[^\n]*[:=#]).*?\n\1[ \t]*(?=\r?\n|\Z))?", re.DOTALL)
_HTML_PAGE = re.compile(r"\s*<(?:!doctype|html)\b", re.IGNORECASE)
_NOT_PROSE = {"script", "style", "pre", "code", "kbd", "samp", "var", "textarea", "svg", "math", "template", "a"}
_BLOCK_TAGS = {
    *("address", "article", "aside", "blockquote", "body", "br", "button", "caption", "dd", "details", "div", "dl"),
    *("dt", "figcaption", "figure", "footer", "form", "h1", "h2", "h3", "h4", "h5", "h6", "head", "header", "hr"),
    *("html", "label", "li", "link", "main", "meta", "nav", "ol", "option", "p", "pre", "script", "section", "select"),
    *("style", "summary", "table", "tbody", "td", "textarea", "th", "thead", "title", "tr", "ul"),
}


def roles(text: str) -> bytearray:
    """Return each character's `Role`."""
    found = bytearray(len(text))
    start = len(_FRONT_MATTER.match(text)[0])  # type: ignore[index]
    if _HTML_PAGE.match(text, start):
        _mark(found, start, len(text), Role.PROSE)
    else:
        _mark_markdown(text, start, found)
    # Markdown's code is blanked out, so that a tag which it only quotes opens nothing.
    visible = "".join(
        each if role == Role.PROSE or each == "\n" else " " for each, role in zip(text, found, strict=True)
    )
    for first, last, role in _Html(visible).spans:
        _mark(found, first, last, role)
    return found


def structure(text: str) -> list[tuple[str, ...]]:
    """Return all that Markdown makes of a text, apart from its words and soft line breaks."""
    tokens = [each for block in _PARSER.parse(text) for each in (block, *(block.children or ()))]
    return [
        (each.type, each.markup, str(each.attrs), each.content if each.type.startswith(("code", "fence")) else "")
        for each in tokens
        if each.type not in ("text", "softbreak")
    ]


def _mark(found: bytearray, start: int, end: int, role: Role) -> None:
    found[start:end] = bytes([role]) * (end - start)


def _mark_markdown(text: str, start: int, found: bytearray) -> None:
    """The parser gives each block's lines, and its content without their markers. That is looked up in those lines."""
    starts = list(accumulate(map(len, _LINE.findall(text, start)), initial=start))
    env: dict[str, Any] = {"verbatim": {}}
    cursor = start
    for token in _PARSER.parse(text[start:], env):
        if token.type not in ("inline", "html_block") or not token.map:
            continue
        places: list[int] = []  # for each character of the content, its offset in the text
        for number, line in enumerate(token.content.rstrip("\n").split("\n"), token.map[0]):
            at = text.find(line.lstrip(), max(cursor, starts[number]), starts[number + 1])
            if at < 0:  # the parser has changed it, as it does a table's escaped bar
                break
            if places:
                _mark(found, cursor, at, Role.WRAP)
            places += [at] * (len(line) - len(line.lstrip()))
            cursor = at + len(line.lstrip())
            places += range(at, cursor + 1)
            _mark(found, at, cursor, Role.PROSE)
        for first, last in env["verbatim"].get(token.content, ()):
            if first < len(places):
                _mark(found, places[first], places[min(last, len(places)) - 1] + 1, Role.VERBATIM)


def _recorded(rule: Callable[[Any, bool], bool]) -> Callable[[Any, bool], bool]:
    """Inline tokens have no offsets, so the rules note what they consume."""

    def run(state: Any, silent: bool) -> bool:
        start, matched = state.pos, rule(state, silent)
        is_plain_backslash = state.src[start] == "\\" and state.src[start + 1 : start + 2].isalnum()
        if matched and not (silent or is_plain_backslash) and "verbatim" in state.env:
            state.env["verbatim"].setdefault(state.src, set()).add((start, state.pos))
        return matched

    return run


_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
for _name in ("backtick", "link", "image", "autolink", "entity", "escape"):
    _PARSER.inline.ruler.at("backticks" if _name == "backtick" else _name, _recorded(getattr(rules_inline, _name)))


class _Html(HTMLParser):
    """`spans` has the start, end and role of each tag, comment and entity, and of each element that holds no prose."""

    def __init__(self, text: str) -> None:
        super().__init__(convert_charrefs=False)
        self._lines = list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0))
        self._starts: list[tuple[int, Role]] = []
        self._inside: list[str] = []
        self.feed(text.replace("<![", "<!-"))  # the parser raises on a marked section that it does not know
        self.close()
        self._end = len(text)

    @property
    def spans(self) -> Iterator[tuple[int, int, Role]]:
        ends = [start for start, _ in self._starts[1:]] + [self._end]
        return (
            (start, end, role) for (start, role), end in zip(self._starts, ends, strict=False) if role != Role.PROSE
        )

    def _note(self, role: Role) -> None:
        line, column = self.getpos()
        self._starts.append((self._lines[line - 1] + column, _role_of(self._inside[0]) if self._inside else role))

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        self._note(_role_of(tag))
        if tag in _NOT_PROSE:
            self._inside.append(tag)

    def handle_endtag(self, tag: str) -> None:
        self._note(_role_of(tag))
        if tag in self._inside:
            del self._inside[self._inside.index(tag) :]

    def handle_data(self, data: str) -> None:
        self._note(Role.PROSE)

    def handle_charref(self, name: str) -> None:
        self._note(Role.VERBATIM)

    def handle_comment(self, data: str) -> None:
        self._note(Role.LAYOUT)

    handle_entityref = handle_charref
    handle_decl = handle_pi = handle_comment  # type: ignore[assignment]


def _role_of(tag: str) -> Role:
    return Role.LAYOUT if tag in _BLOCK_TAGS else Role.VERBATIM
