"""Outputs that follow a schema or a regex. The models are random, so nothing but the grammar makes them valid."""

import json
import re
from itertools import pairwise
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

import dlmsteer
from benchmarks.generation import FLAG, TASKS, TEXT, WHOLE, list_of, record
from dlmsteer import InputError
from dlmsteer.models.kernels.cache import Query

KINDS = ["modernbert", "roberta", "llada", "dream", "causal", "chat", "bd3lm", "llada2", "nemotron"]
NOTE = record(a=TEXT, n=WHOLE, ok=FLAG)


@pytest.fixture(scope="module")
def wide(checkpoint, tmp_path_factory):
    """wide(kind) is a tiny model whose window holds a schema, though its tokens are little more than bytes."""

    def load(kind):
        folder = tmp_path_factory.mktemp(kind)
        for path in Path(checkpoint(kind)).iterdir():
            (folder / path.name).write_bytes(path.read_bytes())
        config = json.loads((folder / "config.json").read_text())
        wider = {} if kind == "roberta" else {"max_position_embeddings": 2048, "max_sequence_length": 2048}
        (folder / "config.json").write_text(json.dumps(config | wider))
        return dlmsteer.load(folder, device="cpu", dtype="float32")

    return load


def favour(model, predict, text, nats=12.0):
    token = model._backbone.token_texts.index(text)
    predict(model, lambda logits, rows, columns: logits[:, token].add_(nats))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_follows_a_schema_and_a_regex_under_steering(wide, kind):
    model = wide(kind)
    for result in model.generate("The food", schema=NOTE, steer="sentiment=positive", samples=2):
        jsonschema.validate(json.loads(result.text), NOTE)
        assert (result.finish_reason, result.target) == ("stop", "positive")
    for result in model.generate("The food", regex=r"\d{2}-(é|ü)+ [a-z]*", samples=2):
        assert re.fullmatch(r"\d{2}-(é|ü)+ [a-z]*", result.text)


@pytest.mark.parametrize("name", TASKS)
def test_the_default_length_suits_each_schema(wide, name):
    prompt, schema = TASKS[name]
    [result] = wide("causal").generate(prompt, schema=schema)
    jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("schema", [{"type": "object"}, list_of(TEXT), record(a={"anyOf": [TEXT, {"type": "null"}]})])
def test_a_small_schema_gets_little_room(wide, schema):
    assert 128 < len(next(wide("modernbert").stream("I", schema=schema)).tokens) < 256


@pytest.mark.parametrize("kind", ["causal", "bd3lm", "nemotron"])
def test_the_cache_holds_the_tokens_that_were_laid_down(wide, kind):
    schema = record(first_of_all={"enum": ["x", "y"]}, and_then_another=record(inner={**TEXT, "maxLength": 9}))
    cached, plain = (wide(kind).generate("I", schema=schema, cache=each, samples=2) for each in (True, False))
    assert cached == plain


def test_a_drawn_token_is_the_models_best_that_fits(load_tiny):
    model = load_tiny("causal")
    backbone, digits = model._backbone, model._vocabulary.encode("0123456789")
    [result] = model.generate("", regex=r"The food was \d", temperature=0, floor=0)
    read = [*backbone.frame(chat=False)[0], *model._vocabulary.encode("The food was "), backbone.mask_id]
    logits = backbone.predict([Query(read, [len(read) - 1], range(len(read) - 1))])
    assert result.text == f"The food was {int(torch.argmax(logits[0, digits]))}"


def test_fixed_keys_are_laid_down_at_once(model):
    schema = record(a_long_first_key=FLAG, and_a_long_second_key=FLAG)
    events = list(model.stream("I", schema=schema, trace=True))
    assert len(events) - 1 <= 6 < 40 < len(events[-1].result.trace)
    assert all(later.text.startswith(earlier.text) for earlier, later in pairwise(events))
    assert "".join(each.token for each in events[-1].result.trace) == events[-1].text


def test_a_row_is_the_same_alone_and_in_a_batch(model):
    together = model.generate(["I", "The food was"], schema=NOTE)
    assert together == model.generate(["I", "The food was"], schema=NOTE, batch_size=1)


@pytest.mark.parametrize("kind", ["modernbert", "causal"])
def test_running_out_of_room_is_an_error_at_every_length(load_tiny, kind):
    schema, outcomes = record(a=FLAG, b={"const": "xy"}), set()
    for length in range(1, 26):
        [result] = load_tiny(kind).generate("I", schema=schema, max_new_tokens=length)
        outcomes.add(result.finish_reason)
        if result.error:
            assert (result.text, f"not complete after {length} tokens" in result.error) == (None, True)
        else:
            jsonschema.validate(json.loads(result.text), schema)
    assert outcomes == {"error", "stop"}


@pytest.mark.parametrize(
    ("schema", "loved"), [(record(a=TEXT, b=TEXT), " great"), (record(a=WHOLE), "7"), (list_of(FLAG), ",")]
)
def test_a_model_with_no_end_token_that_would_go_on_for_ever_closes_its_values(model, predict, schema, loved):
    favour(model, predict, loved)
    [result] = model.generate("I", schema=schema, temperature=0)
    jsonschema.validate(json.loads(result.text), schema)
    assert result.text.count(loved) > 2 or result.text == "[]"


