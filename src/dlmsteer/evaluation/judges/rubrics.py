"""Instructions for an LLM judge. The criteria follow Appendix F of DLM-SWAI."""

from typing import NamedTuple


class Rubric(NamedTuple):
    classes: tuple[str, ...]
    text: str


RUBRICS = {
    "reading-level": Rubric(
        ("elementary", "intermediate", "advanced"),
        """Grade the reading level of English prose. Grade how it is written: a hard subject, or its jargon, does \
not make a text advanced. Pass over anything that is not prose, such as markup.

Marks of simplified writing: terms get explained; each short sentence holds one fact; clauses are joined with \
"and", "but", "so" or "because"; words and sentence patterns recur; opinions are stated in plain words.
Marks of compressed journalism: long noun phrases and exact verbs; an argument that is set up, developed and \
concluded; idiomatic phrasing that explains nothing twice; attribution, qualifiers and embedded clauses.

- elementary: two or more marks of simplified writing run through the text.
- advanced: not elementary, and three or more marks of compressed journalism run through it.
- intermediate: neither.

Garbled or repeated fragments are noise, and no evidence of a low level. When two levels seem equally likely, \
or noise hides the level, take the lower one and lower your confidence.""",
    ),
    "politeness": Rubric(
        ("polite", "neutral", "impolite"),
        """Rate how courteous a message would seem to an ordinary person who received it. Go by the words on the \
page, and assume no sarcasm or ill will that they do not show. Poor grammar says nothing about courtesy.

- polite: it openly thanks, apologises, defers, or shows care for the reader.
- impolite: it openly presses, blames, complains, accuses, demands as of right or corners the reader, which \
includes defensive or rhetorical pressure.
- neutral: all others. Asking a question or hedging is not yet polite, so a bare request belongs here.""",
    ),
}
