"""What must survive in every format: the slots of templates, and addresses that no markup announces."""

import re
from collections.abc import Iterator, Sequence

from dlmsteer.text.formats.reading import Reading, Role

# A slot's start, end and kind: a {# comment #}, a {% statement %}, a {value}, or an aside, whose words are judged only.
Slot = tuple[int, int, str]

# No repeat reads past the next opening of its own kind, so a search takes linear time.
_SLOT = re.compile(
    r"""
    (?P<comment> \{\#(?![\w-]+\})(?:(?!\{\#)[^`])*?\#\} | \{/\*(?:(?!\{/\*|\*/).)*+\*/\} )
    | (?P<aside> (?<!`)\{\{<\s*+(?P<name>[\w-]++)(?:(?!\{\{<).)*+\{\{<\s*+/(?P=name)\s*+>\}\} )  # Hugo's shortcodes
    | <[%?](?:=|php\s++echo\b)(?:(?!<[%?]|[%?]>).)*+[%?]>                    # ERB, EJS and PHP
    | (?P<statement>
        <(?:%|\?php\b)(?:(?!<[%?]|[%?]>).)*+[%?]>
        | \{%-?\s*+(?P<block>comment|highlight)\b(?:(?!\{%).)*+\{%-?\s*+end(?P=block)\s*+-?%\}
        | \{%(?:(?!\{%|\n\r?\n)[^`])*?%\}
        | \{\{[\#/^][^{}`\n]*+\}\}
        | \{(?::|[\#.][a-zA-Z])[^{}`\n]*+\}(?![^\r\n])                      # a block's attributes
    )
    | (?P<choice> \{\s*+[\w.]++\s*+,\s*+(?:plural|selectordinal|select)\s*+,(?:\s*+offset:\s*+\d++)? )
    | \{\{(?:(?!\n\r?\n)[^{}`]|\{[^{}`]*+\})*+\}\}
    | (?<!\\begin)(?<!\\end)(?:                                              # which the parser of formulas needs
        [$%\#]?\{[\w.$\[\]-]*+(?:![rsa])?(?::[^{}\s`]*+)?\}                  # {0}, {name!r:>8}, ${name}
        | \{\s*+[\w.]++\s*+(?:,\s*+(?:number|date|time|duration|ordinal|spellout)\b[^{}`\n]*+)?\}
    )
    | %\#@\w++@ | %[A-Za-z_]\w++% | %%                                       # %#@count@, %NAME%. Next: %s, %1$-5.2f, %1
    | (?:(?<!\d)|(?=%\w\b))%(?:\d++\$|\(\w++\))?[-+\#0']{0,5}+(?:\d++|\*)?(?:\.(?:\d++|\*))?
        (?:hh?|ll?|[zjtL])?[diuoxXfFeEgGcsSpqrv@]
    | (?<!\d)%\d\b
    """,
    re.VERBOSE | re.DOTALL,
)
_IN_BRANCH = re.compile(rf"{_SLOT.pattern} | (?P<close>\}}) | \#", _SLOT.flags)  # in ICU, # is the count
_NEXT_BRANCH = re.compile(r"\s*+(?:(?P<key>=?[\w.-]++)\s*+\{|\})")  # " other {" or " =0 {", or the choice's last "}"
_ADDRESS = re.compile(
    r"""
    \[[^\[\]\n]{0,200}\]\[[^\[\]\n]{0,200}\] | \[(?:\d[\d,–-]{0,11}|[A-Z_]{1,30})\]     # references
    | (?<![^\s("'*])(?:
        --?[a-zA-Z][\w-]*(?:=\S+)?                                             # flags
        | (?:\$(?!\d)|[@\#](?!\d+\b))\w[\w.@-]*\b                              # variables, handles and hashtags
        | [~.]{0,2}/[\w.~/-]*\w                                                # paths
        | :[a-z][a-z\d_+-]*+:                                                  # emoji
    )
    | (?<![\w.@/\\:+-])(?:
        (?:[a-zA-Z]+://|mailto:|www\.|[A-Z]:\\)\S*[^\s.,;:!?)"'*]              # addresses
        | [\w.+-]+@[\w.-]*\w
        | [a-zA-Z][\w-]*+(?:\.[\w-]++)++/\S*[^\s.,;:!?)"'*]
        | [\w-]+(?:\.[a-z][a-z0-9]{1,3})+\b(?:/\S*[^\s.,;:!?)"'*])?            # hosts and file names
        | [\w.-]+(?:[/\\][\w.-]+){2,}\b | [\w-]+/[\w-]+\.\w{1,4}\b
        | [^\W_]+(?:_+[^\W_]+)+                                                # snake_case
    )
    """,
    re.VERBOSE,
)


def slots(text: str) -> Iterator[Slot]:
    """Find ICU, printf and Jinja slots. In {n, plural, one {a cat} other {cats}}, "a cat" and "cats" stay prose."""
    position = 0
    open_branches = 0
    while match := (_IN_BRANCH if open_branches else _SLOT).search(text, position):
        kind = match.lastgroup or "value"
        position = match.end()
        if kind == "close":
            open_branches -= 1
        if kind in ("choice", "close"):  # the frame goes on to the next branch's "{", or to the choice's last "}"
            kind = "statement"
            if following := _NEXT_BRANCH.match(text, position):
                open_branches += bool(following["key"])
                position = following.end()
        yield match.start(), position, kind


def masked(text: str, text_slots: Sequence[Slot]) -> str:
    """Spell each slot as a word of the same length, so that a parser takes none of its symbols for markup."""
    characters = list(text)
    for start, end, _ in text_slots:
        characters[start:end] = re.sub(r"[^\r\n]", "x", text[start:end])
    return "".join(characters)


def mark_slots(reading: Reading, text_slots: Sequence[Slot]) -> None:
    """Mark the slots that stand in prose. A statement is layout, so that no word can move to another branch."""
    for start, end, kind in text_slots:
        if any(role in reading.roles[start:end] for role in (Role.PROSE, Role.LABEL)):
            reading.mark(start, end, Role.VERBATIM if kind == "value" else Role.LAYOUT)
            if kind == "comment":
                reading.comments.append((start, end))
            elif kind == "aside":
                reading.asides.append((start, end))


def mark_addresses(reading: Reading) -> None:
    """Mark the addresses, paths, flags and identifiers in the prose as verbatim: part of a sentence, but unchanging."""
    parts = []
    for start, end, role in reading.runs():
        if role == Role.PROSE:
            parts.append(reading.text[start:end])
        elif role == Role.ENTITY or (role == Role.VERBATIM and reading.text[start] in "%{$"):
            parts.append("0" * (end - start))  # an address may have an entity or a slot inside it
        else:
            parts.append("\n" * (end - start))  # which no address crosses
    for match in _ADDRESS.finditer("".join(parts)):
        reading.mark(*match.span(), Role.VERBATIM)