def test_an_address_is_not_urged_toward_full_stops(model, predict, monkeypatch):
    monkeypatch.setattr("dlmsteer.steering.grammar_cursor._PROSE_SHARE", 0.1)  # a real vocabulary has more words
    favour(model, predict, "a")
    [result] = model.generate("I", schema={**TEXT, "pattern": r"^[a-zA-Z]+(\.[a-zA-Z]+)*$"}, temperature=0)
    assert json.loads(result.text).count(".") < 2


def test_wanting_what_cannot_come_ends_the_string_or_the_match(load_tiny, predict):
    favour(model := load_tiny("causal"), predict, "\n", 50)
    assert model.generate("I", schema=record(a=TEXT))[0].text == '{"a": ""}'
    assert len(model.generate("I", regex=r"\d+")[0].text) == 1


def test_the_safeguards_of_prose_give_way_to_the_grammar(model):
    pattern = r"(the food was ){3}[A-C]\.[A-C]\.[A-C]\.[A-C]\.(The|Thy)"
    assert re.fullmatch(pattern, model.generate("", regex=pattern, steer="sentiment=negative")[0].text)


def test_a_ban_holds_for_values_and_not_for_keys(model, predict):
    schema = record(red={"enum": ["red", "rust"]})
    free, banned = (model.generate("I", schema=schema, samples=8, temperature=100, ban=ban) for ban in ([], "red"))
    assert {each.text for each in free} > {each.text for each in banned} == {'{"red": "rust"}'}
    favour(model, predict, " great")
    free, banned = (model.generate("I", schema=record(a=TEXT), ban=ban)[0].text for ban in ([], "great"))
    assert (" great " in free, " great " in banned) == (True, False)


def test_a_ban_sees_a_word_behind_an_escape(model):
    results = model.generate("I", regex=r"\\n(ox|ax)", ban="ox", samples=8)
    assert {each.text for each in results} == {r"\nax"}


def test_steering_reaches_the_fields(model, mood):
    texts = [
        model.generate("I", schema=record(a={"enum": ["a great", "a awful"]}), steer=mood[name].at(20), pace=0, floor=0)
        for name in ("good", "bad")
    ]
    assert [json.loads(each[0].text)["a"] for each in texts] == ["a great", "a awful"]


@pytest.mark.parametrize("preset", ["fast", "best", "paper"])
def test_every_preset_follows_it(model, preset):
    [result] = model.generate("I", schema=NOTE, steer="sentiment=positive", preset=preset)
    jsonschema.validate(json.loads(result.text), NOTE)


def test_keys_are_text_and_none_is_invented(load_tiny):
    schema = record(**{"[MASK] <|end|>": FLAG, 'é "\\': {"const": "😀"}})
    for kind in ("modernbert", "causal"):
        for result in load_tiny(kind).generate("I", schema=schema, samples=4):
            assert list(json.loads(result.text)) == schema["required"]
    assert load_tiny("causal").generate("I", schema={"const": [1]})[0].text == "[1]"


def test_a_pydantic_class_a_dict_and_a_file_are_one_schema(model, write):
    class Verdict(pydantic.BaseModel):
        mood: Literal["good", "bad"]
        stars: int = pydantic.Field(ge=1, le=5)

    path = write("verdict.json", json.dumps(Verdict.model_json_schema(), indent=2))
    [text] = {model.generate("I", schema=each)[0].text for each in (Verdict, Verdict.model_json_schema(), path)}
    assert Verdict.model_validate_json(text)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": list_of(TEXT, uniqueItems=True)}, "uniqueItems"),
        ({"schema": list_of(TEXT, uniqueItems=True) | {"x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"schema": record(a={**TEXT, "format": "phone"})}, "format: phone"),
        ({"schema": {"oneOf": [WHOLE, {"type": "number"}]}}, "oneOf"),
        ({"schema": {**WHOLE, "minimum": 5, "maximum": 2}}, "minimum"),
        ({"schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"schema": {"$ref": "#"}}, "no text can match"),
        ({"schema": record(a={"$ref": "#"})}, "without end"),
        ({"schema": "missing.json"}, "no schema file"),
        ({"schema": "{'a'}"}, "not JSON"),
        ({"schema": [1]}, "JSON object"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a", "schema": NOTE}, "not both"),
        ({"regex": "a", "sentences": 1}, "no use for sentences"),
        ({"regex": "a", "stop": "."}, "no use for stop"),
        ({"regex": "a", "simplex": True}, "cannot follow"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, options, cause):
    with pytest.raises(InputError, match=cause):
        model.generate("I", **options)


def test_the_command_prints_only_the_json_and_a_run_belongs_to_its_schema(cli, write, checkpoint):
    write("note.json", json.dumps(NOTE))
    command = ("generate", "The food", "--model", checkpoint())
    jsonschema.validate(json.loads(cli(*command, "--schema", "note.json").out), NOTE)
    assert re.fullmatch(r"\d{4}\n", cli(*command, "--regex", r"^\d{4}$").out)
    assert [cli(*command, "--schema", "note.json", "-o", "run.jsonl").status for _ in range(2)] == [0, 0]
    jsonschema.validate(json.loads(json.loads(Path("run.jsonl").read_text())["output"]), NOTE)
    write("note.json", json.dumps(record(b=FLAG)))
    for changed in (["--schema", "note.json"], []):
        ran = cli(*command, *changed, "-o", "run.jsonl")
        assert (ran.status, "schema" in ran.err) == (2, True)
