"""Reading Markdown: CommonMark, with the extensions of GitHub, MkDocs, Docusaurus, Pandoc and Obsidian.

markdown-it's tokens have no offsets. So a block's content is looked up in its lines, and the inline rules are wrapped
to note what they match. A rule that is `silent` only tests for a match. What is `unread` looks like prose, but cannot
be changed safely, so the user is told of it.
"""

import re
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

from markdown_it import MarkdownIt, rules_inline
from markdown_it.helpers import parseLinkLabel
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.admon import admon_plugin
from mdit_py_plugins.amsmath import amsmath_block
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.dollarmath.index import math_inline_dollar
from mdit_py_plugins.footnote import footnote_plugin

from dlmsteer.text.formats import html
from dlmsteer.text.formats.reading import Reading, Role, Span

InlineRule = Callable[[StateInline, bool], bool]

INTERRUPTS: Any = {"alt": ["paragraph", "reference", "blockquote", "list"]}  # the blocks that a rule may end
_FRONT_MATTER = re.compile(  # lines of "key: value" between --- and ---, or +++ and +++. `_FIELD` is one such line
    r"""(---|\+\+\+)[ \t]*\r?\n (?=[^\n]*[:=\#\[])
    (?:(?!\1)(?:[ \t\#\[\]}-][^\n]*+|[\w"'.$/-][\w"'.$/ -]{0,60}[:=][^\n]*+|\r?)\n)++ \1[ \t]*(?![^\r\n])""",
    re.VERBOSE,
)
_FIELD = re.compile(r"""(?m)^[ \t-]*+(?:(?P<key>[\w.-]++)[ \t]*+[:=])?[ \t"'\[]*+(?P<value>[^\r\n]*[^\s"'\]])""")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n|\Z)")
_CONTAINER = re.compile(r":{3,}+[ \t]*+(?:\{[^}]*+\}|[\w-]*+)[ \t]*+\[?(?P<title>[^\]{]*)")  # :::note[Title]
_PROSE_FENCE = re.compile(r"\{(?:admonition|attention|caution|danger|error|hint|important|note|seealso|tip|warning)\}")
_TAB = re.compile(r'(?m)^([ \t]*+)===(?= ")')  # MkDocs lays out a tab as it does an admonition
_EQUATION_LINES = 200  # the most in a LaTeX environment
_SIGN_OF_CODE = re.compile(  # a sign of code, in a block that does not end as a sentence does
    r"(?m)\A(?![\s\S]*[.!?]\s*\Z)[\s\S]*?(?:[={}<>|\\_]|;$|^[$#] |\w\(|^\s*at \S+$|\s--?\w|\w/\w+[/.]|\bline \d)"
)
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
_WORDS_IN_A_ROW = re.compile(r"(?<!\S)[^\W\d_]{2,}+,? [^\W\d_]{2,}+,? [^\W\d_]{2}")  # three: "and then pay"
_dollars = math_inline_dollar(allow_space=False, allow_digits=False)


def read(reading: Reading, source: str) -> None:
    read_with(_parser(), reading, source)


def read_with(parser: MarkdownIt, reading: Reading, source: str, indents_prose: bool = False) -> None:
    """Mark a document's roles. With `indents_prose`, an indented block is a paragraph unless it has signs of code."""
    start = 1 if source.startswith("\ufeff") else 0
    if front_matter := _FRONT_MATTER.match(source, start):
        for field in _FIELD.finditer(reading.text, *front_matter.span()):
            reading.note_value(field["key"] or "", *field.span("value"))
        start = front_matter.end()
    # The parser would change these, and then its content could not be found in the text.
    source = source.replace("\\|", "\\!").replace("\0", "\ufffd")
    _Blocks(parser, reading, _TAB.sub(r"\1!!!", source), start, indents_prose).read()


@cache
def _parser() -> MarkdownIt:
    return with_extensions(new_parser())


def new_parser() -> MarkdownIt:
    """Return the parser that all the formats that build on Markdown start from."""
    parser = MarkdownIt("commonmark", {"inline_definitions": True}).enable(["table", "strikethrough"])
    parser.core.ruler.disable(["inline", "text_join"])  # `_Blocks` runs the inline rules itself, to learn offsets
    parser.use(dollarmath_plugin, allow_blank_lines=False)
    ruler = parser.inline.ruler
    ruler.at("math_inline", _noting(_formula))
    ruler.before("math_inline", "extension", _extension)
    ruler.at("escape", _escape)
    ruler.at("backticks", _noting(rules_inline.backtick))
    ruler.at("autolink", _noting(rules_inline.autolink))
    ruler.at("html_inline", _noting(rules_inline.html_inline, "tag"))
    ruler.at("link", _noting_link(rules_inline.link, "["))
    ruler.at("image", _noting_link(rules_inline.image, "!["))
    return parser


