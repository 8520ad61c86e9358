"""Hard constraints on an output: words that it must not have, words that it must, and a schema or regex."""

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
from dlmsteer.steering.prose import sentence_marks
from dlmsteer.text.words import literal, tidy, word_pattern

_MAX_CHARACTERS = 100  # of a word or phrase

# Banned words

MAX_BANS = 10_000
_JSON_ESCAPE = regex.compile(r"\\(?:[nrtbf]|u00[0-9a-fA-F]{2})")  # \n separates words, though it ends in a letter


@dataclass(frozen=True, eq=False, kw_only=True)
class WordBan(Steering):
    """Words that must never appear, however they are split into tokens."""

    words: tuple[str, ...]

    @cached_property
    def pattern(self) -> regex.Pattern[str]:
        return word_pattern(literal(self.words))

    def identity(self) -> object:
        return ["WordBan", *self.words]

    def forbidden(self, text: str) -> list[str]:
        return self.pattern.findall(text)

    def bind(self, backbone: Backbone, config: Config) -> Control:
        most_tokens = max(len(word.encode()) for word in self.words)  # each byte may be a token
        return _Banning(self.pattern, backbone, reach=most_tokens + 2)


def word_bans(words: Iterable[str]) -> tuple[Steering, ...]:
    """Return the steering for `--ban`, or none if there are no words."""
    listed = tuple(word.strip() for word in words)
    if len(listed) > MAX_BANS or not all(0 < len(word) <= _MAX_CHARACTERS for word in listed):
        raise InputError(f"Ban at most {MAX_BANS:,} words or phrases, each of 1 to {_MAX_CHARACTERS} characters.")
    return (WordBan(label="", words=listed),) if listed else ()


@dataclass
class _Banning(Control):
    """Refuses a token that completes a banned word. A mask counts as a word's end, so none slips in later."""

    pattern: regex.Pattern[str]
    backbone: Backbone
    reach: int  # tokens to read on each side
    limited = False  # so no other control can override it

    def allows(self, token: int, context: TokenContext) -> bool:
        def count_banned(tokens: list[int]) -> int:
            text = tidy(self.backbone.vocabulary.decode(tokens))
            return max(len(self.pattern.findall(reading)) for reading in {text, _JSON_ESCAPE.sub(" ", text)})

        return token in self.backbone.stop_ids or not completes_match(token, context, self.reach, count_banned)


# Included words

MAX_INCLUDES = 16
_FIRST_BOOST = 2.0  # nats, at the start
_LAST_BOOST = 12.0  # when the text has its usual length
_USUAL_TOKENS = 14  # in a sentence
_CERTAIN = 50.0  # nats, for the rest of a word that has begun, and against stopping early


@dataclass(frozen=True, eq=False, kw_only=True)
class WordInclusion(Steering):
    """Tells the model of the words, and boosts each more the longer it is missing."""

    words: tuple[str, ...]

    def fault(self, text: str) -> str | None:
        missing = [repr(word) for word in self.words if not word_pattern(literal([word])).search(tidy(text))]
        remedy = "Allow a longer text, or try another seed."
        return f"The text ended without {listing(missing)}. {remedy}" if missing else None

    def identity(self) -> object:
        return ["WordInclusion", *self.words]

    def reword(self, prompt: Prompt) -> Prompt:
        if prompt.chat:
            return prompt._replace(text=f"{prompt.text}\nUse these words: {', '.join(self.words)}.")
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
    """Return the steering for `--include`, or none if there are no words."""
    listed = tuple(dict.fromkeys(" ".join(tidy(check_text(word)).split()) for word in words))
    if len(listed) > MAX_INCLUDES or not all(0 < len(word) <= _MAX_CHARACTERS for word in listed):
        raise InputError(f"Include at most {MAX_INCLUDES} words or phrases, each of 1 to {_MAX_CHARACTERS} characters.")
    return (WordInclusion(label="", words=listed),) if listed else ()


