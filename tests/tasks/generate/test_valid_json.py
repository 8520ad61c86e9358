"""A finished JSON text is valid or its row fails, and a schema that can be honoured is."""

import json
from typing import Annotated, Literal

import pydantic
import pytest

from benchmarks.generation import TEXT, WHOLE, record
from dlmsteer import InputError
from dlmsteer.options import schema_text
from dlmsteer.steering.constraints import structures
from tests.tasks.generate.test_structured import favour, wide  # noqa: F401


class Even(pydantic.BaseModel):
    count: Literal[7]

    @pydantic.field_validator("count")
    @classmethod
    def _is_even(cls, count):
        raise ValueError("the count is odd")


class Van(pydantic.BaseModel):
    kind: Literal["van"] = "van"
    doors: bool


class Bike(pydantic.BaseModel):
    kind: Literal["bike", "tandem"] = "bike"
    doors: bool


class Hire(pydantic.BaseModel):
    vehicle: Annotated[Van | Bike, pydantic.Field(discriminator="kind")]


class Folder(pydantic.BaseModel):
    name: str
    parent: "Folder | None"


class Reply(pydantic.BaseModel):
    to: "Reply | None" = None
    words: str
    votes: int


ONE_KEY = {"type": "object", "patternProperties": {"^k$": {"const": 1}}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({**TEXT, "format": "date", "pattern": "^2031-02-29$"}, "is not a 'date'"),
        ({**TEXT, "format": "date-time", "pattern": "^2031-02-29T08:00:00Z$"}, "is not a 'date-time'"),
        ({"const": 9007199254740993}, "9007199254740993"),
        (ONE_KEY | {"minProperties": 2}, "repeats a key"),
        (Even, "the count is odd"),
    ],
)
def test_what_the_grammar_lets_through_fails_its_row(model, schema, cause):
    [result] = model.generate("I", schema=schema)
    assert result.text is None
    assert cause in result.error


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": [{"const": 1}], "maxItems": 1, "minItems": 1},
        {**TEXT, "pattern": r"^\p{Lu}$"},
        {"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE, "maxProperties": 1},
    ],
)
def test_a_valid_text_passes(model, schema):
    assert model.generate("I", schema=schema)[0].error is None


def test_a_decimal_multiple_is_exact():
    [cents] = structures(schema_text({"type": "number", "multipleOf": 0.01}), None)
    assert cents.fault("0.07") is None
    assert "not a multiple" in cents.fault("0.075")


def test_a_unions_tags_are_written_though_they_have_defaults(model):
    results = model.generate("I", schema=Hire, samples=12, temperature=100)
    assert {type(Hire.model_validate_json(each.text).vehicle) for each in results} == {Van, Bike}


@pytest.mark.parametrize("schema", [Folder, Reply])
@pytest.mark.parametrize("kind", ["modernbert", "causal"])
def test_a_schema_that_contains_itself_closes(wide, predict, kind, schema):  # noqa: F811
    model = wide(kind)
    favour(model, predict, "{")
    for result in model.generate("I", schema=schema, samples=2):
        assert result.error is None
        assert schema.model_validate_json(result.text)


def test_an_optional_object_has_room_by_default(wide, predict):  # noqa: F811
    model = wide("modernbert")
    favour(model, predict, "{", 30)
    home = record(street=TEXT, town=TEXT, county=TEXT, country=TEXT)
    [result] = model.generate("I", schema=record(home={"anyOf": [home, {"type": "null"}]}), temperature=0)
    assert json.loads(result.text)["home"]


def test_an_optional_key_that_nests_is_left_out_in_time(wide, predict):  # noqa: F811
    model = wide("modernbert")
    favour(model, predict, '"', 30)
    [result] = model.generate("I", schema={"type": "object", "properties": {"inner": {"$ref": "#"}}})
    assert "inner" in json.loads(result.text)["inner"]


@pytest.mark.parametrize(
    "schema", [record(a={"maximum": -(10**350)}), '{"const": 1' + "0" * 5000 + "}"], ids=["a", "b"]
)
def test_a_number_too_large_for_the_grammar_is_refused(model, schema):
    with pytest.raises(InputError, match="schema"):
        model.generate("I", schema=schema)
