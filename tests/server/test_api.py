import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from tests import servers, tiny


@pytest.fixture(scope="module")
def service(service_for):
    return service_for("modernbert")


@pytest.fixture(scope="module")
def address(service):
    with servers.running(service, playground=False) as address:
        yield address


def client(address, key="unused"):
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0)


@pytest.fixture
def complete(address):
    def create(steer=None, **options):
        defaults = {"model": "any", "prompt": "The food", "max_tokens": 12, "seed": 3, "extra_body": {"steer": steer}}
        return client(address).completions.create(**defaults | options)

    return create


@pytest.fixture
def held(model, predict):
    """The model waits until this event is set. Its `batches` lists each pass's number of rows."""
    go = threading.Event()
    go.batches = []
    predict(model, lambda logits, rows, columns: go.batches.append(len(rows.unique())) or go.wait(20))
    yield go
    go.set()


@pytest.mark.slow
def test_the_command_gives_the_command_lines_text(cli, checkpoint, mood, tmp_path):
    mood.save(table := tmp_path / "mood.safetensors")
    model = ["--model", str(checkpoint()), "--dtype", "float32"]
    options = ["--steer", f"{table}=good@0.5", "--seed", 7, "--samples", 2, "--max-new-tokens", 10]
    expected = cli("generate", "The food", *model, *options).out
    command = [
        sys.executable,
        "-m",
        "dlmsteer",
        "serve",
        *model,
        "--port=0",
        f"--attribute=mine={table}",
        "--no-playground",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            api = client(
                next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            )
            served, *_ = api.models.list()
            reply = api.completions.create(
                model=served.id, prompt="The food", seed=7, n=2, max_tokens=10, extra_body={"steer": ["mine=GOOD@0.5"]}
            )
        finally:
            server.terminate()
    assert served.id == checkpoint().name
    assert "".join(f"The food{choice.text}\n" for choice in reply.choices) == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 20, 23)


