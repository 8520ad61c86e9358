"""Constrained decoding: a schema's or regex's grammar, compiled by llguidance for one model's tokens.

llguidance says which tokens may come next. This file adds what it takes to finish in a fixed number of tokens: which
JSON values are open, and a short way to end a text. A free value is a string, list or object of any length.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from dlmsteer.config import MAX_NEW_TOKENS
from dlmsteer.errors import InputError, first_line
from dlmsteer.models.backbone import Backbone

OBJECT, LIST, STRING, KEY, BARE = "{", "[", '"', "key", "bare"  # a bare value is a number, true, false or null
VALUE_TOKENS = 64  # the room for each string, list and open object, where no length is given
_LONGEST_ENDING = 4096  # bytes
_OPENING_QUOTE = re.compile(rb'^[^"]*[ ,:(\[{]"')  # in prose it begins a quotation, but in JSON it would end the string
# All bytes, in the order in which a short ending tries them.
_PREFERRED = b']},"0123456789tfn[{' + bytes(range(ord("a"), ord("z") + 1)) + bytes(range(32, 256)) + bytes(range(32))
_RANKS = [_PREFERRED.index(byte) for byte in range(256)]


class OpenValue(NamedTuple):
    """A JSON value that has begun and not ended."""

    kind: str
    deadline: int | None = None  # the length of the output, in tokens, from which it should close


class Nesting(NamedTuple):
    """The state of a JSON parser that only tracks which values are open."""

    values: tuple[OpenValue, ...] = ()  # the outermost first
    escaping: bool = False  # whether a backslash in a string came last
    last: str = ""  # outside strings, the last character that is not a space

    @property
    def kind(self) -> str | None:
        """The kind of the innermost open value."""
        return self.values[-1].kind if self.values else None

    @property
    def is_quoted(self) -> bool:
        return self.kind in (STRING, KEY)

    def after(self, byte: int) -> "Nesting":
        """Return the state after one more byte of valid JSON."""
        values = self.values
        character = chr(byte)
        if self.is_quoted:
            if character == '"' and not self.escaping:
                return Nesting(values[:-1], last=character)
            return Nesting(values, escaping=character == "\\" and not self.escaping)
        if character == " ":
            return self
        if self.kind == BARE and character in ",]}":
            values = values[:-1]
        if character in "]}":
            values = values[:-1]
        elif character == '"':
            values += (OpenValue(KEY if self.kind == OBJECT and self.last != ":" else STRING),)
        elif character in (LIST, OBJECT):
            values += (OpenValue(character),)
        elif character not in ",:" and self.kind != BARE:
            values += (OpenValue(BARE),)
        return Nesting(values, last=character)


class TokenBytes:
    """A model's tokens as bytes, which is how a grammar reads them. The arrays are [vocab]."""

    def __init__(self, backbone: Backbone) -> None:
        vocabulary = backbone.vocabulary
        self.width = backbone.width
        spec = json.loads(vocabulary.tokenizer.backend_tokenizer.to_str())
        # With no other added token, a key such as "[MASK]" is spelt out. The end token is only for llguidance.
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        end = len(spec["model"]["vocab"])
        spec |= {"added_tokens": [{"id": end, "content": "<\0>", "special": True, **flags}]}
        spec |= {"padding": None, "truncation": None, "post_processor": None}
        try:
            self.tokenizer = LLTokenizer(json.dumps(spec), n_vocab=max(self.width, end + 1), eos_token=end)
        except ValueError as error:
            raise InputError(
                f"The tokens of {vocabulary.name} cannot spell a text exactly, which a schema or regex needs "
                f"({first_line(error)[:80]}). Choose a model with a byte-level tokenizer."
            ) from None
        self.bytes = [self.tokenizer.decode_bytes([token]) if token < end else b"" for token in range(self.width)]
        for token in vocabulary.added:
            if token < self.width and self.bytes[token].strip():  # runs of spaces are the only text among them
                self.bytes[token] = b""
        self.is_text = np.array([bool(spelling) for spelling in self.bytes])
        self.is_unbanned = self.is_text & backbone.bans.isfinite().cpu().numpy()  # by the model's family
        self.first_bytes = np.array([spelling[0] if spelling else 0 for spelling in self.bytes])
        self.has_quote = np.array([b'"' in spelling.replace(b'\\"', b"") for spelling in self.bytes])  # unescaped
        self.opens_quote = np.array([bool(_OPENING_QUOTE.search(spelling)) for spelling in self.bytes])
        self.string_ends = [self.bytes.index(end) for end in (b'"', b'",', b'"]', b'"}') if end in self.bytes]
        self.end = min(backbone.stop_ids, default=backbone.mask_id)  # sampled to end a text, and never written

    def spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self.bytes[token] for token in tokens)


_TOKEN_BYTES: WeakKeyDictionary[Backbone, TokenBytes] = WeakKeyDictionary()


