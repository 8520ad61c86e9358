"""Reading MDX: Markdown with imports, components and expressions. A markdown-it rule that is `silent` only tests."""

import re
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from dlmsteer.errors import InputError
from dlmsteer.text.formats import markdown
from dlmsteer.text.formats.reading import Reading

_MODULE = re.compile(r"(?:import|export)[ {*]")
_OPENING = re.compile(r"\{|</?(?:>|[A-Za-z][\w.:-]*+(?=[\s>]|/>))")  # {, <>, <Tabs or </Tabs
_STRING = r"""(?<!\w)"(?:[^"\\\n]|\\.)*+" | (?<!\w)'(?:[^'\\\n]|\\.)*+' | `(?:[^`\\]|\\.)*+`"""
_IN_SCRIPT = re.compile(  # a bracket, a blank line, or a string or comment, which is skipped with any brackets in it
    rf"{_STRING} | /\*(?:(?!/\*|\*/).)*+\*/ | (?<!\S)//[^\n]*+ | [{{}}()\[\]] | \n(?=[ \t]*+\n)", re.X | re.S
)
_IN_TAG = re.compile(r"""=\s*+(?:"[^"]*+"|'[^']*+') | [{<>]""", re.VERBOSE)  # a quoted value to skip, or {, < or >
_HTML_TAG = re.compile(r"</?[a-z][a-z\d]*+[^{<]*+")  # in lower case and with no expression, so not a component
_COMMENT = re.compile(r"<!--(?:(?!<!--|-->).)*+-->", re.DOTALL)


def read(reading: Reading, source: str) -> None:
    markdown.read_with(_parser(), reading, source)


@cache
def _parser() -> MarkdownIt:
    parser = markdown.with_extensions(markdown.new_parser()).disable(["code", "html_block"])
    parser.block.ruler.before("table", "module", _module)
    parser.block.ruler.before("table", "component", _component, markdown.INTERRUPTS)
    parser.inline.ruler.before("autolink", "component", _inline_component)
    return parser


def _script_end(source: str, start: int, is_module: bool = False) -> int:
    """Return where JavaScript ends: an expression at its last brace, a module at a blank line outside brackets."""
    opening, closing = ("{([", "})]") if is_module else ("{", "}")
    depth = 0
    for match in _IN_SCRIPT.finditer(source, start):
        depth += (match[0] in opening) - (match[0] in closing)
        if depth <= 0 and match[0] == ("\n" if is_module else "}"):
            return match.start() if is_module else match.end()
    if is_module and depth <= 0:
        return len(source)
    raise InputError(f"This is not valid MDX: nothing closes {source[start : start + 40]!r}. Write \\{{ for a brace.")


def _component_end(source: str, start: int) -> int | None:
    """Return where the tag or the expression ends that starts here, if one does."""
    if not _OPENING.match(source, start):
        return None
    if source[start] == "{":
        return _script_end(source, start)
    position = start + 1
    while (match := _IN_TAG.search(source, position)) and match[0] != "<":
        if match[0] == ">":
            return match.end()
        position = _script_end(source, match.start()) if match[0] == "{" else match.end()
    return None


def _take(state: StateBlock, kind: str, line: int, end: int) -> None:
    """Make one token of this `kind` from the lines between the number `line` and the character offset `end`."""
    state.line = line + 1
    while state.line < state.lineMax and state.bMarks[state.line] < end:
        state.line += 1
    state.push(kind, "", 0).map = [line, state.line]


def _module(state: StateBlock, line: int, _: int, silent: bool) -> bool:
    """Take an import or an export, which may stand only at the top level."""
    if state.level or not _MODULE.match(state.src, state.bMarks[line]):
        return False
    _take(state, "module", line, _script_end(state.src, state.bMarks[line], is_module=True))
    return True


def _component(state: StateBlock, line: int, _: int, silent: bool) -> bool:
    """Take a tag, an expression or a comment that has its lines to itself. HTML's own tags are left to its reader."""
    source = state.src
    start = state.bMarks[line] + state.tShift[line]
    comment = _COMMENT.match(source, start)
    end = comment.end() if comment else _component_end(source, start)
    if not end or not re.compile(r"[ \t]*+(?![^\n])").match(source, end) or _HTML_TAG.fullmatch(source, start, end):
        return False
    if not silent:
        _take(state, "comment" if comment else "component", line, end)
    return True


def _inline_component(state: StateInline, silent: bool) -> bool:
    """Take a tag or an expression inside a paragraph."""
    start = state.pos
    end = _component_end(state.src, start)
    if not end or end > state.posMax:
        return False
    if not silent:
        markdown.note(state, start, end, kind="tag" if _HTML_TAG.fullmatch(state.src, start, end) else "markup")
    state.pos = end
    return True
