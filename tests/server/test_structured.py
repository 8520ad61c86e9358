"""`response_format`, through OpenAI's own client."""

import json
from dataclasses import replace
from typing import Literal

import openai
import pydantic
import pytest

from tests import servers

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "seed": 1}


class V(pydantic.BaseModel):
    m: Literal["good", "bad"]


def wanting(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def client(service_for):
    service = replace(service_for("chat"), keywords={"sentences": 1, "max_new_tokens": 3})  # neither suits JSON
    with servers.running(service, playground=False) as address:
        yield openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)


def test_parse_gives_an_object_whole_and_streamed(client):
    asked = HELLO | {"response_format": V, "extra_body": {"steer": ["mood=positive"]}}
    choices = client.chat.completions.parse(**asked, n=3).choices
    assert [(type(each.message.parsed), each.finish_reason) for each in choices] == [(V, "stop")] * 3
    with client.chat.completions.stream(**asked, n=3) as stream:
        streamed = stream.get_final_completion().choices
    assert [each.message.parsed for each in streamed] == [each.message.parsed for each in choices]


def test_json_mode_and_completions(client):
    answer = client.chat.completions.create(**HELLO, response_format={"type": "json_object"})
    assert isinstance(json.loads(answer.choices[0].message.content), dict)
    body = {"response_format": wanting({"type": "boolean"})}
    assert client.completions.create(model="any", prompt="I", extra_body=body).choices[0].text in ("true", "false")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": wanting({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": wanting("note.json")}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"response_format": wanting({"const": "a long answer"}), "max_tokens": 2}, "not complete after 2 tokens"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "no use for stop"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"ignore_eos": True}}, "ignore_eos"),
    ],
)
def test_what_cannot_be_valid_is_an_error(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(**HELLO, **fields)


def test_a_stream_that_runs_out_of_room_ends_in_an_error(client):
    asked = {"response_format": wanting({"const": "a long answer"}), "max_tokens": 2, "stream": True}
    with pytest.raises(openai.APIError, match="not complete"):
        list(client.chat.completions.create(**HELLO, **asked))
