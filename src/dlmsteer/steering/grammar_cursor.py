"""Where one output stands in its grammar: what may come next, what must, and when an open value should close."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dlmsteer.errors import InputError
from dlmsteer.models.kernels.tensors import upload
from dlmsteer.steering.grammar import (
    BARE,
    KEY,
    LIST,
    OBJECT,
    STRING,
    VALUE_TOKENS,
    Grammar,
    Nesting,
    Open,
    allowed_by,
    next_bytes,
)

_USUAL_TOKENS = 16  # what any value may take. With no end token, a model is urged to close a string from here on
_SLOPE = 0.5  # nats toward closing a value, for each token that it is overdue
_CERTAIN = 30.0  # nats
_PROSE_SHARE = 0.25  # of the vocabulary. Where fewer tokens may come, the grammar does the writing
_SENTENCE_ENDS = list(b".!?")
_VALUE_STARTS = b'ntf"[-0123456789'  # of all but an object


class Cursor:
    """Only `take` and `take_fixed` change it."""

    def __init__(self, grammar: Grammar, room: int, lead: str = "") -> None:
        """`room` is the most tokens that the output may have."""
        self._grammar, self._tokens, self._room, self._lead = grammar, grammar.tokens, room, lead
        self._by_token, self._by_byte = grammar.matchers(lead)
        self._nesting = Nesting() if grammar.is_json else Nesting((Open(STRING),))  # a match is one long string
        self.length, self._last_byte = 0, 0
        self._allowed: NDArray[np.bool_] | None = None
        self.is_over = False

    def text_of(self, tokens: Sequence[int]) -> str:
        return self._tokens.spell(tokens).decode(errors="replace").removeprefix(self._lead)

    def is_end(self, token: int) -> bool:
        return token == self._tokens.end

    @property
    def is_in_key(self) -> bool:
        return self._nesting.kind == KEY

    @property
    def is_in_prose(self) -> bool:
        """Whether the model is free to write words. An address leaves it many tokens too, but no space."""
        is_open = self._nesting.kind == STRING and self.allowed.mean() > _PROSE_SHARE
        return bool(is_open and self._by_byte.validate_tokens(list(b" ")))

    @property
    def allowed(self) -> NDArray[np.bool_]:
        """The tokens that may come next [vocab]. Those that the model's family avoids come only if no other can."""
        if self._allowed is None:
            fitting = allowed_by(self._by_token)[: self._tokens.width]
            if self._by_token.is_error():
                fault = self._by_token.get_error().partition("\n")[0]
                raise InputError(f"Cannot go on under the schema or regex: {fault}. Simplify it.")
            usual = fitting & self._tokens.is_usual
            self._allowed = usual if usual.any() else fitting & self._tokens.is_text
        return self._allowed

    def restrict(self, logits: Tensor) -> None:
        """Change `logits` [vocab] in place.

        Where a text may end, to want a token that cannot come is to want its end: a model that would write "} or a line
        break is done with its string, even if the schema has more keys.
        """
        bias, ending = np.where(self.allowed, self._urge(), np.float32(-np.inf)), self._ending()
        if self._grammar.is_json and self.is_in_prose:
            bias[self._tokens.opens_quote] -= 2 * _CERTAIN
        if ending is None and not self.allowed.any():
            raise InputError("This model has no token for what the schema or regex needs next.")
        if ending is None:
            logits += upload(torch.from_numpy(bias), logits.device)
            return
        urge = self._urgency if self.is_end(ending) else float(bias[ending])
        bias[ending] = -np.inf
        on_device = upload(torch.from_numpy(bias), logits.device)
        refused = logits.masked_fill(on_device.isfinite(), -torch.inf).logsumexp(dim=0)
        logits += on_device
        logits[ending] = refused + urge

    def _ending(self) -> int | None:
        """Return the plainest token that ends the output or its open string, if that may end here."""
        if self._by_byte.is_accepting():
            return self._tokens.end
        if not (self._grammar.is_json and self.is_in_prose):
            return None
        fitting = [token for token in self._tokens.closers if self.allowed[token]]
        return fitting[-1 if len(fitting) == 2 else 0] if fitting else None  # with what follows, if that is no choice

    def closes(self, token: int) -> bool:
        """Say whether the token ends the string that it is in."""
        return self._grammar.is_json and bool(self._tokens.has_quote[token])

    def overruns(self, token: int) -> bool:
        """Say whether the token adds an item or opens an object that there is no room for, where it need not."""
        nesting, spelling = self._nesting, self._tokens.bytes[token]
        for place, byte in enumerate(spelling if self._grammar.is_json else b""):
            before, nesting = nesting, nesting.after(byte)
            if before.is_quoted or byte in b" ]}":
                continue
            if byte == ord(",") or before.last in (LIST, OBJECT):
                *outer, own = (nesting if byte == ord(",") else before).values
                is_late = any(map(self._overdue, [own, *(each for each in outer if each.kind == LIST)]))
                others = b"]}"
            elif byte == ord("{"):
                is_late, others = False, _VALUE_STARTS
            else:
                continue
            can_avoid = any(self._by_byte.validate_tokens([*spelling[:place], each]) > place for each in others)
            if can_avoid and (is_late or self._is_too_deep(spelling[: place + 1], nesting)):
                return True
        return False

    def _is_too_deep(self, spelling: bytes, nesting: Nesting) -> bool:
        """Say whether these bytes lead into objects within objects that the room left could not finish."""
        if sum(each.kind == OBJECT for each in nesting.values) < 2:
            return False
        matcher = self._by_byte.deep_copy()
        matcher.consume_tokens(list(spelling))
        fixed, values = self._grammar.remaining(matcher, nesting)
        return self.length + fixed + VALUE_TOKENS * (values + 1) > self._room

    def rest_of_word(self, token: int) -> list[int]:
        """Return the tokens that the grammar would add to the word that this one begins, as in an enum."""
        if self.is_in_prose:
            return []
        matcher = self._by_token.deep_copy()
        matcher.consume_token(token)
        rest: list[int] = []
        for each in matcher.compute_ff_tokens():
            if self.closes(rest[-1] if rest else token):
                break
            rest.append(each)
        return rest

    def take(self, token: int) -> None:
        if self.is_end(token):
            self.is_over = True
            return
        spelling = self._tokens.bytes[token]
        self._by_token.consume_token(token)
        self._by_byte.consume_tokens(list(spelling))
        for byte in spelling if self._grammar.is_json else b"":
            self._nesting = self._nesting.after(byte)
        self.length, self._last_byte, self._allowed = self.length + 1, spelling[-1], None
        self.is_over = self._by_byte.is_accepting() and not next_bytes(self._by_byte.deep_copy())

    def take_fixed(self, *, first: bool = False) -> list[int]:
        """Take and return the tokens that must come next. At `first`, one at least is left for the model to write."""
        fixed = [] if self.is_over else self._by_token.compute_ff_tokens()[: self._room]
        if first and fixed and (len(fixed) == self._room or self._ends_with(fixed)):
            fixed.pop()
        taken = []
        for token in fixed:
            if not self._tokens.is_text[token]:
                break
            self.take(token)
            taken.append(token)
        if not self.is_over and any(each.due is None for each in self._nesting.values):
            self._nesting = self._nesting._replace(values=self._with_dues())
        return taken

    def _ends_with(self, tokens: list[int]) -> bool:
        matcher = self._by_token.deep_copy()
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def _with_dues(self) -> tuple[Open, ...]:
        """Share out the room that is left: a list may take half, and a string as much as each value still to come."""
        fixed, values = self._grammar.remaining(self._by_byte, self._nesting)
        spare = self._room - self.length - fixed
        shares = {OBJECT: spare // 2, LIST: spare // 2, STRING: spare // (values + 2), KEY: 0, BARE: 0}
        if not self._grammar.has_end_token:
            shares |= {LIST: min(spare // 2, 2 * _USUAL_TOKENS), STRING: 0}
        return tuple(
            each._replace(due=self.length + max(_USUAL_TOKENS, shares[each.kind])) if each.due is None else each
            for each in self._nesting.values
        )

    def _overdue(self, value: Open) -> int:
        return 0 if value.due is None else max(0, self.length - value.due)

    @property
    def _urgency(self) -> float:
        return _SLOPE * self._overdue(self._nesting.values[-1]) if self._nesting.values else 0.0

    def _urge(self) -> NDArray[np.float32]:
        """Return the bias [vocab] toward closing an overdue string or number, at a sentence's end if it has one."""
        tokens, urgency = self._tokens, np.float32(self._urgency)
        if not urgency or self._nesting.kind in (LIST, OBJECT) or self._by_byte.is_accepting():
            return np.zeros(tokens.width, np.float32)
        if self._nesting.kind == BARE:
            return urgency * np.isin(tokens.first_bytes, list(b",]}"))
        if not (self._grammar.is_json and self._by_byte.validate_tokens(list(b'"'))):
            return urgency * np.isin(tokens.first_bytes, self._turning_bytes())
        if self._last_byte in _SENTENCE_ENDS and self.is_in_prose:
            return np.float32(_CERTAIN) * (tokens.first_bytes == ord('"'))
        if not self.is_in_prose:
            return urgency * tokens.has_quote
        late = max(np.float32(0), urgency - np.float32(_SLOPE * _USUAL_TOKENS))  # a full stop gets its chance first
        return np.where(np.isin(tokens.first_bytes, _SENTENCE_ENDS), urgency, late * tokens.has_quote)

    def _turning_bytes(self) -> list[int]:
        """Return the bytes that lead on to another part of a pattern, as the @ of an address does."""
        now, turning = next_bytes(self._by_byte), []
        for byte in now:
            if byte < 128 and byte != ord("\\"):
                matcher = self._by_byte.deep_copy()
                matcher.consume_token(byte)
                turning += [byte] if matcher.is_accepting() or not set(next_bytes(matcher)) <= set(now) else []
        return turning
