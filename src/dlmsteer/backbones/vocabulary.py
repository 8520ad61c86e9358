"""A tokenizer, wrapped so that users' text can never turn into control tokens."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray
from tokenizers import Tokenizer

from dlmsteer.errors import InputError
from dlmsteer.files.caching import cached

_SLOT = re.compile("\0([0-9]+)\0")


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
        self.added = frozenset(tokenizer.added_tokens_decoder) | frozenset(tokenizer.all_special_ids)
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
        """The tokenizer, blind to the spellings of all added tokens except runs of spaces."""
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in spec["added_tokens"]:
            token["special"] = bool(token["content"].strip())
        plain = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
        plain.encode_special_tokens = True
        return plain

    @cached_property
    def texts(self) -> list[str]:
        """What each id adds to running text, with its leading space."""

        def spell() -> NDArray[np.uint8]:
            anchor = self.encode("a")
            start, pairs = len(self.decode(anchor)), [[*anchor, token] for token in range(self.size)]
            texts = [text[start:] for text in self._plain.decode_batch(pairs, skip_special_tokens=False)]
            return np.frombuffer(json.dumps(texts).encode(), np.uint8)

        return json.loads(cached(["texts", self.identity], spell).tobytes())

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        framed, bare = self.tokenizer.encode("a"), self.encode("a")
        start = framed.index(bare[0])
        return framed[:start], framed[start + len(bare) :]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode texts with no special tokens and no truncation."""
        return [encoding.ids for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def encode(self, text: str) -> list[int]:
        """Encode a text for the model to read."""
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
        """Return the text that `ids` add to the tokens `after`, with its leading space."""
        context = list(after[-8:])
        start = len(self._plain.decode(context, skip_special_tokens=False))
        return self._plain.decode([*context, *ids], skip_special_tokens=False)[start:]

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @cached_property
    def end_of_turn(self) -> EndOfTurn:
        if not self.has_chat_template:
            return EndOfTurn()
        turn = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "\0"}]
        ending = self.tokenizer.apply_chat_template(turn, tokenize=False).rpartition("\0")[2].strip()
        [first, *_] = self.tokenizer.encode(ending, add_special_tokens=False) or [None]
        return EndOfTurn(token=first) if first in self.added else EndOfTurn(text=ending.partition("\n")[0])

    def encode_chat(self, user: str, system: str | None, history: Sequence[tuple[str, str]] = ()) -> list[int]:
        """Encode a conversation up to the start of the answer, in which the model is not to think aloud."""
        turns = [*([] if system is None else [("system", system)]), *history, ("user", user)]
        messages = [{"role": role, "content": f"\0{number}\0"} for number, (role, _) in enumerate(turns)]
        try:
            frame = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        except TemplateError as error:
            raise InputError(f"The chat template of {self.name} refuses these messages: {error}") from None
        text, apart = "", list[int]()
        for number, part in enumerate(_SLOT.split(frame)):
            content = turns[int(part)][1].strip() if number % 2 else part
            apart += self.encode(content) if number % 2 else self.tokenizer.encode(part, add_special_tokens=False)
            text += content
        # The model was trained on conversations encoded whole. That will not do if a message spells a control token.
        whole = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        controls = [[token for token in ids if token in self.added] for ids in (whole, apart)]
        return whole if controls[0] == controls[1] else apart
