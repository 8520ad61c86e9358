"""Real texts that are as short as a paraphrase: to take sources from, and to train and validate its judge on."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rapidfuzz.fuzz import token_sort_ratio
from rapidfuzz.process import extractOne

from dlmsteer.io.corpus import Example
from dlmsteer.text.sentences import sentences

_FEWEST_WORDS = 8  # what is shorter is mostly a heading or a fragment


def own_sentences(examples: Sequence[Example]) -> list[Example]:
    """Cut texts into sentences. One that several texts share is left out, since it may not show a class."""
    parts = [
        example._replace(text=sentence.strip())
        for example in examples
        for paragraph in example.text.splitlines()
        for sentence in sentences(paragraph)
    ]
    counts = Counter(part.text for part in parts)
    return [part for part in parts if counts[part.text] == 1 and len(part.text.split()) >= _FEWEST_WORDS]


def closest_sets(by_class: Sequence[Sequence[Example]]) -> Iterator[Example]:
    """Group real texts for forced choice: each of the first class's, with the most alike of every other class.

    In a parallel corpus, those are mostly versions of one sentence, as a source's paraphrases are. None is used twice.
    """
    first, *others = map(list, by_class)
    for example in first[: min(map(len, others), default=0)]:
        yield example._replace(group=example.text)
        for pool in others:
            _, _, closest = extractOne(example.text, [other.text for other in pool], scorer=token_sort_ratio)
            yield pool.pop(closest)._replace(group=example.text)
