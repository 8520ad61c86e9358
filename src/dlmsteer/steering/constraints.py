"""Words that must never appear, however they are split into tokens, and words that must appear."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property
from typing import Any

import jsonschema
import regex
import torch
from llguidance import regex_to_lark
from pydantic import ValidationError
from referencing import Registry
from torch import Tensor
from torch.nn.functional import pad

from dlmsteer.config import Config
from dlmsteer.errors import InputError, first_line, listing
from dlmsteer.io.rows import check_text
from dlmsteer.models.backbone import Backbone
from dlmsteer.options import Schema
from dlmsteer.steering.base import Control, Prompt, Steering, TokenContext, View, completes_match
from dlmsteer.steering.grammar import Grammar, fault_in
from dlmsteer.steering.prose import Endings
from dlmsteer.text.words import literal, tidy, word_pattern

MAX_BANS = 10_000
_MAX_CHARACTERS = 100
_JSON_ESCAPE = regex.compile(r"\\(?:[nrtbf]|u00[0-9a-fA-F]{2})")  # it parts two words, though it ends in a letter


@dataclass(frozen=True, eq=False, kw_only=True)
class WordBan(Steering):
    words: tuple[str, ...]

    @cached_property
    def pattern(self) -> regex.Pattern[str]:
        return word_pattern(literal(self.words))

    def identity(self) -> object:
        return ["WordBan", *self.words]

    def forbidden(self, text: str) -> list[str]:
        return self.pattern.findall(text)

    def bind(self, backbone: Backbone, config: Config) -> Control:
        return _Banning(self.pattern, backbone, max(len(word.encode()) for word in self.words) + 2)


def word_bans(words: Iterable[str]) -> tuple[Steering, ...]:
    listed = tuple(word.strip() for word in words)
    if len(listed) > MAX_BANS or not all(0 < len(word) <= _MAX_CHARACTERS for word in listed):
        raise InputError(f"Ban at most {MAX_BANS:,} words or phrases, each of 1 to {_MAX_CHARACTERS} characters.")
    return (WordBan("", words=listed),) if listed else ()


@dataclass
class _Banning(Control):
    """Refuses a token that completes a banned word. A mask counts as a word's end, so none slips in later."""

    pattern: regex.Pattern[str]
    backbone: Backbone
    reach: int  # tokens to read on each side
    limited = False  # a ban holds whatever asks for the word

    def allows(self, token: int, context: TokenContext) -> bool:
        def matches(tokens: list[int]) -> int:
            text = tidy(self.backbone.vocabulary.decode(tokens))
            return max(len(self.pattern.findall(each)) for each in {text, _JSON_ESCAPE.sub(" ", text)})

        return token in self.backbone.stop_ids or not completes_match(token, context, self.reach, matches)


MAX_INCLUDES = 16
_FIRST_BOOST = 2.0  # nats, at the start
_LAST_BOOST = 12.0  # when the text has its usual length
_USUAL_TOKENS = 14  # in a sentence
_CERTAIN = 50.0  # nats, for the rest of a word that has begun, and against stopping early


@dataclass(frozen=True, eq=False, kw_only=True)
class WordInclusion(Steering):
    """Tells the model of the words, and boosts each more the longer it is missing."""

    words: tuple[str, ...]

    @cached_property
    def patterns(self) -> list[regex.Pattern[str]]:
        return [word_pattern(literal([word])) for word in self.words]

    def fault(self, text: str) -> str | None:
        pairs = zip(self.words, self.patterns, strict=True)
        missing = [repr(word) for word, pattern in pairs if not pattern.search(tidy(text))]
        remedy = "Allow a longer text, or try another seed."
        return f"The text ended without {listing(missing)}. {remedy}" if missing else None

    def identity(self) -> object:
        return ["WordInclusion", *self.words]

    def reword(self, prompt: Prompt) -> Prompt:
        listed = ", ".join(self.words)
        if prompt.chat:
            return prompt._replace(text=f"{prompt.text}\nUse these words: {listed}.")
        return prompt._replace(text=f"This is a story about {' and '.join(self.words)}. {prompt.text}")

    def bind(self, backbone: Backbone, config: Config) -> Control:
        process = "simplex" if config.simplex else backbone.process
        if process != "masked":
            raise InputError(f"This model uses the {process} process, which cannot be made to include a word.")
        for word in self.words:
            if not backbone.bans[backbone.vocabulary.encode(f" {word}")].isfinite().all():
                raise InputError(f"{word!r} cannot be included: it is spelt with tokens that this model never writes.")
        return _Including(self.words, backbone, config)


