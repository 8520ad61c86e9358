"""Log-probabilities, through OpenAI's own client."""

import math

import openai
import pytest
import torch

from dlmsteer import InputError
from tests import servers

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "seed": 1, "max_tokens": 12}
START = {"model": "any", "prompt": "The food", "seed": 1, "max_tokens": 12}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module", params=["chat", "llada"])
def client(request, service_for):
    with servers.running(service_for(request.param), playground=False) as address:
        yield openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)


def test_they_are_the_models_own(load_tiny):
    model = load_tiny("causal")
    backbone = model._backbone
    [result] = model.generate("The food", logprobs=3, max_new_tokens=1, temperature=0.5)
    read = torch.tensor([backbone.frame(chat=False)[0] + backbone.vocabulary.encode("The food")])
    expected = (backbone.module(read).logits[0, -1] + backbone.bans).log_softmax(dim=0)
    [token], (values, ids) = result.logprobs, expected.topk(3)
    assert token.logprob == pytest.approx(float(expected[backbone.token_texts.index(token.token)]), abs=1e-4)
    assert [value for _, value in token.top] == pytest.approx(values.tolist(), abs=1e-4)
    assert [text for text, _ in token.top] == [backbone.token_texts[each] for each in ids]


@pytest.mark.parametrize("options", [{}, {"preset": "fast"}, {"preset": "best"}, {"revisions": 1}, {"stop": "e"}])
def test_tokens_join_up_to_the_text_and_asking_changes_nothing(model, options):
    options |= {"steer": "sentiment=positive", "max_new_tokens": 12, "samples": 3}
    for asked, plain in zip(model.generate("", logprobs=0, **options), model.generate("", **options), strict=True):
        assert "".join(each.token for each in asked.logprobs) == asked.text == plain.text
        assert (plain.logprobs, {each.top for each in asked.logprobs} - {()}) == (None, set())


def test_a_chat_has_them_whole_and_streamed(client):
    asked = HELLO | {"logprobs": True, "top_logprobs": 4, "n": 2}
    choices = client.chat.completions.create(**asked).choices
    for choice in choices:
        tokens = choice.logprobs.content
        assert "".join(each.token for each in tokens) == choice.message.content != ""
        for each in tokens:
            values = [other.logprob for other in each.top_logprobs]
            assert (len(values), values) == (4, sorted(values, reverse=True))
            assert each.logprob <= values[0] <= 0 < sum(map(math.exp, values)) <= 1.0001
            assert each.bytes is None or bytes(each.bytes).decode() == each.token
    with client.chat.completions.stream(**asked) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices
    for whole, parts in zip(choices, streamed, strict=True):
        assert [each.token for each in parts.logprobs.content] == [each.token for each in whole.logprobs.content]
        assert parts.logprobs.content[-1].logprob == pytest.approx(whole.logprobs.content[-1].logprob, abs=1e-4)
    assert client.chat.completions.create(**HELLO).choices[0].logprobs is None
    assert client.chat.completions.create(**HELLO, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


@pytest.mark.parametrize("count", [0, 2])
def test_a_completion_has_them_whole_and_streamed(client, count):
    [choice] = client.completions.create(**START, logprobs=count).choices
    found, whole = choice.logprobs, START["prompt"] + choice.text
    assert "".join(found.tokens) == choice.text != ""
    for token, value, top, offset in zip(
        found.tokens, found.token_logprobs, found.top_logprobs, found.text_offset, strict=True
    ):
        assert (whole[offset : offset + len(token)], top[token]) == (token, value)
        assert 1 <= len(top) <= count + 1
    parts = [chunk.choices[0].logprobs for chunk in client.completions.create(**START, logprobs=count, stream=True)]
    for name in ("tokens", "text_offset"):
        assert [each for part in parts for each in getattr(part, name)] == getattr(found, name)


def test_what_a_schema_fixes_is_certain(client):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    asked = HELLO | {"max_tokens": 20, "logprobs": True, "top_logprobs": 20, "response_format": wanted}
    [choice] = client.chat.completions.create(**asked).choices
    tokens = choice.logprobs.content
    assert "".join(each.token for each in tokens) == choice.message.content
    assert tokens[0].logprob == 0 > min(each.logprob for each in tokens)
    assert all(sum(math.exp(other.logprob) for other in each.top_logprobs) == pytest.approx(1, 1e-4) for each in tokens)


def test_what_cannot_be_given_is_refused(client, model, write):
    with pytest.raises(openai.BadRequestError, match="needs logprobs"):
        client.chat.completions.create(**HELLO, top_logprobs=2)
    with pytest.raises(openai.BadRequestError, match="top_logprobs"):
        client.chat.completions.create(**HELLO, logprobs=True, top_logprobs=21)
    with pytest.raises(openai.BadRequestError, match="echo"):
        client.completions.create(**START, logprobs=0, echo=True)
    for options in ({"simplex": True}, {"output": "run.jsonl"}):
        with pytest.raises(InputError, match="no use for logprobs"):
            model.generate("I", logprobs=0, **options)
