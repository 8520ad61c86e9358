"""Reading a draft as text, and telling where that text ends."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from dlmsteer.config import Config
from dlmsteer.engine.jobs import Draft, Odds
from dlmsteer.models.backbone import Backbone
from dlmsteer.steering.base import until_mask
from dlmsteer.steering.grammar_cursor import Cursor
from dlmsteer.tasks.base import TokenLogProb
from dlmsteer.text.sentences import sentence_ends, sentences
from dlmsteer.text.words import tidy

_LEAD_CHARACTERS = 400  # of the prompt, in which its last sentence is looked for
_LAST_WORD = re.compile(r"[^\W\d]{2}\W+\Z")


class Reading(NamedTuple):
    """A draft, up to its first mask or its end."""

    text: str
    tokens: int
    finish_reason: str | None  # None: it goes on


@dataclass(frozen=True)
class DraftReader:
    """Reads the drafts of one request."""

    backbone: Backbone
    config: Config
    prompt: str | None  # what the text continues; None for an answer
    prompt_tokens: Sequence[int]
    stops: Sequence[str] = ()
    runs_on: bool = False  # whether the text goes past `max_new_tokens`, to the end of that sentence

    def read(self, draft: Draft) -> Reading:
        tokens = until_mask(draft)
        stop = next((number for number, token in enumerate(tokens) if token in self.backbone.stop_ids), None)
        tokens = tokens[:stop]
        text = self.text_of(tokens)
        ends = [(text.index(each), "stop") for each in self._stop_strings if each in text]
        ends += self._sentence_stops(text, tokens)
        if self._drops_rest and (ends or len(tokens) == len(draft)):
            ends += self._last_whole_sentence(text)
        end, reason = min(ends, default=(None, None if stop is None else "stop"))
        is_turn_end = self._end_of_turn and text[end:].startswith(self._end_of_turn)
        return Reading(text[:end].rstrip() if is_turn_end else text[:end], len(tokens), reason)

    def text_of(self, tokens: Sequence[int]) -> str:
        text = self.backbone.vocabulary.decode(tokens, after=self.prompt_tokens)
        if self.prompt is None:
            return text.strip()
        return text.removeprefix(" ") if not self.prompt or tidy(self.prompt).endswith(" ") else text

    def ends(self, text: str) -> list[int]:
        """Return where the text's sentences end. A first one with no word would only close the prompt's own."""
        lead = (self.prompt or "")[-_LEAD_CHARACTERS:]
        lead = lead[lead.rindex(sentences(lead)[-1]) :]
        found = (end - len(lead) for end in sentence_ends(lead + text))
        return [end for end in found if end > 0 and any(map(str.isalnum, text[:end]))]

    def certain(self, text: str) -> str:
        """Hold back what later tokens may complete or cut off: a character, a stop string or a sentence's end."""
        text = text.rstrip("\ufffd")
        begun = [size for stop in self._stop_strings for size in range(1, len(stop)) if text.endswith(stop[:size])]
        text = text[: len(text) - max(begun, default=0)]
        text = text.rstrip() if self.prompt is None else text
        if self._drops_rest and (ends := self.ends(text)):
            return text[: ends[0]]
        if self.config.sentences or self.runs_on:
            return re.sub(r"(?<!\W)\W+\Z|[.!?…\n]\W{0,9}\w{1,30}\Z", "", text)
        return text

    @property
    def _drops_rest(self) -> bool:
        """Whether a broken last sentence is left out. A model with no stop token had only run out of things to say."""
        return self.runs_on and not (self.backbone.stop_ids or self.config.min_new_tokens)

    def _last_whole_sentence(self, text: str) -> list[tuple[int, str]]:
        """Stop after the second sentence if it ends in a word, and otherwise after the first."""
        ends = self.ends(f"{text} Next")[:2]  # only what follows shows an end
        is_whole = len(ends) == 2 and _LAST_WORD.search(text[: ends[1]])
        return [(end, "stop") for end in (ends[1:] if is_whole else ends[:1])]

    @property
    def _end_of_turn(self) -> str:
        return self.backbone.vocabulary.end_of_turn.text if self.prompt is None else ""

    @property
    def _stop_strings(self) -> list[str]:
        return [*self.stops, *filter(None, [self._end_of_turn])]

    def _sentence_stops(self, text: str, tokens: Sequence[int]) -> list[tuple[int, str]]:
        """Return the sentence ends at which the text may stop: those that come once enough tokens are written."""
        wanted = self.config.sentences
        count = self.config.min_new_tokens if wanted else self.config.max_new_tokens
        if not (wanted or self.runs_on) or len(tokens) < count:
            return []
        least = len(self.text_of(tokens[:count]))
        reason = "stop" if wanted else "length"  # a model that can stop by itself had more to say
        return [(end, reason) for end in self.ends(text)[max(0, wanted - 1) :] if end >= least]


@dataclass(frozen=True, kw_only=True)
class ExactReader(DraftReader):
    """Reads an output under a grammar, which nothing may trim or cut."""

    cursor: Cursor

    def text_of(self, tokens: Sequence[int]) -> str:
        return self.cursor.text_of(tokens)

    @property
    def _end_of_turn(self) -> str:
        return ""


def token_log_probs(
    pieces: Sequence[str | None], odds: Mapping[int, Odds], text: str, spellings: Sequence[str], *, is_whole: bool
) -> tuple[TokenLogProb, ...]:
    """`pieces` spell the draft, and `text` is what is shown of it. The tokens returned join up to just that text.

    So a token is cut where a space before the text or a stop string is, and waits while only its start is certain.
    """
    written = [piece or "" for piece in takewhile(lambda piece: piece is not None, pieces)]
    start = -max(0, "".join(written).find(text.rstrip("\ufffd")))  # of a token, counted from the start of the text
    found = []
    for place, piece in enumerate(written):
        end = start + len(piece)
        if is_whole and place == len(written) - 1:  # it also stands for a character that was left unfinished
            end = max(end, len(text))
        if start >= len(text) or (end > len(text) and not is_whole):
            break
        if end > 0 or start == 0:
            shown, own = text[max(0, start) : end], odds[place]
            top = tuple((shown if token == own.token else spellings[token], value) for token, value in own.top)
            found.append(TokenLogProb(token=shown, logprob=own.log_prob, top=top))
        start = end
    return tuple(found)
