"""Our safeguards for prose: tests for a token that would start a loop, and steering of where sentences end."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from weakref import WeakKeyDictionary

import regex
import torch
from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.models.backbone import Backbone
from dlmsteer.steering.base import Control, Steering, TokenContext, View, completes_match

_REACH = 48  # tokens on each side
_LONGEST_RUN = 8
_PAUSES = {",", ";", ":"}


def repeats(backbone: Backbone, token: int, context: TokenContext) -> bool:
    """Say whether the token would repeat three words in a row of the output, or say anything twice running."""
    if not _is_wordy(backbone, token):
        return False
    sides = context.before[len(context.before) - min(context.written, _REACH) :], context.after[:_REACH]
    before, after = ([each for each in side if _is_wordy(backbone, each)] for side in sides)
    text = [*before, token, *after]
    triples = list(zip(text, text[1:], text[2:], strict=False))
    with_token = triples[max(0, len(before) - 2) : len(before) + 1]
    if any(triples.count(triple) > 1 and all(_starts_word(backbone, each) for each in triple) for triple in with_token):
        return True
    return _recurs([each if each is None else backbone.token_texts[each].lower() for each in text], len(before))


def _recurs(texts: Sequence[str | None], index: int) -> bool:
    """Say whether `index` lies in a run that comes twice running, as in "no way, NO WAY", or thrice within a word."""
    spelt = [text and text.strip() for text in texts]
    for size, times in product(range(1, _LONGEST_RUN + 1), (2, 3)):
        for start in range(max(0, index - times * size + 1), min(index, len(texts) - times * size) + 1):
            run = spelt[start : start + size]
            is_new_word = (texts[start + size] or "").startswith(" ")
            if run * times == spelt[start : start + times * size] and None not in run and (is_new_word or times > 2):
                return True
    return False


def stutters(backbone: Backbone, token: int, context: TokenContext) -> bool:
    """Say whether the token would double a pause or a word, as in ",," or "and, and".

    Masks that are filled together all favour the commonest tokens, and a model then takes the run as meant.
    """

    def spelt(each: int | None) -> str | None:
        return None if each is None else backbone.token_texts[each].strip()

    sides = reversed(context.before), iter(context.after)
    if spelt(token) in _PAUSES:
        return any(spelt(next(side, None)) in _PAUSES for side in sides)
    nearest = (next((each for each in side if spelt(each) not in _PAUSES), None) for side in sides)
    return _starts_word(backbone, token) and token in nearest


def _is_wordy(backbone: Backbone, token: int | None) -> bool:
    """Say whether a token is part of a word, or is a mask, which may become one."""
    if token is None:
        return True
    return token not in backbone.vocabulary.added and any(map(str.isalnum, backbone.token_texts[token]))


def _starts_word(backbone: Backbone, token: int | None) -> bool:
    """Say whether a token begins a word. Only those count as repeats, so that a long name may come back."""
    return token is not None and backbone.token_texts[token].startswith(" ")


_USUAL_TOKENS = 16  # in a sentence. Each one past these makes a full stop likelier
_SLOPE = 0.3  # nats a token
# A word of under four letters may be an abbreviation.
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
_MARKS: WeakKeyDictionary[Backbone, Tensor] = WeakKeyDictionary()


def is_prose(backbone: Backbone, token: int, context: TokenContext) -> bool:
    """Say whether a token keeps an encoder's text to prose."""

    def faults(tokens: list[int]) -> int:
        return len(_NOT_PROSE.findall("".join(backbone.token_texts[each] for each in tokens)))

    return context.is_sure or not completes_match(token, context, _PROSE_TOKENS, faults)


@dataclass(frozen=True, eq=False, kw_only=True)
class SentenceEnds(Steering):
    """Keeps sentences from running on, once `after` so many tokens are written."""

    after: int

    def bind(self, backbone: Backbone, config: Config) -> Control:
        return _Ending(Endings(backbone, config), self.after, backbone)


class Endings:
    """A control's view of sentences, which counts the marks that end them. The task itself uses a proper splitter."""

    def __init__(self, backbone: Backbone, config: Config) -> None:
        self.marks, self.full_stops = _marks(backbone)
        self.wanted = config.sentences

    def ended(self, view: View) -> Tensor:
        """Return how many sentences each sequence has ended [sequences]."""
        return (self.marks[view.tokens] * view.written).sum(dim=1)

    def hold(self, view: View, lacking: Tensor) -> Tensor:
        """Return a bias [positions, vocab] of -1 against ending the last sentence where a word is still `lacking`."""
        is_last = (self.ended(view) >= self.wanted - 1) & bool(self.wanted)
        return (lacking & is_last[view.owners])[:, None] * -self.marks


@dataclass
class _Ending(Control):
    endings: Endings
    after: int
    backbone: Backbone
    is_steering = False

    def bias(self, view: View, logits: Tensor) -> Tensor:
        ends = (self.endings.marks[view.tokens] * view.written).flip(1).cumsum(dim=1).flip(1)
        running = (view.written & (ends == 0)).sum(dim=1)  # tokens since the last end
        overdue = torch.minimum(running - _USUAL_TOKENS, view.written.sum(dim=1) - self.after).clamp(min=0)
        return (_SLOPE * overdue[:, None] * self.endings.full_stops)[view.owners]

    def allows(self, token: int, context: TokenContext) -> bool:
        """Require a space and a capital after a full stop. All else leads to run-ons, or to a page's small print."""
        if context.written < self.after:
            return True
        around = [*context.before[-2:], token, *context.after[:1]]
        if _FALSE_END.search("".join("\n" if each is None else self.backbone.token_texts[each] for each in around)):
            return False
        return bool(self.backbone.stop_ids) or is_prose(self.backbone, token, context)


def _marks(backbone: Backbone) -> Tensor:
    """Return [2, vocab]: 1 at each token that can end a sentence, and at each plain full stop."""
    if backbone not in _MARKS:
        patterns = regex.compile(r"\W*[.!?]\W*"), regex.compile(r"\.")
        found = [[bool(pattern.fullmatch(text)) for text in backbone.token_texts] for pattern in patterns]
        _MARKS[backbone] = torch.tensor(found, dtype=torch.float32, device=backbone.device)
    return _MARKS[backbone]