def word_inclusions(words: Iterable[str]) -> tuple[Steering, ...]:
    listed = tuple(dict.fromkeys(" ".join(tidy(check_text(word)).split()) for word in words))
    if len(listed) > MAX_INCLUDES or not all(0 < len(word) <= _MAX_CHARACTERS for word in listed):
        raise InputError(f"Include at most {MAX_INCLUDES} words or phrases, each of 1 to {_MAX_CHARACTERS} characters.")
    return (WordInclusion("", words=listed),) if listed else ()


class _Including(Control):
    limited = False  # the floor would keep out a word that the model does not expect

    def __init__(self, words: Sequence[str], backbone: Backbone, config: Config) -> None:
        self._backbone = backbone
        self._endings = Endings(backbone, config)
        # Each word as it is boosted, and then as it may come of itself.
        forms = [[f" {word}", word, f" {word[0].upper()}{word[1:]}", f"{word[0].upper()}{word[1:]}"] for word in words]
        self._spellings = [[backbone.vocabulary.encode(form) for form in cases] for cases in forms]
        self._stops = torch.tensor(sorted(backbone.stop_ids), dtype=torch.long, device=backbone.device)
        room = config.max_new_tokens - sum(len(spellings[0]) for spellings in self._spellings)
        self._due = max(1, min(0.7 * room, _USUAL_TOKENS * (config.sentences or 2)))

    def bias(self, view: View, logits: Tensor) -> Tensor:
        written = view.tokens.masked_fill(~view.written, -1)
        boost = _FIRST_BOOST + (_LAST_BOOST - _FIRST_BOOST) * view.written.sum(dim=1) / self._due  # [sequences]
        bias = torch.zeros_like(logits)
        lacking = torch.zeros_like(view.owners, dtype=torch.bool)
        for spellings in self._spellings:
            is_behind = torch.stack([_follows(written, tokens) for tokens in spellings]).any(dim=0).cumsum(dim=1) > 0
            missing = ~is_behind[view.owners, -1]  # [positions]
            lacking |= ~is_behind[view.owners, view.positions]  # an end at this position would cut the word off
            bias[:, spellings[0][0]] += missing * boost[view.owners]
            for size, token in enumerate(spellings[0][1:], 1):
                has_begun = _follows(written, spellings[0][:size])[view.owners, view.positions]
                bias[:, token] += _CERTAIN * (has_begun & missing)
        bias[:, self._stops] -= _CERTAIN * lacking[:, None]
        return bias + _CERTAIN * self._endings.hold(view, lacking)

    def allows(self, token: int, context: TokenContext) -> bool:
        """Refuse to start a word that has no room for all of its tokens, or to join letters to its end."""
        for [tokens, *_] in self._spellings:
            if self._joins(token) and list(context.before[-len(tokens) :]) == tokens:
                return False
            if token == tokens[0] and not _is_among(tokens, context.before):
                *room, following = [*context.after[: len(tokens)], *[None] * len(tokens)][: len(tokens)]
                if self._joins(following) or any(each is not None for each in room):
                    return False
        return True

    def _joins(self, token: int | None) -> bool:
        return token is not None and bool(regex.match(r"[\p{Latin}\d]", self._backbone.token_texts[token]))


def _follows(written: Tensor, tokens: Sequence[int]) -> Tensor:
    """Say of each position [sequences, length + 1] whether `tokens` come just before it."""
    windows = pad(written, (len(tokens), 0), value=-1).unfold(1, len(tokens), 1)
    return torch.stack([windows[:, :, offset] == token for offset, token in enumerate(tokens)]).all(dim=0)


def _is_among(tokens: Sequence[int], text: Sequence[int | None]) -> bool:
    return any(list(text[start : start + len(tokens)]) == list(tokens) for start in range(len(text)))


# `--schema` and `--regex`, as steering.

# One layout, so that all between two values is fixed. A schema cannot ask to have a keyword passed over.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# For a model that only continues text. Without it, the first string tends to repeat the prompt.
_EXAMPLE = 'A note to a friend.\n{"sender": "Ann Clark", "text": "We will meet at the station at noon."}\n\n'
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")
_MAY_NEED_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}
_DRAFTS = jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator
_FORMATS = jsonschema.FormatChecker()
# jsonschema checks this format only with another package. The grammar holds all of it but the calendar.
_FORMATS.checks("date-time", ValueError)(lambda text: not isinstance(text, str) or bool(date.fromisoformat(text[:10])))


