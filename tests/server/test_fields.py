"""Each field of a request is honoured, or refused by name."""

import json
from collections import Counter

import httpx
import pytest

from tests import servers, tiny

HELLO = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "look_up"}}


@pytest.fixture(scope="module")
def service(service_for):
    return service_for("chat")


@pytest.fixture(scope="module")
def post(service):
    with servers.running(service, playground=False) as address, httpx.Client(timeout=60) as client:
        yield lambda route, **body: client.post(f"{address}/v1/{route}", json={"seed": 2, "max_tokens": 8} | body)


@pytest.fixture(scope="module")
def chat(post):
    def answer(**body):
        reply = post("chat/completions", **{"messages": HELLO} | body)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"], reply.json()["usage"]

    return answer


@pytest.mark.parametrize("name", ["gpt-4o:mood=negative", "org/llama:8b:Mood=Negative", "mood=negative"])
def test_steering_follows_any_models_name(chat, name):
    assert chat(model=name) == chat(steer=["mood=negative"]) != chat(model="org/llama:8b")


@pytest.mark.parametrize(
    "name",
    [
        *("x:colour=red", "x:mood=", "x/mood=negative", "x:mood", "x:negative", "x:mood:negative", "x:negative@0.5"),
        *("x:toxicity=toxic", "x:mood=negative:latest", "x:" + ",".join(f"mood=negative@{n}" for n in range(9))),
    ],
)
def test_a_name_whose_steering_cannot_be_done_is_refused(post, name):
    assert post("completions", prompt="I", model=name).status_code == 400


def test_the_servers_own_name_is_never_read_as_steering(service, monkeypatch):
    monkeypatch.setattr(type(service), "name", "runs/lr=0.1")
    assert [service.specs_in(name) for name in ("runs/lr=0.1", "lr=0.1:mood=positive")] == [[], ["mood=positive"]]


@pytest.mark.parametrize(
    ("query", "body", "cause"),
    [
        ("?steer=mood%3Dpositive", {}, "steer belongs in the JSON body"),
        ("", {"metadata": {"steer": "mood=positive"}}, "metadata"),
        ("", {"messages": [HELLO[0] | {"steer": ["mood=positive"]}]}, "steer: This server does not"),
        ("", {"messages": [HELLO[0] | {"images": ["aGk="]}]}, "images: This server does not"),
        ("", {"messages": [{"role": "assistant", "content": "", "tool_calls": [TOOL]}, *HELLO]}, "tool_calls"),
        ("", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ("", {"messages": [{"role": "user", "content": None}]}, "only an assistant's"),
        ("", {"web_search_options": {}}, "web_search_options"),
    ],
)
def test_what_would_go_unheeded_is_refused(post, query, body, cause):
    reply = post(f"chat/completions{query}", **{"messages": HELLO} | body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        {"verbosity": "medium"},
        {"service_tier": "flex", "prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}},
        {"prediction": {"type": "content", "content": "Hello"}, "reasoning_effort": "minimal"},
        {"tools": [TOOL], "tool_choice": "none"},
        {"max_completion_tokens": 30},
    ],
)
def test_fields_that_leave_the_answer_as_it_is(chat, body):
    assert chat(**body) == chat()


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"content": None}, ""),
        ({}, ""),
        ({"content": None, "refusal": "No.", "annotations": [], "tool_calls": None, "name": "bot"}, "No."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No."),
    ],
)
def test_an_earlier_answer_may_be_empty_or_a_refusal(chat, fields, text):
    given, plain = ([*HELLO, {"role": "assistant"} | each, *HELLO] for each in (fields, {"content": text}))
    assert chat(messages=given) == chat(messages=plain)


def test_a_replys_message_has_refusal(chat):
    [choice], _ = chat()
    assert choice["message"]["refusal"] is None


def test_verbosity_is_an_instruction(chat):
    assert chat(verbosity="low") == chat(messages=[{"role": "system", "content": "Answer briefly."}, *HELLO]) != chat()


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_a_penalty_counts_against_written_tokens(post, service, predict, penalty):
    sad, great = (service.model._vocabulary.encode(word)[0] for word in (" sad", " great"))

    def two_words(logits, rows, columns):
        logits.zero_()
        logits[:, sad] = 1.5

    def words(**body):
        reply = post("completions", prompt=" sad sad", temperature=0, logit_bias={sad: 50, great: 50}, **body)
        return Counter(reply.json()["choices"][0]["text"].split())

    predict(service.model, two_words)
    assert words() == {"sad": 8}
    expected = {"frequency_penalty": {"sad": 4, "great": 4}, "presence_penalty": {"sad": 7, "great": 1}}
    assert words(**{penalty: 2}) == expected[penalty]


def test_echo_a_null_prompt_and_best_of_all(post):
    def texts(**body):
        return [choice["text"] for choice in post("completions", **body).json()["choices"]]

    prompts = [tiny.GOOD[0], "I"]
    assert texts(prompt=prompts, echo=True) == [a + b for a, b in zip(prompts, texts(prompt=prompts), strict=True)]
    assert texts(prompt=None) == texts(prompt="")
    assert texts(prompt="I", n=2, best_of=2) == texts(prompt="I", n=2)


def test_obfuscated_chunks_hide_their_texts_length(post):
    reply = post("completions", prompt="I", stream=True, stream_options={"include_obfuscation": True})
    lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if "choices" in line]
    assert len({len(json.loads(line)["choices"][0]["text"]) for line in lines}) > 1
    assert len({len(line) % 128 for line in lines}) == 1