class _Including(Control):
    limited = False  # the floor would keep out a word that the model does not expect

    def __init__(self, words: Sequence[str], backbone: Backbone, config: Config) -> None:
        self._backbone = backbone
        self._sentences = config.sentences
        self._spellings = []  # each word's token lists: first the one that is boosted, then others that count as it
        for word in words:
            capitalised = word[0].upper() + word[1:]
            forms = [f" {word}", word, f" {capitalised}", capitalised]
            self._spellings.append([backbone.vocabulary.encode(form) for form in forms])
        self._stops = torch.tensor(sorted(backbone.stop_ids), dtype=torch.long, device=backbone.device)
        room = config.max_new_tokens - sum(len(spellings[0]) for spellings in self._spellings)
        self._usual_length = max(1, min(0.7 * room, _USUAL_TOKENS * (config.sentences or 2)))  # of the text

    def bias(self, view: View, logits: Tensor) -> Tensor:
        """Boost each missing word's first token, force the rest once it has begun, and keep the text from ending."""
        written = view.tokens.masked_fill(~view.written, -1)
        boost = _FIRST_BOOST + (_LAST_BOOST - _FIRST_BOOST) * view.written.sum(dim=1) / self._usual_length
        bias = torch.zeros_like(logits)
        too_early = torch.zeros_like(view.owners, dtype=torch.bool)  # [positions]: an end here would lose a word
        for spellings in self._spellings:
            word_ends = torch.stack([_follows(written, tokens) for tokens in spellings]).any(dim=0)
            is_after_word = word_ends.cumsum(dim=1) > 0  # [sequences, length + 1]
            is_missing = ~is_after_word[view.owners, -1]  # [positions]
            too_early |= ~is_after_word[view.owners, view.positions]
            word = spellings[0]
            bias[:, word[0]] += is_missing * boost[view.owners]
            for index in range(1, len(word)):
                has_begun = _follows(written, word[:index])[view.owners, view.positions]
                bias[:, word[index]] += _CERTAIN * (has_begun & is_missing)
        bias[:, self._stops] -= _CERTAIN * too_early[:, None]
        if self._sentences:  # the end of the last sentence would end the text too
            marks = sentence_marks(self._backbone).any_end
            in_last_sentence = (marks[view.tokens] * view.written).sum(dim=1) >= self._sentences - 1
            bias -= _CERTAIN * (too_early & in_last_sentence[view.owners])[:, None] * marks
        return bias

    def allows(self, token: int, context: TokenContext) -> bool:
        """Refuse to join letters to a word's end, or to start a word that has no room for all of its tokens."""
        for word, *_ in self._spellings:
            if self._continues_a_word(token) and list(context.before[-len(word) :]) == word:
                return False
            if token == word[0] and not _contains(context.before, word):
                after = [*context.after[: len(word)], *[None] * len(word)]  # masks stand in past the end
                has_room = all(neighbour is None for neighbour in after[: len(word) - 1])
                if not has_room or self._continues_a_word(after[len(word) - 1]):
                    return False
        return True

    def _continues_a_word(self, token: int | None) -> bool:
        return token is not None and bool(regex.match(r"[\p{Latin}\d]", self._backbone.token_texts[token]))


def _follows(written: Tensor, tokens: Sequence[int]) -> Tensor:
    """Say of each position [sequences, length + 1] whether `tokens` come just before it."""
    windows = pad(written, (len(tokens), 0), value=-1).unfold(1, len(tokens), 1)
    return torch.stack([windows[:, :, offset] == token for offset, token in enumerate(tokens)]).all(dim=0)


def _contains(text: Sequence[int | None], tokens: list[int]) -> bool:
    return any(list(text[start : start + len(tokens)]) == tokens for start in range(len(text)))


# Schemas and regexes

# One layout, so that all between two values is fixed. It replaces a schema's own options, which could skip keywords.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# Shown first to a model that only continues text. Without it, the first string tends to repeat the prompt.
_EXAMPLE = 'A note to a friend.\n{"sender": "Ann Clark", "text": "We will meet at the station at noon."}\n\n'
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")
_MAY_NEED_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}
_VERSIONS = jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator
_FORMATS = jsonschema.FormatChecker()
# jsonschema checks this format only with another package. The grammar enforces its form, but not that the day exists.
_FORMATS.checks("date-time", ValueError)(lambda text: not isinstance(text, str) or bool(date.fromisoformat(text[:10])))


