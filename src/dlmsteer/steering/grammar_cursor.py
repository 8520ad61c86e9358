"""Where one output stands in its grammar: what may come next, what must, and when an open value should close."""

from collections.abc import Sequence
from functools import reduce
from itertools import takewhile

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
    OpenValue,
    accepts,
    advanced,
    allowed_by,
    next_bytes,
)

_USUAL_TOKENS = 16  # what any value may take. With no end token, a model is urged to close a string from here on
_SLOPE = 0.5  # nats toward closing a value, for each token that it is overdue
_CERTAIN = 30.0  # nats, enough to settle a choice
_PROSE_SHARE = 0.25  # of the vocabulary. Where fewer tokens may come, the grammar does the writing
_SENTENCE_ENDS = list(b".!?")
_VALUE_STARTS = b'ntf"[-0123456789'  # of all but an object


class Cursor:
    """One output's state in its grammar. Only `take` and `take_forced` change it.

    An output must be whole before its room runs out. So each open value gets a deadline, after which it is biased more
    and more toward closing.
    """

    def __init__(self, grammar: Grammar, room: int, lead: str = "") -> None:
        """`room` is the most tokens that the output may have. `lead` is a space to write first, and not to return."""
        self._grammar = grammar
        self._tokens = grammar.tokens
        self._room = room
        self._lead = lead
        self._token_matcher, self._byte_matcher = grammar.matchers(lead)
        self._nesting = Nesting() if grammar.is_json else Nesting((OpenValue(STRING),))  # a match is one long string
        self.length = 0  # in tokens
        self._last_byte = 0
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
        """Whether it is in a string that may hold any words. An email address allows many tokens too, but no space."""
        is_open = self._nesting.kind == STRING and self.allowed.mean() > _PROSE_SHARE
        return bool(is_open and accepts(self._byte_matcher, b" "))

    @property
    def allowed(self) -> NDArray[np.bool_]:
        """The tokens that may come next [vocab]. Those that the model's family avoids come only if no other can."""
        if self._allowed is None:
            fitting = allowed_by(self._token_matcher)[: self._tokens.width]
            if self._token_matcher.is_error():
                fault = self._token_matcher.get_error().partition("\n")[0]
                raise InputError(f"Cannot go on under the schema or regex: {fault}. Simplify it.")
            unbanned = fitting & self._tokens.is_unbanned
            self._allowed = unbanned if unbanned.any() else fitting & self._tokens.is_text
        return self._allowed

    def restrict(self, logits: Tensor) -> None:
        """Mask `logits` [vocab] in place to the allowed tokens, and bias an overdue value toward closing.

        Where the string or the output may end, the token that ends it gets the probability of all forbidden tokens:
        a model that would write "} or a line break is done with its string, even if the schema has more keys.
        """
        bias = np.where(self.allowed, self._closing_bias(), np.float32(-np.inf))
        if self._grammar.is_json and self.is_in_prose:
            bias[self._tokens.opens_quote] -= 2 * _CERTAIN
        ending = self._ending_token()
        if ending is None:
            if not self.allowed.any():
                raise InputError("This model has no token for what the schema or regex needs next.")
            logits += upload(torch.from_numpy(bias), logits.device)
            return
        ending_bias = self._urgency if self.is_end(ending) else float(bias[ending])
        bias[ending] = -np.inf  # so that its own probability is in the sum below
        device_bias = upload(torch.from_numpy(bias), logits.device)
        forbidden_logit = logits.masked_fill(device_bias.isfinite(), -torch.inf).logsumexp(dim=0)
        logits += device_bias
        logits[ending] = forbidden_logit + ending_bias

    def _ending_token(self) -> int | None:
        """Return the plainest token that ends the output or its open string, if that may end here."""
        if self._byte_matcher.is_accepting():
            return self._tokens.end
        if not (self._grammar.is_json and self.is_in_prose):
            return None
        fitting = [token for token in self._tokens.string_ends if self.allowed[token]]
        if len(fitting) == 2:  # the bare quote, and the quote with the only mark that can follow it
            return fitting[1]
        return fitting[0] if fitting else None

    def closes(self, token: int) -> bool:
        """Say whether the token ends the string that it is in."""
        return self._grammar.is_json and bool(self._tokens.has_quote[token])

    def overruns(self, token: int) -> bool:
        """Say whether the token adds an optional item or object, though a deadline has passed or room is too short."""
        if not self._grammar.is_json:
            return False
        spelling = self._tokens.bytes[token]
        after = self._nesting
        for index, byte in enumerate(spelling):
            before = after
            after = before.after(byte)
            if before.is_quoted or byte in b" ]}":
                continue
            if byte == ord(",") or before.last in (LIST, OBJECT):  # it adds an item, where it might close instead
                *outer, container = after.values if byte == ord(",") else before.values
                outer_lists = [value for value in outer if value.kind == LIST]
                is_late = any(self._overdue(value) for value in [container, *outer_lists])
                alternatives = b"]}"
            elif byte == ord("{"):  # it opens an object, where it might give a simpler value
                is_late = False
                alternatives = _VALUE_STARTS
            else:
                continue
            is_optional = any(accepts(self._byte_matcher, spelling[:index] + bytes([other])) for other in alternatives)
            if is_optional and (is_late or self._is_too_deep(spelling[: index + 1], after)):
                return True
        return False

    def _is_too_deep(self, spelling: bytes, nesting: Nesting) -> bool:
        """Say whether these bytes lead into objects within objects that the room left could not finish."""
        if sum(value.kind == OBJECT for value in nesting.values) < 2:
            return False
        required, free_values = self._grammar.remaining(advanced(self._byte_matcher, spelling), nesting)
        return self.length + required + VALUE_TOKENS * (free_values + 1) > self._room

    def rest_of_word(self, token: int) -> list[int]:
        """Return the tokens that the grammar would add to the word that this one begins, as in an enum."""
        if self.is_in_prose:
            return []
        word = [token]
        for forced in advanced(self._token_matcher, word).compute_ff_tokens():
            if self.closes(word[-1]):
                break
            word.append(forced)
        return word[1:]

    def take(self, token: int) -> None:
        """Move past a token."""
        if self.is_end(token):
            self.is_over = True
            return
        spelling = self._tokens.bytes[token]
        self._token_matcher.consume_token(token)
        self._byte_matcher.consume_tokens(list(spelling))
        if self._grammar.is_json:
            self._nesting = reduce(Nesting.after, spelling, self._nesting)
        self.length += 1
        self._last_byte = spelling[-1]
        self._allowed = None
        self.is_over = self._byte_matcher.is_accepting() and not next_bytes(self._byte_matcher.deep_copy())

    def take_forced(self, *, at_start: bool = False) -> list[int]:
        """Take and return the tokens that must come next. `at_start`, leave the model at least one to write."""
        forced = [] if self.is_over else self._token_matcher.compute_ff_tokens()[: self._room]
        if at_start and forced and (len(forced) == self._room or advanced(self._token_matcher, forced).is_accepting()):
            forced.pop()
        taken = list(takewhile(lambda token: self._tokens.is_text[token], forced))
        for token in taken:
            self.take(token)
        if not self.is_over and any(value.deadline is None for value in self._nesting.values):
            self._set_deadlines()
        return taken

    def _set_deadlines(self) -> None:
        """Give each new value a share of the spare room: half for a list or object, and an even share for a string."""
        required, free_values = self._grammar.remaining(self._byte_matcher, self._nesting)
        spare = self._room - self.length - required
        shares = {OBJECT: spare // 2, LIST: spare // 2, STRING: spare // (free_values + 2), KEY: 0, BARE: 0}
        if not self._grammar.has_end_token:
            shares |= {LIST: min(spare // 2, 2 * _USUAL_TOKENS), STRING: 0}
        values = tuple(
            OpenValue(kind, deadline or self.length + max(_USUAL_TOKENS, shares[kind]))
            for kind, deadline in self._nesting.values
        )
        self._nesting = self._nesting._replace(values=values)

    def _overdue(self, value: OpenValue) -> int:
        """Return by how many tokens a value is past its deadline."""
        return 0 if value.deadline is None else max(0, self.length - value.deadline)

    @property
    def _urgency(self) -> float:
        """The nats toward closing the innermost value."""
        return _SLOPE * self._overdue(self._nesting.values[-1]) if self._nesting.values else 0.0

    def _closing_bias(self) -> NDArray[np.float32]:
        """Return the bias [vocab] toward closing an overdue string or number, at a sentence's end if it has one."""
        tokens = self._tokens
        urgency = np.float32(self._urgency)
        if not urgency or self._nesting.kind in (LIST, OBJECT) or self._byte_matcher.is_accepting():
            return np.zeros(tokens.width, np.float32)
        if self._nesting.kind == BARE:
            return urgency * np.isin(tokens.first_bytes, list(b",]}"))
        if not (self._grammar.is_json and accepts(self._byte_matcher, b'"')):  # a pattern is not yet matched
            return urgency * np.isin(tokens.first_bytes, self._advancing_bytes())
        if not self.is_in_prose:
            return urgency * tokens.has_quote
        if self._last_byte in _SENTENCE_ENDS:
            return np.float32(_CERTAIN) * (tokens.first_bytes == ord('"'))
        # In mid-sentence, a full stop gets its chance before the quote does.
        quote_urgency = max(np.float32(0), urgency - np.float32(_SLOPE * _USUAL_TOKENS))
        return np.where(np.isin(tokens.first_bytes, _SENTENCE_ENDS), urgency, quote_urgency * tokens.has_quote)

    def _advancing_bytes(self) -> list[int]:
        """Return the ASCII bytes that finish a pattern or lead on to its next part, as the @ of an email does."""
        allowed_now = next_bytes(self._byte_matcher)
        advancing = []
        for byte in allowed_now:
            if byte < 128 and byte != ord("\\"):
                matcher = advanced(self._byte_matcher, [byte])
                if matcher.is_accepting() or set(next_bytes(matcher)).difference(allowed_now):
                    advancing.append(byte)
        return advancing
