"""Steering when sentences end: toward a full stop as one runs long, and away while the text still lacks something."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import regex
import torch
from torch import Tensor

from dlmsteer.models.backbone import Backbone
from dlmsteer.options.settings import Config
from dlmsteer.steering.base import Control, Steering, TokenContext, View, completes_match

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
        """Return how many sentences each row has ended [rows]."""
        return (self.marks[view.tokens] * view.written).sum(dim=1)

    def hold(self, view: View, lacking: Tensor) -> Tensor:
        """Return -1 at the marks [places, vocab] of each place that is `lacking` and is in its last sentence."""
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
        """After a full stop come a space and a capital. All else leads to run-ons, or to a web page's small print."""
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
