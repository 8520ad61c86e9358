"""A tokenizer, wrapped so that users' text can never turn into control tokens."""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers import Tokenizer

from dlmsteer.errors import InputError
from dlmsteer.io.storage import cached_json

Turn = tuple[str, str]  # a role and its message

_PRIVATE_USE = 0xF0000  # the first code point of one of Unicode's private use areas
# Some templates write the date, but a seed must give one text on any day. transformers lets no function into a
# template, so this macro goes before it and hides the real clock.
_FIXED_CLOCK = """{% macro strftime_now(format) %}{% set date = namespace(text=format) %}
{% for code, value in date_codes.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}
{{ date.text }}{% endmacro %}
"""
_DATE_CODES = {f"%{code}": datetime(2026, 1, 1).strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpRSTxXyYzZ"}
_DATE_CODES |= {"%-d": "1", "%-m": "1"}


class EndOfTurn(NamedTuple):
    """How a chat template ends an answer: with a control token, or else with plain text."""

    token: int | None = None
    text: str = ""


class Vocabulary:
    """Encoding and decoding for one model, and what its token ids mean."""

    def __init__(self, tokenizer: Any, name: str) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(f"{name} has no fast tokenizer (tokenizer.json), which dlmsteer needs.")
        self.tokenizer = tokenizer
        self.name = name
        self.ids: dict[str, int] = tokenizer.get_vocab()
        self.added = frozenset(tokenizer.added_tokens_decoder) | frozenset(tokenizer.all_special_ids)  # control tokens
        if len(self.ids) <= len(self.added):
            raise InputError(f"The tokenizer of {name} is empty. Add its tokenizer.json or vocabulary files.")
        self.size = max(self.ids.values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for two tokenizers exactly when their ids mean the same."""
        return hashlib.sha256(json.dumps(sorted(self.ids.items())).encode()).hexdigest()

    @cached_property
    def identity(self) -> str:
        """A hash of all that the tokenizer does, under which to cache what is derived from it."""
        return hashlib.sha256(self.tokenizer.backend_tokenizer.to_str().encode()).hexdigest()

    @cached_property
    def _plain(self) -> Tokenizer:
        """The tokenizer, changed to read an added token's spelling as ordinary text. Runs of spaces stay tokens."""
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in spec["added_tokens"]:
            token["special"] = bool(token["content"].strip())
        plain = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
        plain.encode_special_tokens = True
        return plain

    @cached_property
    def texts(self) -> list[str]:
        """What each id adds to running text, with its leading space."""

        def spell() -> list[str]:
            anchor = self.encode("a")  # at the start of a text, a token would lose its space
            start = len(self.decode(anchor))
            pairs = [[*anchor, token] for token in range(self.size)]
            return [text[start:] for text in self._plain.decode_batch(pairs, skip_special_tokens=False)]

        return cached_json("derived", ["texts", self.identity], spell)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        framed = self.tokenizer.encode("a")
        bare = self.encode("a")
        start = framed.index(bare[0])
        return framed[:start], framed[start + len(bare) :]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode texts with no special tokens and no truncation."""
        return [encoding.ids for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def encode(self, text: str) -> list[int]:
        """Encode a text for the model to read. A control token that it spells is encoded letter by letter."""
        ids: list[int] = []
        for token in self.encode_all([text])[0]:
            if token in self.added and token != self.tokenizer.unk_token_id:
                # SentencePiece vocabularies also list control tokens among their ordinary pieces.
                spelling = self.tokenizer.convert_ids_to_tokens(token)
                if spelling.strip():
                    ids += [piece for pieces in self.encode_all(list(spelling)) for piece in pieces]
                    continue
            ids.append(token)
        return ids

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """Return the text that `ids` add, with its leading space, when they come `after` those other tokens."""
        context = list(after[-8:])
        start = len(self._plain.decode(context, skip_special_tokens=False))
        return self._plain.decode([*context, *ids], skip_special_tokens=False)[start:]

    @cached_property
    def has_chat_template(self) -> bool:
        """Whether it can chat. A base model may have its chat model's template, but not the token that ends a turn."""
        return bool(self.tokenizer.chat_template) and not re.fullmatch(r"<\S+>", self.end_of_turn.text)

    @cached_property
    def end_of_turn(self) -> EndOfTurn:
        if not self.tokenizer.chat_template:
            return EndOfTurn()
        ending = self._render([("user", "a"), ("assistant", "\0")], to_answer=False).rpartition("\0")[2].strip()
        first = next(iter(self.tokenizer.encode(ending, add_special_tokens=False)), None)
        return EndOfTurn(token=first) if first in self.added else EndOfTurn(text=ending.partition("\n")[0])

    def encode_chat(self, user: str, system: str | None, history: Sequence[Turn] = ()) -> list[int]:
        """Encode a conversation up to the start of the answer, as the model's template writes it."""
        turns = [*history, ("user", user)]
        if system is not None and self._takes_system:
            turns.insert(0, ("system", system))
        elif system:
            first = [role for role, _ in turns].index("user")
            turns[first] = "user", f"{system}\n\n{turns[first][1]}"
        # The model was trained on conversations encoded whole. That will not do if a message spells a control token.
        whole = self.tokenizer.encode(self._render(turns), add_special_tokens=False, verbose=False)
        parts = self._split_at_controls(turns)
        controls = set(self._controls.values())
        if [token for token in whole if token in controls] == [part for part in parts if isinstance(part, int)]:
            return whole
        return [token for part in parts for token in ([part] if isinstance(part, int) else self.encode(part))]

    def _split_at_controls(self, turns: Sequence[Turn]) -> list[str | int]:
        """Return the prompt as texts, and between them the ids of the control tokens that the template itself wrote.

        Each character that could open a control token is swapped for an unused one while the template runs. To hide
        whole spellings would not do, since a template may cut a message and so join the halves of one.
        """
        used = {character for _, content in turns for character in content}
        unused = (chr(code) for code in count(_PRIVATE_USE) if chr(code) not in used)
        swaps = dict(zip({spelling[0] for spelling in self._controls}, unused, strict=False))
        hide = str.maketrans(swaps)
        show = str.maketrans({new: old for old, new in swaps.items()})
        prompt = self._render([(role, content.translate(hide)) for role, content in turns])
        longest_first = sorted(self._controls, key=len, reverse=True)
        any_control = "|".join(map(re.escape, longest_first)) or "(?!)"
        parts = re.split(f"({any_control})", prompt)  # the odd parts are control tokens
        return [self._controls[part] if number % 2 else part.translate(show) for number, part in enumerate(parts)]

    @cached_property
    def _controls(self) -> dict[str, int]:
        """The control tokens by their spellings. Runs of spaces and the unknown token are left out: text has those."""
        unknown = {self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id}  # Granite has one token for both
        tokens = sorted(self.added - unknown)
        spellings = self.tokenizer.convert_ids_to_tokens(tokens)
        return {spelling: token for spelling, token in zip(spellings, tokens, strict=True) if spelling.strip()}

    @cached_property
    def _takes_system(self) -> bool:
        """Whether the template writes a system message. Some refuse one, and some drop it."""
        try:
            return "\0" in self._render([("system", "\0"), ("user", "a")])
        except InputError:
            return False

    def _render(self, turns: Sequence[Turn], *, to_answer: bool = True) -> str:
        """Apply the chat template, on a fixed date. A model that can think aloud is asked not to."""
        messages = [{"role": role, "content": content} for role, content in turns]
        options = {"add_generation_prompt": to_answer, "enable_thinking": False, "date_codes": _DATE_CODES}
        template = _FIXED_CLOCK + self.tokenizer.get_chat_template()
        try:
            return self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except TemplateError as error:
            raise InputError(f"The chat template of {self.name} refuses these messages: {error}") from None