def test_streams_add_up_to_the_whole_answer(complete):
    whole = complete(["mood=positive"], n=2)
    *chunks, last = complete(["mood=positive"], n=2, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert len(parts) >= 3
    assert last.usage == whole.usage


def test_a_stop_string_is_never_sent_even_in_part(complete):
    text = complete(max_tokens=24).choices[0].text
    stop = text[20:32]
    [choice], streamed = complete(max_tokens=24, stop=[stop]).choices, complete(max_tokens=24, stop=stop, stream=True)
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert "".join(chunk.choices[0].text for chunk in streamed) == choice.text


@pytest.mark.parametrize("word", [" sad", " great"])
def test_logit_bias_holds_against_the_floor_and_the_veto_on_repeats(complete, vocabulary, word):
    [token] = vocabulary.encode(word)
    assert complete(["mood=positive"], logit_bias={str(token): 100}).choices[0].text == word * 12


def test_a_models_name_can_steer(address, complete, service):
    api, name = client(address), f"{service.name}:mood=negative"
    listed = [each.id for each in api.models.list()]
    assert listed == [
        service.name,
        *(f"{service.name}:{each}" for each in ("mood=positive", "mood=negative", "toxicity=non-toxic")),
    ]
    assert [api.models.retrieve(each).id for each in listed] == listed
    plain, named = complete(), complete(model=name)
    assert (named.model, named.choices) == (name, complete(["mood=negative"]).choices)
    assert named.choices != plain.choices == complete(model="ft:other:latest").choices
    both = ["mood=positive@1", "toxicity=non-toxic"]
    assert complete(model=f"{service.name}:{','.join(both)}").choices == complete(both).choices
    for spec, cause in [("mood=glum", "Unknown class"), ("toxicity=toxic", "--allow-toxic")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            complete(model=f"{service.name}:{spec}")
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("other:latest")


@pytest.fixture
def scripted(service, chat, monkeypatch):
    chat.drafts = ["The food was fine and the staff were lovely, not rude."]
    monkeypatch.setattr(service, "helpers", {"drafter": chat.name, "reader": chat.name})
    return service.helpers


def test_a_list_is_rewritten_in_order(address, service, scripted):
    body = {"text": [tiny.BAD[0], tiny.GOOD[0], ""], "model": f"{service.name}:mood=positive", "seed": 0}
    rows = httpx.post(f"{address}/v1/rewrite", json=body, timeout=60).json()["data"]
    alone = httpx.post(f"{address}/v1/rewrite", json=body | {"text": tiny.BAD[0]}, timeout=60).json()
    assert [(row["index"], row["changed"]) for row in rows] == [(0, True), (1, False), (2, False)]
    assert (rows[0]["text"], rows[1]["rewrite_status"]) == (alone["text"], "already")


def test_chat_matches_the_library_and_takes_earlier_turns(service_for, load_tiny):
    [expected] = load_tiny("llada").generate("Hi", system="Be kind", seed=1, max_new_tokens=8)
    messages = [{"role": "system", "content": "Be kind"}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    with servers.running(service_for("llada"), playground=False) as address:
        create, options = client(address).chat.completions.create, {"model": "m", "seed": 1, "max_completion_tokens": 8}
        first = create(messages=messages, **options)
        streamed = "".join(
            chunk.choices[0].delta.content for chunk in create(messages=messages, stream=True, **options)
        )
        second = create(messages=[*messages, first.choices[0].message, {"role": "user", "content": "More"}], **options)
        with pytest.raises(openai.BadRequestError, match="last message must be the user's"):
            create(messages=messages[:1], **options)
    assert first.choices[0].message.content == streamed == expected.text
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + 8


def test_chat_without_a_template_is_a_clear_400(address):
    with pytest.raises(openai.BadRequestError, match="no chat template.*Use /v1/completions"):
        client(address).chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])


def test_rewrite_attributes_and_health(address, model, service, scripted):
    body = {
        "text": "The food was awful and the staff were lovely, not rude.",
        "steer": ["mood=positive"],
        "keep": ["rude"],
        "seed": 0,
    }
    [expected] = model.rewrite(
        body["text"], steer=service.catalogue.attributes["mood"]["positive"], keep="rude", **scripted
    )
    reply = httpx.post(f"{address}/v1/rewrite", json=body).json()
    assert reply["text"] == expected.text != body["text"]
    assert reply["rewrite_status"] == expected.rewrite_status in ("reached", "closer")
    assert httpx.get(f"{address}/v1/attributes").json()["data"][1] == {"id": "toxicity", "classes": ["non-toxic"]}
    assert httpx.get(f"{address}/health").json() == {"status": "ok", "waiting": 0}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"steer": ["toxicity=toxic"]}, "--allow-toxic"),
        ({"steer": ["toxicity=non-toxic@-1"]}, "--allow-toxic"),
        ({"steer": ["toxicity=Non-Toxic@-auto"]}, "--allow-toxic"),
        ({"steer": ["sentiment=positive"]}, "Unknown attribute 'sentiment'. Choose from: mood, toxicity"),
        ({"steer": ["./mood.safetensors=positive"]}, "Unknown attribute"),
        ({"steer": ["prompt:words.json=a"]}, "Unknown attribute"),
        ({"steer": ["mood=positive@nan"]}, "finite number"),
        ({"steer": "mood=positive"}, "steer: Input should be a valid list"),
        ({"guide": ["some/model=a"]}, "guide: This server does not support it"),
        ({"max_tokens": 10**6}, "max_tokens: Input should be less than or equal to 1024"),
        ({"max_tokens": 1000}, "window holds 256"),
        ({"prompt": ["a"] * 5, "n": 13}, "at most 64 outputs"),
        ({"prompt": "\ud800"}, "nicode"),
        ({"temperature": float("nan")}, "temperature"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"repetition_penalty": 1.1}, "repetition_penalty: This server does not support it"),
        ({"prompt_logprobs": 0}, "prompt_logprobs: This server does not support it"),
        ({"tools": [{"type": "function"}]}, "tools: This server does not support it"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"prompt": [99999]}, "token ids"),
        ({"logit_bias": {"99999": 1}}, "token ids"),
    ],
)
def test_bad_requests_get_a_400_that_names_the_cause(address, body, cause):
    headers, content = {"Content-Type": "application/json"}, json.dumps({"prompt": "I"} | body)
    reply = httpx.post(f"{address}/v1/completions", content=content, headers=headers)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert cause in reply.json()["error"]["message"]


