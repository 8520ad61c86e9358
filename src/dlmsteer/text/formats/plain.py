"""Reading text that has no markup of its own: a text file, a mail message, and a table's cell or a user's comment."""

import re
from functools import cache

from markdown_it import MarkdownIt

from dlmsteer.text.formats import html, markdown
from dlmsteer.text.formats.reading import Reading, Role

_HEADERS = re.compile(r"\s*+(?:(?:From|To|Cc|Bcc|Date|Sent|Reply-To|Subject):[^\n]*+\n)++")
# Among the headers, all but the words after "Subject: Re: ".
_ALL_BUT_SUBJECT = re.compile(r"^Subject:[ ]*+(?:(?i:re|fwd?):[ ]*+)*+|^(?!Subject:)[^\n]++", re.MULTILINE)
_QUOTED = re.compile(  # "> a line", "On Monday, Ann wrote:", or all from "-- Original Message --" on
    r"""^[ \t]*+(?:
        >[^\n]*+
        | On\ [^\n]{1,200}?\s{1,3}wrote:(?=\s*+>)
        | (?:  # all the rest is older mail
            On\ [^\n]{0,200}?(?:\d:\d\d|@)[^\n]{0,200}?\s{1,3}wrote:(?=[ \r]*+$)
            | -{2,}+\ ?(?:Original|Forwarded)\ [Mm]essage\ ?-{2,} | Begin\ forwarded\ message:
            | From:[^\n]++\n(?:(?:Date|To|Cc|Reply-To):[^\n]++\n){0,4}(?:Sent|Subject):
        ) (?s:.*)
    )""",
    re.MULTILINE | re.VERBOSE,
)
_MARKERS = re.compile(r"^[ \t\ufeff]*+(?:(?:[-*+>#•]++|\d{1,3}[.)])[ \t]++)*+", re.MULTILINE)  # "> - " or "1. "
_CODE_OR_MARKUP = re.compile(
    r"""
    (?<!`)(?P<ticks>`{1,4}+)(?!`)(?:[^`]++|(?!(?P=ticks)(?!`))`++)++(?P=ticks)              # code
    | <(?P<tag>code|kbd|pre|script|style)\b(?:(?!</?(?P=tag)\b)[\s\S])*+</(?P=tag)>
    | </?[a-zA-Z!][^<>]*+>                                                                  # tags
    | !?\[(?=[^\[\]]*+\]\([^()\n]*+[()]) | \]\((?:[^()\n]|\([^()\n]*+\))*+\)                # around a link's text
    """,
    re.VERBOSE,
)


def read(reading: Reading, source: str) -> None:
    """Read a text file. People write lists, `code` and *emphasis* in it, and indent their paragraphs."""
    markdown.read_with(_parser(), reading, source, indents_prose=True)


def read_mail(reading: Reading, source: str) -> None:
    """Read a message as a text file, less its headers and the mail that it quotes."""
    read(reading, source)
    headers = _HEADERS.match(source)
    body = headers.end() if headers else 0
    for match in _ALL_BUT_SUBJECT.finditer(source, 0, body):
        reading.mark(*match.span(), Role.LAYOUT)
    reading.skipped += [match.span() for match in _QUOTED.finditer(source, body)]


def read_comment(reading: Reading, source: str) -> None:
    """Read a cell or a comment. Its code, tags and links are kept, and no rule for documents or mail applies."""
    reading.mark(0, len(source), Role.PROSE)
    for match in _MARKERS.finditer(source):
        reading.mark(*match.span(), Role.LAYOUT)
    for match in _CODE_OR_MARKUP.finditer(source):
        reading.mark(*match.span(), Role.VERBATIM)
    html.mark_entities(reading)


@cache
def _parser() -> MarkdownIt:
    return markdown.new_parser().disable(["reference", "html_block"])
