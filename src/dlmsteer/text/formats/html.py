"""Reading HTML: a page, or the tags inside another format."""

import re
from collections import defaultdict
from html import unescape
from html.parser import HTMLParser
from itertools import accumulate

from dlmsteer.text.formats.reading import Reading, Role, Span

_BLOCK_TAGS = {
    *("address", "article", "aside", "blockquote", "body", "br", "button", "caption", "center", "dd", "details"),
    *("dialog", "div", "dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "h1", "h2", "h3", "h4", "h5"),
    *("h6", "head", "header", "hr", "html", "label", "legend", "li", "link", "main", "meta", "nav", "noscript", "ol"),
    *("option", "p", "pre", "script", "section", "select", "style", "summary", "table", "tbody", "td", "template"),
    *("textarea", "tfoot", "th", "thead", "title", "tr", "ul"),
}
_RAW = ("script", "style")  # whose content is not HTML
_CODE_BLOCKS = {*_RAW, "pre"}
_NOT_PROSE = {*_CODE_BLOCKS, "code", "kbd", "math", "samp", "svg", "textarea", "tt", "var"}
_MAIL_CLASSES = re.compile(r"gmail_(?:quote|attr)|moz-cite-prefix|yahoo_quoted")  # of quoted mail
_TAG_OR_STRAY = re.compile(  # group 1 is <a href="x">, <!-- or <!doctype>. Any other "<" is stray, as in "a < b"
    r"""
    (</?[a-zA-Z][^\s/<>]*+ (?:[^<>="']++ | =\s*+(?:"[^"]*+"|'[^']*+')?){0,200}+ > | <!-- | <[!?][^<>]*+>) | <
    """,
    re.VERBOSE,
)
_ENTITY = re.compile(r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z][a-zA-Z0-9]{1,31});|&nbsp\b")


def read(reading: Reading, source: str) -> None:
    reading.mark(0, len(source), Role.PROSE)
    mark_tags(reading, source)
    mark_entities(reading)


def mark_tags(reading: Reading, source: str) -> None:
    """Mark the tags, and the content of <code> and the like. `source` is the text, blanked where it is not HTML."""
    parser = _Parser(reading, _without_unclosed(source))
    parser.feed(parser.source)
    parser.close()
    parser.mark_contents()


def mark_entities(reading: Reading) -> None:
    """Mark the entities in the prose. One that is unknown, or stands for several characters, is verbatim."""
    for match in _ENTITY.finditer(reading.text):
        if set(reading.roles[match.start() : match.end()]) == {Role.PROSE}:
            reading.mark(*match.span(), Role.ENTITY if len(unescape(match[0])) == 1 else Role.VERBATIM)


def _without_unclosed(source: str) -> str:
    """Blank each "<" that nothing closes, and each "&": at every one, the parser could scan all the rest again."""
    head, closing, tail = source.rpartition("-->")
    source = (head + closing + tail.replace("<!--", " !--")).replace("<![", "<?[").replace("&", " ")
    return _TAG_OR_STRAY.sub(lambda match: match[1] or " ", source)


class _Parser(HTMLParser):
    """Marks each tag. The content of code or quoted mail is not prose, but only if it closes: a lone <var> has none."""

    # Newer Pythons read all that follows <title> or <textarea> as text. One that never closed would swallow the page.
    RCDATA_CONTENT_ELEMENTS = ()  # type: ignore[misc]

    def __init__(self, reading: Reading, source: str) -> None:
        super().__init__()
        self.reading = reading
        self.source = source
        self._line_starts = list(accumulate((len(line) + 1 for line in source.split("\n")), initial=0))
        raw_end_tags = re.finditer(r"(?i)</(script|style)", source)
        self._last_raw_end_tag = {match[1].lower(): match.start() for match in raw_end_tags}  # its offset, by name
        self._open = defaultdict[str, list[tuple[int, Role | None]]](list)  # offsets, with the content's role
        self._non_prose: list[tuple[int, int, Role]] = []  # the start, end and role of each element that is not prose

    def _span_of_tag(self) -> Span:
        """Return the span from where the parser stands to the next ">"."""
        line, column = self.getpos()
        start = self._line_starts[line - 1] + column
        return start, max(start, self.source.find(">", start) + 1)

    def _role_of_tag(self, tag: str) -> Role:
        return Role.LAYOUT if tag in _BLOCK_TAGS else Role.VERBATIM

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        start, _ = self._span_of_tag()
        end = start + len(self.get_starttag_text() or "")
        self.reading.mark(start, end, self._role_of_tag(tag))
        self.reading.note_markup(start, end)
        if len(attrs) > 3 and all(value is None for _, value in attrs):  # likely prose between a "<" and a ">"
            self.reading.unread.append((start, end))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_startendtag(tag, attrs)
        start, _ = self._span_of_tag()
        values = dict(attrs)
        is_mail = values.get("type") == "cite" or _MAIL_CLASSES.search(values.get("class") or "")
        content_role = self._role_of_tag(tag) if tag in _NOT_PROSE else None
        self._open[tag].append((start, Role.LAYOUT if is_mail else content_role))
        closes = self._last_raw_end_tag.get(tag, -1) > start  # or its raw content would swallow the page
        self.CDATA_CONTENT_ELEMENTS = _RAW if closes else ()  # type: ignore[misc]

    def handle_endtag(self, tag: str) -> None:
        """Mark the closing tag. If it closes code or quoted mail, note that the whole element is not prose."""
        start, end = self._span_of_tag()
        self.reading.mark(start, end, self._role_of_tag(tag))
        if self._open[tag]:
            opening, role = self._open[tag].pop()
            if role is not None:
                self._non_prose.append((opening, end, role))

    def handle_comment(self, data: str) -> None:
        start, end = self._span_of_tag()
        if self.source.startswith("<!--", start):
            end = self.source.find(">", start + len("<!--") + len(data)) + 1 or end
        self.reading.mark(start, end, Role.LAYOUT)
        self.reading.comments.append((start, end))

    def handle_decl(self, decl: str) -> None:
        self.reading.mark(*self._span_of_tag(), Role.LAYOUT)

    def handle_pi(self, data: str) -> None:
        self.reading.mark(*self._span_of_tag(), Role.LAYOUT)
        self.reading.note_unread(*self._span_of_tag())

    def mark_contents(self) -> None:
        """Mark the elements that are not prose, once all is parsed. An outer one's role overrides an inner one's."""
        reading = self.reading
        text = reading.text
        # A <pre> or <script> that starts a line or follows a tag, and never closes: leave all the rest, and report it.
        unclosed = [start for tag in _CODE_BLOCKS for start, _ in self._open[tag]]
        opens_block = [at for at in unclosed if text[max(0, at - 80) : at].rstrip(" \t")[-1:] in ("", "\n", ">")]
        if opens_block:
            self._non_prose.append((min(opens_block), len(text), Role.LAYOUT))
            reading.unread.append((min(opens_block), len(text)))
        covered = 0
        for start, end, role in sorted(self._non_prose):
            if end > covered:
                start = max(start, covered)
                covered = end
                if role == Role.VERBATIM and re.search(r"\n\r?\n", text[start:end]):  # perhaps two stray tags
                    reading.note_unread(start, end)
                reading.mark(start, end, role)