def test_the_operator_can_allow_toxic(service_for):
    assert service_for("modernbert", allow_toxic=True).catalogue.steering(["toxicity=toxic"])[0].target == "toxic"


def test_limits_on_size_route_and_host(address):
    url, headers = f"{address}/v1/completions", {"Content-Type": "application/json"}
    assert httpx.post(url, json={"prompt": "a" * 300_000}).status_code == 413
    assert httpx.post(url, content=iter([b" " * 150_000] * 2), headers=headers).status_code == 413
    assert httpx.post(url, content=b"{", headers=headers).status_code == 400
    assert (
        httpx.post(f"{address}/v1/rewrite", json={"text": "a " * 3000, "steer": ["mood=positive"]}).status_code == 400
    )
    assert "no route" in httpx.get(f"{address}/v1/nothing").json()["error"]["message"]
    assert httpx.get(f"{address}/health", headers={"Host": "elsewhere.test"}).status_code == 403


def test_a_key_covers_the_api_and_the_playground(service_for):
    with servers.running(service_for("modernbert"), api_key="sesame") as address:
        with pytest.raises(openai.AuthenticationError):
            client(address, "wrong").models.list()
        assert client(address, "sesame").models.list().data
        assert [httpx.get(address + path).status_code for path in ("/", "/playground/setup", "/health")] == [
            401,
            401,
            200,
        ]
        assert httpx.get(address, auth=("anyone", "sesame")).status_code == 200


def test_requests_share_a_batch_though_they_steer_differently(complete, model, held):
    asked = [{"steer": ["mood=positive@0.5"]}, {"steer": ["mood=negative@1"], "max_tokens": 5}, {"prompt": "I"}]
    with ThreadPoolExecutor(4) as pool:
        pool.submit(complete, max_tokens=1)
        servers.until(lambda: held.batches)
        replies = pool.map(lambda options: complete(**options), asked)
        servers.until(lambda: len(model._scheduler._callers) == 4)
        held.set()
        together = [reply.choices[0].text for reply in replies]
    assert held.batches[1] == 3
    assert together == [complete(**options).choices[0].text for options in asked]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_and_a_disconnect_frees_its_slot(address, complete, service, held, monkeypatch, stream):
    monkeypatch.setattr("dlmsteer.server.service.MAX_WAITING", 1)
    with ThreadPoolExecutor(1) as pool:
        body = {"prompt": "I", "max_tokens": 200, "stream": stream}
        leaving = pool.submit(httpx.post, f"{address}/v1/completions", json=body, timeout=1.5)
        servers.until(lambda: held.batches)
        with pytest.raises(openai.RateLimitError):
            complete()
        assert isinstance(leaving.exception(), httpx.ReadTimeout)
    servers.until(lambda: service.load == 0)
    held.set()
    assert complete(max_tokens=2).choices[0].text
    assert len(held.batches) == 3


def test_a_request_that_fails_in_a_batch_fails_alone(complete, model, service, monkeypatch, held):
    logits, [marker] = model._backbone.logits, model._backbone.vocabulary.encode("#")

    def fragile(inputs, *more, **options):
        if torch.any(inputs == marker):
            raise RuntimeError("broken")
        return logits(inputs, *more, **options)

    monkeypatch.setattr(model._backbone, "logits", fragile)
    with ThreadPoolExecutor(3) as pool:
        pool.submit(complete, max_tokens=1)
        servers.until(lambda: held.batches)
        good, bad = (pool.submit(complete, prompt=prompt, max_tokens=1) for prompt in ("I", "#"))
        servers.until(lambda: service.load == 3)
        held.set()
    assert good.result().choices[0].finish_reason == "length"
    assert isinstance(bad.exception(), openai.InternalServerError)
