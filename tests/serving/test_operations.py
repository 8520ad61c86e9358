"""What an operator relies on: metrics, health and a shutdown that drains."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dlmsteer.serving.catalogue import Catalogue
from dlmsteer.serving.service import Service
from tests import servers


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
    monkeypatch.setattr("dlmsteer.serving.health.FRESH_SECONDS", 0)
    monkeypatch.setattr("dlmsteer.serving.health.PATIENCE_SECONDS", 0.5)
    mended = threading.Event()
    predict(model, lambda *_: mended.wait(30) if fault == "hangs" else 1 / mended.is_set())
    with servers.running(service_for("modernbert"), playground=False) as address:
        assert health(address) == (503, "failing")
        mended.set()
        servers.until(lambda: health(address) == (200, "ok"))


@pytest.mark.parametrize("has_time", [True, False])
def test_a_shutdown_finishes_requests_or_says_why_not(service_for, model, predict, monkeypatch, has_time):
    monkeypatch.setattr("dlmsteer.serving.server.DRAIN_SECONDS", 30 if has_time else 0)
    service, go, stack = service_for("modernbert"), threading.Event(), ExitStack()
    predict(model, lambda *_: go.wait(30))
    address = stack.enter_context(servers.running(service, playground=False))
    with ThreadPoolExecutor() as pool:
        whole, streamed = (pool.submit(complete, address, stream=stream) for stream in (False, True))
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