@dataclass(frozen=True, eq=False, kw_only=True)
class Structure(Steering):
    """Holds the whole output to a JSON schema or a regex. The engine applies its grammar."""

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
        control = Control()
        control.grammar = Grammar(self.lark, self.source, self.is_json, backbone)
        return control


def structures(schema: Schema | None, regex: str | None) -> tuple[Steering, ...]:
    """Return the steering for `--schema` or `--regex`, if any. What cannot be honoured is refused, with no model."""
    if regex is not None:
        lark = f"/{regex_to_lark(regex, 'd')}/"
        _require_writable("regular expression", f"start: {lark}")
        return (Structure(label="", source=regex, lark=lark, is_json=False),)
    if schema is None:
        return ()
    given = json.loads(schema)
    lark = _as_lark(_narrowed(given, close='"allOf"' not in schema))
    if fault_in(f"start: {lark}"):  # a $ref with keywords beside it may need keys that closing its objects forbids
        lark = _as_lark(_narrowed(given, close=False))
        _require_writable("schema", f"start: {lark}")
    return (Structure(label="", source=schema, lark=lark, is_json=True),)


def _validate(text: str, schema: Schema) -> None:
    """Raise if the JSON breaks the schema or its class. Decimals keep 0.07 a multiple of 0.01."""
    if schema.model:
        schema.model.model_validate_json(text)
    rules = json.loads(schema, parse_float=Decimal)
    version = next((version for version in _VERSIONS if version(version.META_SCHEMA).is_valid(rules)), _VERSIONS[0])
    validator = jsonschema.validators.extend(version, {"pattern": lambda *_: ()})  # the grammar has enforced it
    value = json.loads(text, parse_float=Decimal, object_pairs_hook=_without_repeated_keys)
    validator(rules, format_checker=_FORMATS, registry=Registry()).validate(value)  # an empty registry fetches nothing


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key")
    return dict(pairs)


def _as_lark(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def _require_writable(kind: str, lark: str) -> None:
    """Refuse a grammar under which no text can be written, with the one line of llguidance's message that says why."""
    fault = fault_in(lark)
    if not fault:
        return
    line = re.search(r"^error: (.*)", fault, re.MULTILINE) or re.match(r"(?:at \d+\(\d+\): )?(.*)", fault)
    reason = line[1].removeprefix("failed to compile JSON schema: ").partition(". Enable")[0] if line else fault
    raise InputError(f"Cannot honour the {kind}: {reason.rstrip('.')}. Drop or change that part of it.")


def _narrowed(schema: Any, close: bool) -> Any:
    """Return a stricter schema to write by. It requires each constant property, which tells a union's members apart.

    With `close`, an object that names its keys has no others. JSON Schema allows any, and a model would invent some.
    """
    if isinstance(schema, list):
        return [_narrowed(inner, close) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    close = close and not ("properties" in schema and schema.keys() & {"anyOf", "oneOf"})
    narrow = schema | {name: _narrowed(schema[name], close) for name in _INNER_SCHEMAS if name in schema}
    for name in _NAMED_SCHEMAS:
        if isinstance(schema.get(name), dict):
            narrow[name] = {key: _narrowed(inner, close) for key, inner in schema[name].items()}
    if schema.get("propertyNames") in ({"type": "string"}, {}, True):  # every key is a string
        del narrow["propertyNames"]
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not (properties and isinstance(properties, dict) and isinstance(required, list)):
        return narrow
    tags = [key for key, inner in properties.items() if _is_tag(inner)]
    narrow["required"] = required + [key for key in tags if key not in required]
    if close and not schema.keys() & _MAY_NEED_MORE_KEYS and all(key in list(properties) for key in required):
        narrow["additionalProperties"] = False
    return narrow


def _is_tag(schema: Any) -> bool:
    """Say whether a property is a constant, or an enum with a default."""
    return isinstance(schema, dict) and ("const" in schema or schema.keys() >= {"enum", "default"})
