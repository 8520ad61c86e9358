"""Finding what is not prose inside a paragraph of Markdown. Its tokens have no offsets, so the rules note them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from markdown_it import MarkdownIt, rules_inline
from markdown_it.helpers import parseLinkLabel
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.dollarmath.index import math_inline_dollar

from dlmsteer.text.formats.reading import Role

Rule = Callable[[StateInline, bool], bool]

_EXTENSION = re.compile(
    r"""
    (?P<marker> \A\[(?:![\w-]++\][+-]?|[ xX]\](?=\s)|(?:TOC|toc)\]\Z) )              # alerts, tick boxes, contents
    | \[\^[^\[\]\s]++\] | \[-?@[^\[\]\n]++\]                                        # footnotes, citations
    | \[\[[^\[\]\n|]++\|(?P<alias>[^\[\]\n]++)\]\](?![(\[]) | !?\[\[[^\[\]\n]++\]\](?![(\[\]])  # wikilinks
    | \\\((?=[^()\n]{0,200}[\\^_=+])(?:(?!\\[()]).)++\\\)                            # formulas
    | \\\[(?=[^\[\]]{0,200}[\\^_=+][^\]])(?:(?!\\[\[\]]).)++\\\]
    | \$\$(?:(?!\$\$).)++\$\$
    """,
    re.VERBOSE | re.DOTALL,
)
_WORDS_IN_A_ROW = re.compile(r"(?<!\S)[^\W\d_]{2,}+,? [^\W\d_]{2,}+,? [^\W\d_]{2}")
_dollars = math_inline_dollar(allow_space=False, allow_digits=False)


@dataclass
class Found:
    outline: list[str] = field(default_factory=list)
    spans: list[tuple[int, int, Role, str]] = field(default_factory=list)  # and "tag", "doubtful" or nothing
    offset: int = 0  # of the text in hand. An image's description is parsed on its own


def parse(parser: MarkdownIt, content: str, env: dict[str, Any]) -> Found:
    found = env["found"] = Found()
    tokens: list[Token] = parser.inline.parse(content, parser, env, [])
    found.outline = [each.type + each.markup for each in tokens if not each.type.startswith(("text", "softbreak"))]
    return found


def note(state: StateInline, start: int, end: int, role: Role = Role.VERBATIM, kind: str = "") -> None:
    found = state.env["found"]
    if start < end:
        found.spans.append((found.offset + start, found.offset + end, role, kind))


def add_rules(parser: MarkdownIt) -> None:
    ruler = parser.inline.ruler
    parser.use(dollarmath_plugin, allow_blank_lines=False)
    ruler.at("math_inline", _noted(_formula))
    ruler.before("math_inline", "extension", _extension)
    ruler.at("escape", _escape)
    ruler.at("backticks", _noted(_code))
    ruler.at("autolink", _noted(rules_inline.autolink))
    ruler.at("html_inline", _noted(rules_inline.html_inline, "tag"))
    ruler.at("link", _link(rules_inline.link, "["))
    ruler.at("image", _link(rules_inline.image, "!["))


def _noted(rule: Rule, kind: str = "") -> Rule:
    def run(state: StateInline, silent: bool) -> bool:
        start = state.pos
        if (matched := rule(state, silent)) and not silent:
            note(state, start, state.pos, kind=kind)
        return matched

    return run


def _code(state: StateInline, silent: bool) -> bool:
    return state.src[state.pos] == "`" and rules_inline.backtick(state, silent)


def _escape(state: StateInline, silent: bool) -> bool:
    start = state.pos
    if (matched := rules_inline.escape(state, silent)) and not silent:
        following = state.src[start + 1]
        if following == "\n":
            note(state, start, start + 1, Role.LAYOUT)
        elif following.isascii() and not (following.isalnum() or following.isspace()):
            note(state, start, start + 2)
    return matched


def _formula(state: StateInline, silent: bool) -> bool:
    """Words in a row between two dollar signs are a sentence about money."""
    start = state.pos
    if state.src[start] != "$" or not _dollars(state, True):
        return False
    content = state.src[start : state.pos]
    if state.pos > state.posMax or "`" in content or ("\\" not in content and _WORDS_IN_A_ROW.search(content)):
        state.pos = start
    return state.pos > start


def _extension(state: StateInline, silent: bool) -> bool:
    if not (match := _EXTENSION.match(state.src, state.pos, state.posMax)):
        return False
    if match["marker"] and state.src.startswith(("(", "["), match.end()):
        return False
    if not silent:
        start, end = match.span("alias") if match["alias"] else (match.end(), match.end())
        note(state, match.start(), start, Role.LAYOUT if match["marker"] else Role.VERBATIM, "doubtful")
        note(state, end, match.end())
    state.pos = match.end()
    return True


def _link(rule: Rule, opening: str) -> Rule:
    """A link's text is prose. Where it is also the label that finds the address, it is read but cannot change."""

    def run(state: StateInline, silent: bool) -> bool:
        start = state.pos
        if not state.src.startswith(opening, start):
            return False
        found, text_start = state.env["found"], start + len(opening)
        offset, inner = found.offset, len(found.spans)
        found.offset += text_start if opening == "![" else 0
        matched = rule(state, silent)
        found.offset = offset
        if matched and not silent:
            text_end = parseLinkLabel(state, text_start - 1)
            if state.src[text_end : state.pos] in ("]", "][]"):
                found.spans.insert(inner, (offset + start, offset + text_end + 1, Role.LABEL, ""))
            note(state, start, text_start)
            note(state, text_end, state.pos, kind="doubtful")
        return matched

    return run