def with_extensions(parser: MarkdownIt) -> MarkdownIt:
    """Add admonitions, definition lists, footnotes, equations and `:::` containers."""
    parser.use(admon_plugin).use(deflist_plugin)
    parser.use(footnote_plugin, inline=False, move_to_end=False).disable("footnote_ref")
    parser.block.ruler.before("blockquote", "amsmath", _equations, INTERRUPTS)
    parser.block.ruler.before("fence", "container", _container, INTERRUPTS)
    return parser


class _Blocks:
    """Walks a document's blocks. The parser gives each one's lines, and its content without their markers."""

    def __init__(self, parser: MarkdownIt, reading: Reading, source: str, start: int, indents_prose: bool) -> None:
        self._parser = parser
        self._reading = reading
        self._source = source
        self._indents_prose = indents_prose
        self._line_starts = list(accumulate(map(len, _LINE.findall(source, start)), initial=start))
        self._cursor = start  # the offset up to which content has been located
        self._env: dict[str, Any] = {}  # markdown-it's shared state, such as the definitions of links
        self._tag_offsets: list[int] = []  # of each character of HTML

    def read(self) -> None:
        """Mark every block, then note the lines that no block has, and then mark the HTML."""
        unparsed = set(range(len(self._line_starts) - 1))
        previous = Token("", "", 0)
        offset = 0
        for token in self._parser.parse(self._source[self._cursor :], self._env):
            offset = self._line_starts[token.map[0]] if token.map else offset
            self._reading.outline.append((offset, token.type))
            if token.map and not token.nesting:  # it has lines, and neither opens nor closes another block
                first, last = token.map
                last = max(last, first + 1)  # a defined term has no length
                unparsed.difference_update(range(first, last))
                self._mark_leaf(token, previous, first, last)
            elif token.map and token.type in ("admonition_open", "footnote_reference_open"):
                unparsed.discard(token.map[0])
            previous = token
        for line in sorted(unparsed):  # the parser drops what is nested too deeply
            start, end = self._span_of_lines(line, line + 1)
            if re.search(r"[^\W\d_]", self._source[start:end]):
                self._reading.unread.append((start, end))
        if self._tag_offsets:
            only_html = [" "] * len(self._source)
            for offset in self._tag_offsets:
                only_html[offset] = self._source[offset : offset + 1]
            html.mark_tags(self._reading, "".join(only_html))
        html.mark_entities(self._reading)

    def _span_of_lines(self, first: int, last: int) -> Span:
        """Return the offsets of the lines from `first` up to `last`."""
        return self._line_starts[first], self._line_starts[min(last, len(self._line_starts) - 1)]

    def _mark_leaf(self, token: Token, previous: Token, first: int, last: int) -> None:
        """Mark a block that holds no others, and has the lines from `first` up to `last`."""
        reading = self._reading
        content = token.content
        start, end = self._span_of_lines(first, last)
        if previous.type == "admonition_title_open":
            if content in self._source[start:end]:  # else the parser has made it up
                self._mark_paragraph(content.strip('"'), first)
        elif token.type == "inline":
            self._mark_paragraph(content, first, is_cell=previous.type in ("th_open", "td_open"))
        elif token.type == "html_block":
            self._tag_offsets += self._locate(content, first)
        elif token.type == "code_block" and self._indents_prose and not _SIGN_OF_CODE.search(content):
            self._mark_paragraph(content.rstrip("\n"), first)
        elif token.type in ("code_block", "math_block"):  # people indent paragraphs too, and write $$ for money
            reading.note_unread(start, end)
        elif token.type == "fence":
            is_closed = last - first > len(content.removesuffix("\n").split("\n")) + 1
            if _PROSE_FENCE.match(token.info):  # MyST's ```{note}, which holds prose
                reading.unread.append((start, end))
            elif not is_closed:
                reading.note_unread(start, end)
        elif token.type == "comment":
            reading.comments.append((start, end))
        elif token.type in ("component", "definition"):
            reading.note_markup(start, end)

    def _mark_paragraph(self, content: str, line: int, is_cell: bool = False) -> None:
        """Mark content that starts in this line as prose, and then mark all that the inline rules note in it."""
        offsets = self._locate(content, line, is_cell)
        if not offsets:
            return
        self._env |= {"notes": [], "offset": 0}
        for token in self._parser.inline.parse(content, self._parser, self._env, []):
            if not token.type.startswith(("text", "softbreak")):
                self._reading.outline.append((offsets[-1], token.type + token.markup))
        for first, last, role, kind in self._env["notes"]:
            start = offsets[first]
            end = offsets[last - 1] + 1
            self._reading.mark(start, end, role)
            if kind == "tag":
                self._tag_offsets += offsets[first:last]
            elif kind == "markup":
                self._reading.note_markup(start, end)

    def _locate(self, content: str, first: int, is_cell: bool = False) -> list[int]:
        """Mark a block's content as prose, and return the offset in the text of each of its characters.

        Each line is sought from the right, past any list markers. A table's cells share a line, so go from the left.
        """
        if not content.strip():
            return []
        located = []
        cursor = self._cursor
        for line, indented in enumerate(content.removesuffix("\n").split("\n"), first):
            text = indented.lstrip(" \t")
            line_start, line_end = self._span_of_lines(line, line + 1)
            find = self._source.find if is_cell or not text else self._source.rfind
            start = find(text, max(cursor, line_start), line_end)
            if start < 0:
                self._reading.unread.append(self._span_of_lines(first, first + content.count("\n") + 1))
                return []
            cursor = start + len(text)
            located.append((len(indented) - len(text), start, cursor))
        offsets: list[int] = []
        for indent, start, end in located:
            if offsets:
                self._reading.mark(self._cursor, start, Role.WRAP)
            self._reading.mark(start, end, Role.PROSE)
            offsets += [start] * indent
            offsets += range(start, end + 1)  # with the line break
            self._cursor = end
        return offsets[:-1]


