"""What an operator relies on: metrics, health and a shutdown that drains."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dlmsteer.engine.scheduler import Scheduler
from dlmsteer.server.service import Catalogue, Service
from tests import servers, tiny
from tests.tasks.rewrite.scripted import Scripted


def complete(address, **body):
    return httpx.post(f"{address}/v1/completions", json={"prompt": "I", "max_tokens": 6} | body, timeout=60)


def health(address):
    reply = httpx.get(f"{address}/health", timeout=60)
    return reply.status_code, reply.json()["status"]


def test_metrics_count_the_queue_tokens_and_latency(service_for):
    with servers.running(service_for("modernbert"), playground=False) as address:
        usages = [complete(address, n=n).json()["usage"] for n in (1, 2)]
        families = text_string_to_metric_families(httpx.get(f"{address}/metrics").text)
    found = {each.name.removeprefix("dlmsteer_"): each.value for family in families for each in family.samples}
    assert (found["outputs_waiting"], found["outputs_total"], found["completion_tokens_total"]) == (0, 3, 18)
    assert found["prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages)
    assert found["request_seconds_count"] == found["first_text_seconds_count"] == 2
    assert 0 < found["first_text_seconds_sum"] <= found["request_seconds_sum"]


@pytest.mark.parametrize("kind", ["modernbert", "dream", "chat", "simplex", "uniform"])
def test_each_kind_of_model_is_healthy(load_tiny, denoiser, kind):
    model = denoiser(kind) if kind in ("simplex", "uniform") else load_tiny(kind)
    with servers.running(Service(model, Catalogue({})), playground=False) as address:
        assert health(address) == (200, "ok")


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_health_fails_while_the_model_cannot_write(service_for, model, predict, monkeypatch, fault):
    monkeypatch.setattr("dlmsteer.server.app.FRESH_SECONDS", 0)
    monkeypatch.setattr("dlmsteer.server.app.PATIENCE_SECONDS", 0.5)
    mended = threading.Event()
    predict(model, lambda *_: mended.wait(30) if fault == "hangs" else 1 / mended.is_set())
    with servers.running(service_for("modernbert"), playground=False) as address:
        assert health(address) == (503, "failing")
        mended.set()
        servers.until(lambda: health(address) == (200, "ok"))


@pytest.mark.parametrize("has_time", [True, False])
def test_a_shutdown_finishes_requests_or_says_why_not(service_for, model, predict, monkeypatch, has_time):
    monkeypatch.setattr("dlmsteer.server.app.DRAIN_SECONDS", 30 if has_time else 0)
    service, go, stack = service_for("modernbert"), threading.Event(), ExitStack()
    has_begun = threading.Event()
    predict(model, lambda *_: has_begun.set() or go.wait(30))
    address = stack.enter_context(servers.running(service, playground=False))
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(complete, address, stream=True)
        assert has_begun.wait(30)  # a stream that has not begun is refused like any other request
        whole = pool.submit(complete, address, stream=False)
        servers.until(lambda: service.load == 2)
        pool.submit(stack.close)
        servers.until(lambda: service.is_draining)
        if has_time:
            assert health(address) == (503, "draining")
            assert complete(address).status_code == 503
        else:
            servers.until(lambda: whole.done() and streamed.done())
        go.set()
    assert streamed.result().text.endswith("data: [DONE]\n\n")
    assert ("shutting down" in streamed.result().text) != has_time
    if has_time:
        assert whole.result().json()["usage"]["completion_tokens"] == 6
    else:
        assert (whole.result().status_code, whole.result().json()["error"]["type"]) == (503, "server_error")


def judged_at(address, model):
    return Service(model, Catalogue({}), helpers=dict.fromkeys(["drafter", "reader"], f"scripted@{address}"))


def post_texts(address, route, texts, timeout=60):
    return httpx.post(f"{address}/v1/{route}", json={"text": texts, "style": "kind"}, timeout=timeout)


@pytest.mark.parametrize("route", ["rewrite", "check"])
def test_an_endpoint_that_is_down_is_a_502(model, route):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with servers.running(judged_at(f"http://127.0.0.1:{deaf.getsockname()[1]}", model)) as address:
            reply = post_texts(address, route, "Your map is awful.")
    assert (reply.status_code, reply.json()["error"]["type"]) == (502, "server_error")


@pytest.mark.parametrize("route", ["rewrite", "check"])
def test_a_shutdown_does_not_wait_for_an_endpoint_that_hangs(model, monkeypatch, route):
    monkeypatch.setattr("dlmsteer.server.app.DRAIN_SECONDS", 0)
    asked = threading.Event()
    go = threading.Event()
    scripted = Scripted()

    def hang(body):
        asked.set()
        go.wait(30)
        return scripted(body)

    with servers.serving(hang) as endpoint, ThreadPoolExecutor() as pool:
        with servers.running(judged_at(endpoint, model)) as address:
            reply = pool.submit(post_texts, address, route, "Your map is awful.")
            assert asked.wait(20)
            began = time.monotonic()
        seconds = time.monotonic() - began
        go.set()
    assert (reply.result().status_code, seconds < 15) == (503, True)


@pytest.mark.parametrize("reader", ["endpoint", "local"])
def test_a_check_stops_when_its_client_leaves(model, monkeypatch, tmp_path, reader):
    go = threading.Event()
    calls = []
    scripted = Scripted()

    def held():
        calls.append(True)
        return go.wait(30)

    texts = [f"Parcel {number} came late, and its lid was off." for number in range(60)]
    with servers.serving(lambda body: held() and scripted(body)) as endpoint:
        service = judged_at(endpoint, model)
        if reader == "local":
            shape = tiny.shape
            monkeypatch.setattr(tiny, "shape", lambda tokens: shape(tokens) | {"max_position_embeddings": 4096})
            step = Scheduler._step
            monkeypatch.setattr(Scheduler, "_step", lambda *arguments: held() and step(*arguments))
            service.helpers = {"reader": str(tiny.save("chatbert", tmp_path)), "batch_size": 1}
        with servers.running(service, playground=False) as address:
            with closing(HTTPConnection(address.removeprefix("http://"))) as client:
                body = json.dumps({"text": texts, "style": "kind"})
                client.request("POST", "/v1/check", body, {"Content-Type": "application/json"})
                servers.until(lambda: calls)
            servers.until(lambda: service.load == 0)
            go.set()
            servers.until(lambda: not any(order.is_running for order in service._orders))
    assert len(calls) == 1


def test_others_are_served_while_a_critic_loads(service_for, model, monkeypatch):
    loading = threading.Event()
    go = threading.Event()

    def load_critic(name):
        loading.set()
        go.wait(30)

    body = {
        "target": {"attribute": "mood", "label": "positive", "preset": "best"},
        "prompt": "I",
        "tokens": 2,
        "seed": 0,
    }
    with servers.running(service_for("modernbert")) as address, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(model._helpers, "critic", load_critic)
        pool.submit(httpx.post, f"{address}/playground/generate", json=body, timeout=60)
        try:
            assert loading.wait(20)
            assert httpx.get(f"{address}/v1/models", timeout=10).status_code == 200
        finally:
            go.set()


@pytest.mark.parametrize("kind", ["llada", "dream"])
def test_max_tokens_is_a_cap_and_not_the_canvas(load_tiny, monkeypatch, kind):
    model = load_tiny(kind)
    backbone = model._backbone.packed
    logits = backbone.logits
    masks = []

    def counting(inputs, *more, **options):
        masks.append(int((inputs == backbone.mask_id).sum()))
        return logits(inputs, *more, **options)

    monkeypatch.setattr(backbone, "logits", counting)
    service = Service(model, Catalogue({}), {"max_new_tokens": 40})
    with servers.running(service, playground=False) as address:
        usage = complete(address, max_tokens=100, ignore_eos=True).json()["usage"]
    assert (max(masks), usage["completion_tokens"]) == (40, 100)


def test_a_number_that_no_float_holds_is_no_server_error(service_for):
    schema = {"type": "object", "properties": {"debt": {"const": -(7**500)}}, "required": ["debt"]}
    with servers.running(service_for("modernbert"), playground=False) as address:
        reply = complete(address, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert reply.status_code == 400
