"""Finding where English sentences end."""

import re
from collections.abc import Iterator
from itertools import pairwise

_END = re.compile(r"""(?<![.!?…])([.!?…]+)["'”’)\]]*(?=\s+["'“‘(\[]?(\w))""")
_ABBREVIATION = re.compile(r"(?:^|\W)(?:Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|vs|Inc|Ltd|Co|Gen|Sen|Gov|[A-HJ-Z]|\w\.\w)$")


def sentence_ends(text: str) -> Iterator[int]:
    """Yield the offset after each sentence that another follows, which is how "Dr." and "3.5" are told apart."""
    for match in _END.finditer(text):
        abbreviated = match[1] == "." and _ABBREVIATION.search(text[max(0, match.start() - 6) : match.start()])
        if match[2].isupper() and not abbreviated:
            yield match.end()


def sentences(text: str) -> list[str]:
    return [text[start:end].strip() for start, end in pairwise([0, *sentence_ends(text), len(text)])]
