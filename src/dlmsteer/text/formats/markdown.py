"""Reading Markdown: CommonMark, with the extensions of GitHub, MkDocs, Docusaurus, Pandoc and Obsidian."""

import re
from functools import cache
from itertools import accumulate
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token
from mdit_py_plugins.admon import admon_plugin
from mdit_py_plugins.amsmath import amsmath_block
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.footnote import footnote_plugin

from dlmsteer.text.formats import html, inline
from dlmsteer.text.formats.reading import Reading, Role

INTERRUPTS: Any = {"alt": ["paragraph", "reference", "blockquote", "list"]}
FRONT_MATTER = re.compile(
    r"""(---|\+\+\+)[ \t]*\r?\n (?=[^\n]*[:=\#\[])
    (?:(?!\1)(?:[ \t\#\[\]}-][^\n]*+|[\w"'.$/-][\w"'.$/ -]{0,60}[:=][^\n]*+|\r?)\n)++ \1[ \t]*(?![^\r\n])""",
    re.VERBOSE,
)
_FIELD = re.compile(r"""(?m)^[ \t-]*+(?:(?P<key>[\w.-]++)[ \t]*+[:=])?[ \t"'\[]*+(?P<value>[^\r\n]*[^\s"'\]])""")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n|\Z)")
_CONTAINER = re.compile(r":{3,}+[ \t]*+(?:\{[^}]*+\}|[\w-]*+)[ \t]*+\[?(?P<title>[^\]{]*)")
_PROSE_FENCE = re.compile(r"\{(?:admonition|attention|caution|danger|error|hint|important|note|seealso|tip|warning)\}")
_TAB = re.compile(r'(?m)^([ \t]*+)===(?= ")')  # MkDocs lays out a tab as it does an admonition
_EQUATION_LINES = 200
_CODE = re.compile(  # a sign of code, in a block that does not end as a sentence does
    r"(?m)\A(?![\s\S]*[.!?]\s*\Z)[\s\S]*?(?:[={}<>|\\_]|;$|^[$#] |\w\(|^\s*at \S+$|\s--?\w|\w/\w+[/.]|\bline \d)"
)


def new_parser() -> MarkdownIt:
    """Return what all the formats that build on Markdown share."""
    parser = MarkdownIt("commonmark", {"inline_definitions": True}).enable(["table", "strikethrough"])
    parser.core.ruler.disable(["inline", "text_join"])  # `_Blocks` runs it, to learn where each thing is
    inline.add_rules(parser)
    return parser


def with_extensions(parser: MarkdownIt) -> MarkdownIt:
    parser.use(admon_plugin).use(deflist_plugin)
    parser.use(footnote_plugin, inline=False, move_to_end=False).disable("footnote_ref")
    parser.block.ruler.before("blockquote", "amsmath", _equations, INTERRUPTS)
    parser.block.ruler.before("fence", "container", _container, INTERRUPTS)
    return parser


@cache
def _parser() -> MarkdownIt:
    return with_extensions(new_parser())


def read(reading: Reading, source: str) -> None:
    read_with(_parser(), reading, source)


def read_with(parser: MarkdownIt, reading: Reading, source: str, indents_prose: bool = False) -> None:
    """`indents_prose` is for formats in which an indented block is a paragraph, unless it has the signs of code."""
    start = int(source.startswith("\ufeff"))
    front = FRONT_MATTER.match(source, start)
    if front:
        for field in _FIELD.finditer(reading.text, *front.span()):
            reading.note_value(field["key"] or "", *field.span("value"))
        start = front.end()
    # The parser would change these, and then its content could not be found in the text.
    source = _TAB.sub(r"\1!!!", source.replace("\\|", "\\!").replace("\0", "\ufffd"))
    _Blocks(parser, reading, source, start, indents_prose).read()


