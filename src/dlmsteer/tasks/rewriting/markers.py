"""English words that set a tone and claim nothing, so that an edit may drop them or add one."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dlmsteer.engine.probe import Probe
from dlmsteer.engine.runner import Runner
from dlmsteer.tasks.rewriting.goal import Goal
from dlmsteer.tasks.rewriting.pieces import Piece, Sentence, flatten

_MARKER = re.compile(
    r"(?:please|kindly|just|really|actually|literally|obviously|clearly|seriously|simply|basically|honestly|frankly"
    r"|totally|exactly)\b|(?:hi|hello|hey|thanks|sorry|oh|huh|ugh|well)[,!]",
    re.IGNORECASE,
)
# What may be added, and how likely the model must find it there. Many words can open a sentence, so those need less.
_ADDABLE = {"please": 0.1, "Please": 0.1, "Sorry,": 0.01, "Seriously,": 0.01}
_CUE = 1.0  # the evidence for the target, in nats, that it must have


class Addition(NamedTuple):
    sentence: int  # its number in the passage
    pieces: Sentence
    place: int  # of the marker among the pieces
    probability: float  # that the model gives it there


def is_marker(pieces: Sentence, span: slice) -> bool:
    return len(pieces[span]) == 1 and bool(_MARKER.match(flatten(pieces[span.start :]).strip()))


def best_addition(sentences: Sequence[Sentence], goal: Goal, runner: Runner) -> Addition | None:
    """Find the marker that is a cue for the target and that the model finds most natural, if any is enough so."""
    encode, said = runner.backbone.vocabulary.encode, {piece.text.lower() for each in sentences for piece in each}
    cues = [
        marker
        for marker in _ADDABLE
        if (word := marker.rstrip(",")).lower() not in said and goal.weigh([Piece(" ", word)])[0] >= _CUE
    ]
    options = [
        (Addition(number, pieces, place, _ADDABLE[marker]), encode(f" {pieces[place].text}")[0])
        for marker in cues
        for number, sentence in enumerate(sentences)
        if len(encode(flatten(sentence))) < runner.backbone.window // 2
        for pieces, place in _insertions(marker, sentence)
    ]
    probes = [
        Probe(encode(flatten(pieces[:place]).strip() or "."), encode(flatten(pieces[place + 1 :])))
        for (_, pieces, place, _), _ in options
    ]
    best, best_ratio = None, 1.0
    for number, log_chances in sorted(runner.ask(probes), key=lambda answer: answer[0]):
        option, token = options[number]
        if (ratio := math.exp(log_chances[token]) / option.probability) > best_ratio:
            best, best_ratio = option._replace(probability=math.exp(log_chances[token])), ratio
    return best


def _insertions(marker: str, pieces: Sentence) -> Iterator[tuple[Sentence, int]]:
    """A marker with a capital opens the sentence, and one without follows a "you"."""
    first = pieces[0]
    if marker.islower():
        for place, piece in enumerate(pieces[:-1], 1):
            if piece.text.lower() == "you" and not piece.protected and pieces[place].text.isalpha():
                yield [*pieces[:place], Piece(" ", marker, tried=True), *pieces[place:]], place
    elif first.text[0].isalpha() and not (first.protected or is_marker(pieces, slice(0, 1))):
        word, comma, _ = (marker if first.text[0].isupper() else marker.lower()).partition(",")
        keeps_case = re.match(r"I\b|[A-Z]{2}", first.text)
        second = replace(first, space=" ", text=first.text if keeps_case else first.text[0].lower() + first.text[1:])
        yield [Piece(first.space, word, tried=True), *[Piece("", comma)] * bool(comma), second, *pieces[1:]], 0
