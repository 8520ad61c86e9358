"""`--schema` and `--regex`, as steering."""

import json
import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

import jsonschema
from llguidance import regex_to_lark
from pydantic import ValidationError
from referencing import Registry

from dlmsteer.errors import InputError, first_line
from dlmsteer.models.backbone import Backbone
from dlmsteer.options.schemas import Schema
from dlmsteer.options.settings import Config
from dlmsteer.steering.base import Control, Prompt, Steering
from dlmsteer.steering.grammars.grammar import Grammar, fault_in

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
