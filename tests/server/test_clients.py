"""Real clients, and the payloads of those that are too large to install."""

import json
import os

import httpx
import openai
import pytest

from tests import servers

os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false"}
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def service(service_for):
    return service_for("chat")


@pytest.fixture(scope="module")
def url(service):
    with servers.running(service, playground=False) as address:
        yield f"{address}/v1"


@pytest.fixture(scope="module")
def name(service):
    return f"{service.name}:mood=positive"


@pytest.fixture(scope="module")
def answer(service):
    steer = service.catalogue.steering(["mood=positive"])
    steered, plain = (
        service.model.generate("Hi", steer=each, seed=1, max_new_tokens=8)[0].text for each in (steer, ())
    )
    assert steered != plain
    return steered


def post(url, route, **body):
    reply = httpx.post(f"{url}/{route}", json=body, timeout=60)
    assert reply.status_code == 200, reply.text
    if not body.get("stream"):
        return reply.json()
    *chunks, end = (line.removeprefix("data: ") for line in reply.text.splitlines() if line)
    assert end == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]


def test_openais_stream_helper(url, name, answer):
    client = openai.OpenAI(base_url=url, api_key="none")
    chat = client.chat if hasattr(client.chat.completions, "stream") else client.beta.chat  # as at our floor
    with chat.completions.stream(model=name, messages=HELLO, seed=1, max_tokens=8) as stream:
        message = stream.until_done().current_completion_snapshot.choices[0].message
    assert (message.role, message.content) == ("assistant", answer)


@pytest.mark.slow
def test_langchain(url, name, answer):
    from langchain_openai import ChatOpenAI, OpenAI

    options = {"base_url": url, "api_key": "none", "model": name, "seed": 1, "max_tokens": 8}
    chat = ChatOpenAI(**options)
    assert chat.invoke("Hi").content == "".join(chunk.content for chunk in chat.stream("Hi")) == answer
    texts = OpenAI(**options).batch(["The food", "I"] * 10)
    assert texts == texts[:2] * 10
    assert texts[0] != texts[1]


@pytest.mark.slow
def test_litellm(url, name, answer):
    import litellm

    litellm.telemetry = False
    options = {"api_base": url, "api_key": "none", "seed": 1, "max_tokens": 8}
    whole = litellm.completion(f"openai/{name}", HELLO, **options)
    chunks = litellm.completion(f"openai/{name}", HELLO, stream=True, **options)
    assert whole.choices[0].message.content == "".join(each.choices[0].delta.content or "" for each in chunks) == answer
    assert litellm.text_completion("The", model=f"text-completion-openai/{name}", **options).usage.prompt_tokens


def test_fields_that_ask_for_nothing(url, name, answer):
    idle = {
        **{"tools": [], "tool_choice": "auto", "functions": None, "store": False, "metadata": {"chat": "a"}},
        **{"top_logprobs": None, "response_format": {"type": "text"}, "repetition_penalty": 1.0, "stop": []},
    }
    reply = post(url, "chat/completions", model=name, messages=HELLO, seed=1, max_tokens=8, **idle)
    assert reply["choices"][0]["message"]["content"] == answer


def test_open_webui(url):
    name = httpx.get(f"{url}/models").json()["data"][1]["id"]
    *chunks, last = post(
        url, "chat/completions", model=name, messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    assert [chunk["choices"][0]["delta"].get("role") for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert last["usage"]["completion_tokens"] > 0


def test_lm_evaluation_harness(url, service):
    body = {"model": service.name, "max_tokens": 8, "temperature": 0, "seed": 1234}
    stops = ["Question:", "</s>", "<|im_end|>", "\n\n\n", "Q:", "<|endoftext|>"]
    ids = [service.model._vocabulary.encode(text) for text in ("The food was", "I")]
    by_ids = post(url, "completions", prompt=ids, stop=stops, **body)["choices"]
    assert by_ids == post(url, "completions", prompt=["The food was", "I"], **body)["choices"]
    assert by_ids[:1] == post(url, "completions", prompt=ids[0], **body)["choices"]


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_vllm_bench(url, service, predict, ignore_eos):
    def eager_to_stop(logits, rows, columns):
        logits[:, list(service.model._backbone.stop_ids)] += 50

    predict(service.model, eager_to_stop)
    body = {"prompt": "The", "repetition_penalty": 1.0, "max_tokens": 9, "logprobs": None, "temperature": 0.0}
    name = httpx.get(f"{url}/models").json()["data"][0]["root"]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = post(url, "completions", model=name, ignore_eos=ignore_eos, **body, **streamed)
    assert last["usage"]["completion_tokens"] == (9 if ignore_eos else 0)