@dataclass(frozen=True, eq=False, kw_only=True)
class Structure(Steering):
    source: str  # the schema as JSON, or the pattern
    lark: str  # an expression for it, in llguidance's notation
    is_json: bool

    def identity(self) -> object:
        return ["schema" if self.is_json else "regex", self.source]

    def reword(self, prompt: Prompt) -> Prompt:
        if not prompt.chat:
            return prompt._replace(text=f"{_EXAMPLE}{prompt.text.rstrip()}\n") if self.is_json else prompt
        form = "JSON that follows this schema" if self.is_json else "text that matches this regular expression"
        return prompt.instructed(f"Answer with {form}: {self.source}")

    def fault(self, text: str) -> str | None:
        """Validate finished JSON, since a grammar knows no calendar, rounds long numbers and cannot compare keys."""
        try:
            if isinstance(self.source, Schema):
                _validate(text, self.source)
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
        except Exception as error:  # a class's own validators may raise anything
            reason = first_line(error)
        else:
            return None
        return f"The output is not valid: {reason:.200}. Try another seed, or simplify the schema."

    def bind(self, backbone: Backbone, config: Config) -> Control:
        return _Holding(Grammar(self.lark, self.source, self.is_json, backbone))


class _Holding(Control):
    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar


def structures(schema: Schema | None, regex: str | None) -> tuple[Steering, ...]:
    """Refuse what cannot be honoured, which needs no model. `schema` is JSON."""
    if regex is not None:
        lark = f"/{regex_to_lark(regex, 'd')}/"
        _check("regular expression", f"start: {lark}")
        return (Structure("", source=regex, lark=lark, is_json=False),)
    if schema is None:
        return ()
    given = json.loads(schema)
    lark = _as_lark(_narrowed(given, close='"allOf"' not in schema))
    if fault_in(f"start: {lark}"):  # a reference with keywords beside it may need the other keys
        lark = _as_lark(_narrowed(given, close=False))
        _check("schema", f"start: {lark}")
    return (Structure("", source=schema, lark=lark, is_json=True),)


def _validate(text: str, schema: Schema) -> None:
    """Raise if the JSON breaks the schema or its class. Decimals keep 0.07 a multiple of 0.01."""
    if schema.model:
        schema.model.model_validate_json(text)
    rules = json.loads(schema, parse_float=Decimal)
    kind = next((each for each in _DRAFTS if each(each.META_SCHEMA).is_valid(rules)), _DRAFTS[0])
    kind = jsonschema.validators.extend(kind, {"pattern": lambda *_: ()})  # the grammar holds it, in Rust's syntax
    value = json.loads(text, parse_float=Decimal, object_pairs_hook=_unique)
    kind(rules, format_checker=_FORMATS, registry=Registry()).validate(value)  # an empty registry fetches nothing


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key")
    return dict(pairs)


def _as_lark(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def _check(kind: str, lark: str) -> None:
    if fault := fault_in(lark):
        reason = re.search(r"^error: (.*)", fault, re.MULTILINE) or re.match(r"(?:at \d+\(\d+\): )?(.*)", fault)
        text = reason[1].removeprefix("failed to compile JSON schema: ").partition(". Enable")[0] if reason else fault
        raise InputError(f"Cannot honour the {kind}: {text.rstrip('.')}. Drop or change that part of it.")


def _narrowed(schema: Any, close: bool) -> Any:
    """Return the schema to write by. Each object gets its tags, even optional ones, which tell a union's members apart.

    With `close`, an object that names its keys has no others. JSON Schema allows any, and a model would invent some.
    """
    if isinstance(schema, list):
        return [_narrowed(each, close) for each in schema]
    if not isinstance(schema, dict):
        return schema
    close = close and not ("properties" in schema and schema.keys() & {"anyOf", "oneOf"})
    narrow = schema | {name: _narrowed(schema[name], close) for name in _INNER_SCHEMAS if name in schema}
    for name in _NAMED_SCHEMAS:
        if isinstance(schema.get(name), dict):
            narrow[name] = {key: _narrowed(each, close) for key, each in schema[name].items()}
    if schema.get("propertyNames") in ({"type": "string"}, {}, True):  # every key is a string
        del narrow["propertyNames"]
    names, required = schema.get("properties"), schema.get("required", [])
    if not (names and isinstance(names, dict) and isinstance(required, list)):
        return narrow
    narrow["required"] = required + [key for key, each in names.items() if _is_tag(each) and key not in required]
    if close and not schema.keys() & _MAY_NEED_MORE_KEYS and all(key in list(names) for key in required):
        narrow["additionalProperties"] = False
    return narrow


def _is_tag(schema: Any) -> bool:
    return isinstance(schema, dict) and ("const" in schema or schema.keys() >= {"enum", "default"})
