"""Splitting a corpus so that related texts never land on both sides."""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import accumulate

from dlmsteer.io.corpus import Classes, Example
from dlmsteer.names import fold


def split(examples: Iterable[Example], shares: Mapping[str, float], seed: int) -> dict[str, list[Example]]:
    """Deal examples into parts by a hash of their group, or else of their text, and shuffle each part.

    A hash gives the same split on any machine and for any row order. A text that repeats is kept once for
    each label, in the first group that has it. Labels come back in one spelling per class.
    """
    classes = Classes()
    numbered = [(classes.number(example.label), example) for example in examples]
    names = classes.names
    edges = dict(zip(shares, accumulate(shares.values()), strict=True))
    parts: dict[str, list[Example]] = {name: [] for name in shares}
    homes: dict[str, str] = {}
    seen = set()
    for number, example in sorted(numbered, key=lambda pair: (_place(pair[1], seed), pair[1].text, pair[1].label)):
        part = next((name for name, edge in edges.items() if _place(example, seed) < edge), list(shares)[-1])
        text = fold(example.text)
        if homes.setdefault(text, part) == part and (text, number) not in seen:
            seen.add((text, number))
            parts[part].append(example._replace(label=names[number]))
    return parts


def _place(example: Example, seed: int) -> float:
    digest = hashlib.sha256(f"{seed} {example.group or fold(example.text)}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48
