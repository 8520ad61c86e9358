"""Our safeguards for prose: against loops, and for where sentences end. A token that is None is a mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse, product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import regex
import torch
from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.models.backbone import Backbone
from dlmsteer.steering.base import Control, Steering, TokenContext, View, completes_match

# Loops

_REACH = 48  # tokens on each side
_LONGEST_RUN = 8  # tokens
_PAUSE_MARKS = {",", ";", ":"}


def repeats(backbone: Backbone, token: int, context: TokenContext) -> bool:
    """Say whether the token would repeat three words in a row of the output, or say anything twice running."""
    if not _is_wordy(backbone, token):
        return False
    recent = context.before[len(context.before) - min(context.written, _REACH) :]
    before = [other for other in recent if _is_wordy(backbone, other)]
    after = [other for other in context.after[:_REACH] if _is_wordy(backbone, other)]
    tokens = [*before, token, *after]
    index = len(before)
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    for trigram in trigrams[max(0, index - 2) : index + 1]:  # those that have the token
        if trigrams.count(trigram) > 1 and all(_starts_word(backbone, part) for part in trigram):
            return True
    texts = [None if part is None else backbone.token_texts[part].lower() for part in tokens]
    return _is_in_repeated_run(texts, index)


def _is_in_repeated_run(texts: Sequence[str | None], index: int) -> bool:
    """Say whether `index` lies in a run that comes twice running, as in "no way, NO WAY", or thrice within a word."""
    stripped = [text and text.strip() for text in texts]
    for size, times in product(range(1, _LONGEST_RUN + 1), (2, 3)):
        span = size * times
        for start in range(max(0, index - span + 1), min(index, len(texts) - span) + 1):  # each span over `index`
            run = stripped[start : start + size]
            if None in run or run * times != stripped[start : start + span]:
                continue
            repeat_starts_word = (texts[start + size] or "").startswith(" ")
            if repeat_starts_word or times == 3:
                return True
    return False


def stutters(backbone: Backbone, token: int, context: TokenContext) -> bool:
    """Say whether the token would double a pause or a word, as in ",," or "and, and".

    Masks that are filled together all favour the commonest tokens, and a model then takes the run as meant.
    """

    def is_pause(other: int | None) -> bool:
        return other is not None and backbone.token_texts[other].strip() in _PAUSE_MARKS

    sides = reversed(context.before), iter(context.after)  # each runs outward from the token
    if is_pause(token):
        return any(is_pause(next(side, None)) for side in sides)
    nearest_words = [next(filterfalse(is_pause, side), None) for side in sides]
    return _starts_word(backbone, token) and token in nearest_words


def _is_wordy(backbone: Backbone, token: int | None) -> bool:
    """Say whether a token is part of a word, or is a mask, which may become one."""
    if token is None:
        return True
    return token not in backbone.vocabulary.added and any(map(str.isalnum, backbone.token_texts[token]))


def _starts_word(backbone: Backbone, token: int | None) -> bool:
    """Say whether a token begins a word. Only those count as repeats, so that a long name may come back."""
    return token is not None and backbone.token_texts[token].startswith(" ")


# Sentences

_USUAL_TOKENS = 16  # in a sentence. Each one past these makes a full stop likelier
_SLOPE = 0.3  # nats a token
# A sentence's end with no space and capital after it. A word of under four letters may be an abbreviation.
_FALSE_END = regex.compile(r"""\w{4}[.!?] [^\p{Lu}\p{Lo}\s"“'‘]|[.!?]\p{Lu}\p{Ll}""")
# An encoder has learnt these from web pages. Once it has written one, it runs on: "(PDF) (English)", or "S.A.R.I.M."
_NOT_PROSE = regex.compile(
    r"""
    [][(){}<>/\\|*_#=~@&•…]
    | [\s.,!?;:][.,!?;:]            # a mark that closes no word
    | [a-z][.,!?;:][^\s"”'’]        # or has no space after it
    | (?:\.(?:\w+|[ ]\w{1,3})){2}\. # a string of initials or numbers
    """,
    regex.VERBOSE,
)
_PROSE_TOKENS = 5  # on each side, in which those are looked for
_MARKS: "WeakKeyDictionary[Backbone, SentenceMarks]" = WeakKeyDictionary()


def is_prose(backbone: Backbone, token: int, context: TokenContext) -> bool:
    """Say whether a token adds none of the web's markup and small print to a text, or the model is sure of it."""

    def count_faults(tokens: list[int]) -> int:
        return len(_NOT_PROSE.findall("".join(backbone.token_texts[part] for part in tokens)))

    return context.is_sure or not completes_match(token, context, _PROSE_TOKENS, count_faults)


@dataclass(frozen=True, kw_only=True)  # equal ones are bound once
class SentenceEnds(Steering):
    """Keeps sentences from running on, once the output has `after` tokens."""

    after: int

    def bind(self, backbone: Backbone, config: Config) -> Control:
        return _Ending(self.after, backbone)


@dataclass
class _Ending(Control):
    after: int
    backbone: Backbone
    is_steering = False

    def bias(self, view: View, logits: Tensor) -> Tensor:
        """Boost the full stop, by how far the last sentence has run past the usual length."""
        marks = sentence_marks(self.backbone)
        is_end = marks.any_end[view.tokens] * view.written  # [sequences, length]
        ends_from_here = is_end.flip(1).cumsum(dim=1).flip(1)
        sentence_length = (view.written & (ends_from_here == 0)).sum(dim=1)  # [sequences]
        overdue = torch.minimum(sentence_length - _USUAL_TOKENS, view.written.sum(dim=1) - self.after).clamp(min=0)
        return (_SLOPE * overdue[:, None] * marks.full_stop)[view.owners]

    def allows(self, token: int, context: TokenContext) -> bool:
        """Require a space and a capital after a full stop. All else leads to run-ons, or to a page's small print."""
        if context.written < self.after:
            return True
        around = [*context.before[-2:], token, *context.after[:1]]
        if _FALSE_END.search("".join("\n" if part is None else self.backbone.token_texts[part] for part in around)):
            return False
        is_tuned = bool(self.backbone.stop_ids)  # only an untuned encoder, which has no end token, drifts into markup
        return is_tuned or is_prose(self.backbone, token, context)


class SentenceMarks(NamedTuple):
    """Each is [vocab], with 1 at the tokens of its kind. "Dr." counts as an end, which is close enough for a bias."""

    any_end: Tensor
    full_stop: Tensor


def sentence_marks(backbone: Backbone) -> SentenceMarks:
    """Find the model's tokens that can end a sentence, once for each model."""
    if backbone not in _MARKS:
        end = regex.compile(r"\W*[.!?]\W*")
        any_end = [bool(end.fullmatch(text)) for text in backbone.token_texts]
        full_stop = [text == "." for text in backbone.token_texts]
        _MARKS[backbone] = SentenceMarks(*torch.tensor([any_end, full_stop], device=backbone.device).float())
    return _MARKS[backbone]
