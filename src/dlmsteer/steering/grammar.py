"""A grammar that is compiled for one model, and the shortest way to finish a text under it."""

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


class Open(NamedTuple):
    kind: str
    due: int | None = None  # the length of the output, in tokens, from which it should close


class Nesting(NamedTuple):
    values: tuple[Open, ...] = ()  # the outermost first
    escaping: bool = False
    last: str = ""  # outside strings, the last character that is not a space

    @property
    def kind(self) -> str | None:
        return self.values[-1].kind if self.values else None

    @property
    def is_quoted(self) -> bool:
        return self.kind in (STRING, KEY)

    def after(self, byte: int) -> "Nesting":
        values, character = self.values, chr(byte)
        if self.is_quoted:
            if character == '"' and not self.escaping:
                return Nesting(values[:-1], last=character)
            return Nesting(values, character == "\\" and not self.escaping)
        if character == " ":
            return self
        if self.kind == BARE and character in ",]}":
            values = values[:-1]
        if character in "]}":
            values = values[:-1]
        elif character == '"':
            values += (Open(KEY if self.kind == OBJECT and self.last != ":" else STRING),)
        elif character in "[{":
            values += (Open(character),)
        elif character not in ",:" and self.kind != BARE:
            values += (Open(BARE),)
        return Nesting(values, last=character)


VALUE_TOKENS = 64  # the room for each string, list and open object, where no length is given
_LONGEST_OUTLINE = 4096  # bytes
_OPENING_QUOTE = re.compile(rb'^[^"]*[ ,:(\[{]"')  # in prose it begins a quotation, but in JSON it would end the string
_PREFERRED = b']},"0123456789tfn[{' + bytes(range(ord("a"), ord("z") + 1)) + bytes(range(32, 256)) + bytes(range(32))
_RANKS = [_PREFERRED.index(byte) for byte in range(256)]


class Tokens:
    """A model's tokens as bytes. The arrays are [vocab]."""

    def __init__(self, backbone: Backbone) -> None:
        vocabulary, self.width = backbone.vocabulary, backbone.width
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
        self.is_text = np.array([bool(each) for each in self.bytes])
        self.is_usual = self.is_text & backbone.bans.isfinite().cpu().numpy()
        self.first_bytes = np.array([each[0] if each else 0 for each in self.bytes])
        self.has_quote = np.array([b'"' in each.replace(b'\\"', b"") for each in self.bytes])
        self.opens_quote = np.array([bool(_OPENING_QUOTE.search(each)) for each in self.bytes])
        self.closers = [self.bytes.index(each) for each in (b'"', b'",', b'"]', b'"}') if each in self.bytes]
        self.end = min(backbone.stop_ids, default=backbone.mask_id)  # drawn to end a text, and never written

    def spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self.bytes[token] for token in tokens)


_TOKENS: WeakKeyDictionary[Backbone, Tokens] = WeakKeyDictionary()


class Grammar:
    def __init__(self, lark: str, source: str, is_json: bool, backbone: Backbone) -> None:
        if backbone not in _TOKENS:
            _TOKENS[backbone] = Tokens(backbone)
        self.tokens, self.is_json, self._lark, self._source = _TOKENS[backbone], is_json, lark, source
        self.has_end_token = bool(backbone.stop_ids)
        self._matchers: dict[str, tuple[LLMatcher, LLMatcher]] = {}

    def matchers(self, lead: str = "") -> tuple[LLMatcher, LLMatcher]:
        """Return new matchers for the text after a fixed `lead`: one that reads tokens, and one that reads bytes."""
        if lead not in self._matchers:
            lark = f"start: {json.dumps(lead) if lead else ''} body\nbody: {self._lark}"
            self._matchers[lead] = _matcher(self.tokens.tokenizer, lark), _matcher(_bytes(), lark)
        by_token, by_byte = self._matchers[lead]
        return by_token.deep_copy(), by_byte.deep_copy()

    def lead_after(self, prompt: str) -> str:
        """Return the space that parts a match from the word before it, unless the pattern may begin with its own."""
        is_needed = not self.is_json and prompt.rstrip(" ")[-1:].strip()
        return " " if is_needed and not self.matchers()[1].validate_tokens(list(b" ")) else ""

    @cached_property
    def room(self) -> int:
        """The length that suits it, in tokens. The source stands in for the parts that may be left out."""
        fixed, values = self.remaining(self.matchers()[1], Nesting())
        optional = len(self.tokens.tokenizer.tokenize_str(self._source)) // 4
        return min(MAX_NEW_TOKENS, fixed + optional + VALUE_TOKENS * (max(values, self._source.count('"string"')) + 2))

    def remaining(self, by_byte: LLMatcher, nesting: Nesting) -> tuple[int, int]:
        """Return about how many more tokens a text needs, and how many values of open length it has yet to begin."""
        rest = outline(by_byte, nesting if self.is_json else None)
        return len(self.tokens.tokenizer.tokenize_bytes(rest)), sum(map(rest.count, (b'""', b"[]", b"{}")))


def outline(by_byte: LLMatcher, nesting: Nesting | None) -> bytes:
    """Return a short way to finish: close what can be closed, and within a pattern try each byte in turn."""
    matcher, rest, used = by_byte.deep_copy(), bytearray(), Counter[int]()
    while len(rest) < _LONGEST_OUTLINE and not matcher.is_accepting():
        if not (more := matcher.compute_ff_bytes()):
            if not (choices := next_bytes(matcher)):
                break
            if nesting and nesting.is_quoted and ord('"') in choices:
                choices = [ord('"')]
            more = bytes([min(choices, key=lambda byte: (not 32 <= byte < 127, used[byte], _RANKS[byte]))])
            used.update(more)
        matcher.consume_tokens(list(more))
        rest += more
        for byte in more:
            if nesting and not (nesting := nesting.after(byte)).is_quoted:
                used.clear()
    return bytes(rest)


def next_bytes(by_byte: LLMatcher) -> list[int]:
    return np.flatnonzero(allowed_by(by_byte)[:256]).tolist()


def allowed_by(matcher: LLMatcher) -> NDArray[np.bool_]:
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0


def fault_in(lark: str) -> str:
    """Return why no text can be written under a grammar, or nothing."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(lark)
    if is_error or messages:  # a warning is of a keyword that would be passed over
        return messages[0]
    matcher = _matcher(_bytes(), lark)
    if len(matcher.compute_ff_bytes()) > _LONGEST_OUTLINE:
        return f"it contains itself without end, or fixes over {_LONGEST_OUTLINE:,} characters in a row"
    return "" if matcher.is_accepting() or next_bytes(matcher) else "no text can match it"


def _matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    return LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
