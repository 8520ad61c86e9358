"""Corpus SARI (Xu et al. 2016) as EASSE defines it: the mean F1 of added, kept and deleted n-grams, for n = 1 to 4."""

import re
from collections import Counter


def grams(text, n, times=1):
    """Count n-grams of lower-cased words and marks. As in the 13a tokenizer, hyphens and numbers stay whole."""
    words = re.findall(r"\d+(?:[.,]\d+)+|[\w'-]+|\S", text.lower())
    return Counter([tuple(words[start : start + n]) for start in range(len(words) - n + 1)] * times)


def sari(sources, outputs, references):
    """Each source has a list of `references`."""
    scores = []
    for n in range(1, 5):
        totals = {operation: Counter() for operation in ("add", "keep", "delete")}
        for source, output, own in zip(sources, outputs, references, strict=True):
            old, new = grams(source, n, len(own)), grams(output, n, len(own))
            wanted = sum((grams(each, n) for each in own), Counter())
            changes = {
                "add": (Counter(new.keys() - old.keys()), Counter(wanted.keys() - old.keys())),
                "keep": (old & new, old & wanted),
                "delete": (old - new, old - wanted),
            }
            for operation, (made, due) in changes.items():
                totals[operation].update(right=(made & due).total(), both=made.total() + due.total())
        scores += [2 * total["right"] / max(1, total["both"]) for total in totals.values()]
    return 100 * sum(scores) / len(scores)