def _equations(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Take a LaTeX environment. The search for its end is bounded, or each that lacks one would read the whole text."""
    return amsmath_block(state, line, min(end, line + _EQUATION_LINES), silent)


def _container(state: StateBlock, line: int, _: int, silent: bool) -> bool:
    """Take the line that opens or closes a `:::note`. What lies between them is ordinary Markdown."""
    match = _CONTAINER.match(state.src, state.bMarks[line] + state.tShift[line], state.eMarks[line])
    if match and not silent:
        token = state.push("inline", "", 0)
        token.content = match["title"].strip()
        token.map = [line, line + 1]
        state.line = line + 1
    return bool(match)


def note(state: StateInline, start: int, end: int, role: Role = Role.VERBATIM, kind: str = "") -> None:
    """Note that part of a paragraph is not plain prose. `kind` is "tag" for HTML, and "markup" if it may hold text."""
    offset = state.env["offset"]  # of an image's description, which is parsed on its own
    if start < end:
        state.env["notes"].append((offset + start, offset + end, role, kind))


def _noting(rule: InlineRule, kind: str = "") -> InlineRule:
    """Wrap a rule, so that all that it matches is noted as verbatim."""

    def noting_rule(state: StateInline, silent: bool) -> bool:
        start = state.pos
        matched = rule(state, silent)
        if matched and not silent:
            note(state, start, state.pos, kind=kind)
        return matched

    return noting_rule


def _noting_link(rule: InlineRule, opening: str) -> InlineRule:
    """Wrap the rule for links or images. Their text is prose, but cannot change if it is the label of the address."""

    def noting_rule(state: StateInline, silent: bool) -> bool:
        start = state.pos
        if not state.src.startswith(opening, start):
            return False
        text_start = start + len(opening)
        offset = state.env["offset"]
        notes_before = len(state.env["notes"])
        if opening == "![":
            state.env["offset"] += text_start
        matched = rule(state, silent)
        state.env["offset"] = offset
        if matched and not silent:
            text_end = parseLinkLabel(state, text_start - 1)
            if state.src[text_end : state.pos] in ("]", "][]"):  # noted first, so that what is inside overrides it
                state.env["notes"].insert(notes_before, (offset + start, offset + text_end + 1, Role.LABEL, ""))
            note(state, start, text_start)
            note(state, text_end, state.pos, kind="markup")
        return matched

    return noting_rule


def _escape(state: StateInline, silent: bool) -> bool:
    """Take a backslash. Before a symbol both are verbatim, and at the end of a line it is layout."""
    start = state.pos
    matched = rules_inline.escape(state, silent)
    if matched and not silent:
        escaped = state.src[start + 1]
        if escaped == "\n":
            note(state, start, start + 1, Role.LAYOUT)
        elif escaped.isascii() and not (escaped.isalnum() or escaped.isspace()):
            note(state, start, start + 2)
    return matched


def _formula(state: StateInline, silent: bool) -> bool:
    """Take a formula between dollar signs, unless it has words in a row and so is a sentence about money."""
    start = state.pos
    if state.src[start] != "$" or not _dollars(state, True):
        return False
    content = state.src[start : state.pos]
    if state.pos > state.posMax or "`" in content or ("\\" not in content and _WORDS_IN_A_ROW.search(content)):
        state.pos = start
    return state.pos > start


def _extension(state: StateInline, silent: bool) -> bool:
    """Take a marker, footnote, citation, wikilink or LaTeX formula. Only a wikilink's alias stays prose."""
    match = _EXTENSION.match(state.src, state.pos, state.posMax)
    if not match or (match["marker"] and state.src.startswith(("(", "["), match.end())):  # a link, as in [x](url)
        return False
    if not silent:
        alias_start, alias_end = match.span("alias") if match["alias"] else (match.end(), match.end())
        note(state, match.start(), alias_start, Role.LAYOUT if match["marker"] else Role.VERBATIM, "markup")
        note(state, alias_end, match.end())
    state.pos = match.end()
    return True