def _equations(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """The search for an environment's end is bounded, or each one that lacks it would read the whole text."""
    return amsmath_block(state, line, min(end, line + _EQUATION_LINES), silent)


def _container(state: StateBlock, line: int, _: int, silent: bool) -> bool:
    """Take the line that opens or closes a `:::note`. What lies between them is ordinary Markdown."""
    match = _CONTAINER.match(state.src, state.bMarks[line] + state.tShift[line], state.eMarks[line])
    if match and not silent:
        token = state.push("inline", "", 0)
        token.content, token.map, state.line = match["title"].strip(), [line, line + 1], line + 1
    return bool(match)


class _Blocks:
    """The parser gives each block's lines, and its content without their markers. That is looked up in those lines."""

    def __init__(self, parser: MarkdownIt, reading: Reading, source: str, start: int, indents_prose: bool) -> None:
        self._parser, self._reading, self._source, self._indents_prose = parser, reading, source, indents_prose
        self._starts = list(accumulate(map(len, _LINE.findall(source, start)), initial=start))
        self._env: dict[str, Any] = {}
        self._tokens = parser.parse(source[start:], self._env)
        self._cursor = start
        self._tags: list[tuple[int, int]] = []  # where the HTML is

    def read(self) -> None:
        reading, known, previous = self._reading, bytearray(len(self._starts)), Token("", "", 0)
        offset = 0
        for token in self._tokens:
            offset = self._starts[token.map[0]] if token.map else offset
            reading.outline.append((offset, token.type))
            if token.map and not token.nesting:
                first, last = token.map[0], max(token.map[1], token.map[0] + 1)  # a defined term has no length
                known[first:last] = b"\1" * len(known[first:last])
                self._leaf(token, previous, self._starts[first], self._starts[min(last, len(self._starts) - 1)])
            elif token.type in ("admonition_open", "footnote_reference_open") and token.map:
                known[token.map[0]] = 1
            previous = token
        for number, is_known in enumerate(known[:-1]):  # the parser drops what is nested too deeply
            start, end = self._starts[number : number + 2]
            if not is_known and re.search(r"[^\W\d_]", self._source[start:end]):
                reading.unread.append((start, end))
        parts, position = [], 0
        for start, end in sorted(self._tags):
            parts += [" " * (start - position), self._source[start:end]]
            position = end
        if parts:
            html.mark_tags(reading, "".join(parts).ljust(len(self._source)))
        html.mark_entities(reading)

    def _leaf(self, token: Token, previous: Token, start: int, end: int) -> None:
        assert token.map
        reading, line, content = self._reading, token.map[0], token.content
        if previous.type == "admonition_title_open":
            if content in self._source[start:end]:  # else the parser has made it up
                self._inline(content.strip('"'), line)
        elif token.type == "inline":
            self._inline(content, line, from_left=previous.type in ("th_open", "td_open"))
        elif token.type == "html_block":
            places = self._place(content, line)
            self._tags += _stretches(places)
        elif token.type == "code_block" and self._indents_prose and not _CODE.search(content):
            self._inline(content.rstrip("\n"), line)
        elif token.type in ("code_block", "math_block"):  # people indent paragraphs too, and write $$ for money
            reading.doubt(start, end)
        elif token.type == "fence":
            is_closed = token.map[1] - line > len(content.removesuffix("\n").split("\n")) + 1
            if _PROSE_FENCE.match(token.info):
                reading.unread.append((start, end))
            elif not is_closed:
                reading.doubt(start, end)
        elif token.type == "comment":
            reading.comments.append((start, end))
        elif token.type in ("component", "definition"):
            reading.note_markup(start, end)

    def _inline(self, content: str, line: int, from_left: bool = False) -> None:
        reading, places = self._reading, self._place(content, line, from_left)
        if not places:
            return
        found = inline.parse(self._parser, content, self._env)
        reading.outline += [(places[-1], each) for each in found.outline]
        for first, last, role, kind in found.spans:
            start, end = places[first], places[last - 1] + 1
            reading.mark(start, end, role)
            if kind == "tag":
                self._tags += _stretches(places[first:last])
            elif kind == "doubtful":
                reading.note_markup(start, end)

    def _place(self, content: str, line: int, from_left: bool = False) -> list[int]:
        """Mark content as prose, and return the offset in the text of each of its characters."""
        found, cursor = [], self._cursor
        for number, whole in enumerate(content.removesuffix("\n").split("\n") if content.strip() else [], line):
            part, (start, end) = whole.lstrip(" \t"), self._starts[number : number + 2]
            find = self._source.find if from_left or not part else self._source.rfind
            if (at := find(part, max(cursor, start), end)) < 0:
                self._reading.unread.append((self._starts[line], self._starts[line + content.count("\n") + 1]))
                return []
            found.append((at, len(whole) - len(part), cursor := at + len(part)))
        places: list[int] = []
        for at, indent, end in found:
            if places:
                self._reading.mark(self._cursor, at, Role.WRAP)
            self._reading.mark(at, end, Role.PROSE)
            places += [at] * indent
            places += range(at, end + 1)
            self._cursor = end
        return places[:-1]


def _stretches(places: list[int]) -> list[tuple[int, int]]:
    """Join offsets that follow each other. The gaps hold the markers of a quote or a list."""
    found: list[tuple[int, int]] = []
    start = end = -1
    for at in places:
        if at > end:
            found.append((start, end))
            start = at
        end = at + 1
    return [*found, (start, end)][1:]