class Grammar:
    """A grammar for one model. `lark` is its expression in llguidance's notation, and `source` the schema or regex."""

    def __init__(self, lark: str, source: str, is_json: bool, backbone: Backbone) -> None:
        if backbone not in _TOKEN_BYTES:
            _TOKEN_BYTES[backbone] = TokenBytes(backbone)
        self.tokens = _TOKEN_BYTES[backbone]
        self.is_json = is_json
        self.has_end_token = bool(backbone.stop_ids)
        self._lark = lark
        self._source = source
        self._matchers: dict[str, tuple[LLMatcher, LLMatcher]] = {}

    def matchers(self, lead: str = "") -> tuple[LLMatcher, LLMatcher]:
        """Return new matchers for the text after a fixed `lead`: one that reads tokens, and one that reads bytes."""
        if lead not in self._matchers:
            lark = f"start: {json.dumps(lead) if lead else ''} body\nbody: {self._lark}"
            self._matchers[lead] = _matcher(self.tokens.tokenizer, lark), _matcher(_byte_tokenizer(), lark)
        token_matcher, byte_matcher = self._matchers[lead]
        return token_matcher.deep_copy(), byte_matcher.deep_copy()

    def lead_after(self, prompt: str) -> str:
        """Return a space to put between the prompt's last word and a regex's match, or "" if none is needed."""
        if self.is_json or not prompt.rstrip(" ")[-1:].strip():  # the prompt is empty, or ends in a line break
            return ""
        _, byte_matcher = self.matchers()
        return "" if accepts(byte_matcher, b" ") else " "

    @cached_property
    def room(self) -> int:
        """The default length of an output, in tokens: what the grammar requires, and room for each free value."""
        _, byte_matcher = self.matchers()
        required, free_values = self.remaining(byte_matcher, Nesting())
        # The shortest text has no optional parts, so those are estimated from the source.
        optional = len(self.tokens.tokenizer.tokenize_str(self._source)) // 4
        free_values = max(free_values, self._source.count('"string"'))
        return min(MAX_NEW_TOKENS, required + optional + VALUE_TOKENS * (free_values + 2))

    def remaining(self, byte_matcher: LLMatcher, nesting: Nesting) -> tuple[int, int]:
        """Return about how many more tokens a text needs, and how many values of free length it has yet to begin."""
        ending = short_ending(byte_matcher, nesting if self.is_json else None)
        empty_values = ending.count(b'""') + ending.count(b"[]") + ending.count(b"{}")
        return len(self.tokens.tokenizer.tokenize_bytes(ending)), empty_values


def short_ending(byte_matcher: LLMatcher, nesting: Nesting | None) -> bytes:
    """Return a short way to finish a text from the matcher's state. `nesting` is None for a regex.

    It closes whatever can be closed. Within a pattern it takes the byte that it has used least, to get out of loops.
    """
    matcher = byte_matcher.deep_copy()
    ending = bytearray()
    times_used = Counter[int]()
    while len(ending) < _LONGEST_ENDING and not matcher.is_accepting():
        piece = matcher.compute_ff_bytes()  # what the grammar forces next
        if not piece:
            choices = next_bytes(matcher)
            if not choices:
                break
            if nesting and nesting.is_quoted and ord('"') in choices:
                choices = [ord('"')]
            piece = bytes([min(choices, key=lambda byte: (not 32 <= byte < 127, times_used[byte], _RANKS[byte]))])
            times_used.update(piece)
        matcher.consume_tokens(list(piece))
        ending += piece
        if nesting:
            for byte in piece:
                nesting = nesting.after(byte)
                if not nesting.is_quoted:
                    times_used.clear()
    return bytes(ending)


def fault_in(lark: str) -> str:
    """Return why no text can be written under a grammar, or "" if one can."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(lark)
    if is_error or messages:  # a warning is of a keyword that would be passed over
        return messages[0]
    matcher = _matcher(_byte_tokenizer(), lark)
    if len(matcher.compute_ff_bytes()) > _LONGEST_ENDING:
        return f"it contains itself without end, or fixes over {_LONGEST_ENDING:,} characters in a row"
    return "" if matcher.is_accepting() or next_bytes(matcher) else "no text can match it"


def allowed_by(matcher: LLMatcher) -> NDArray[np.bool_]:
    """Say which of the matcher's tokens may come next [vocab]."""
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0


def next_bytes(byte_matcher: LLMatcher) -> list[int]:
    return np.flatnonzero(allowed_by(byte_matcher)[:256]).tolist()


def accepts(byte_matcher: LLMatcher, text: bytes) -> bool:
    """Say whether these bytes may come next."""
    return byte_matcher.validate_tokens(list(text)) == len(text)


def advanced(matcher: LLMatcher, tokens: Sequence[int]) -> LLMatcher:
    """Return a copy of the matcher that has read these tokens."""
    matcher = matcher.deep_copy()
    matcher.consume_tokens(list(tokens))
    return matcher


def _matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    return LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
