"""Who is answered, on which routes, and up to which limits."""

import csv
import json
import socket
import tempfile

import httpx
import pytest

import dlmsteer
from tests import servers

UPLOAD, CSV = "/playground/upload?name=moods.csv", b"text,label\nso sad,toxic\nso happy,fine\n"


@pytest.fixture(scope="module")
def service(service_for):
    return service_for("chatbert")


@pytest.fixture(scope="module")
def client(service):
    with servers.running(service) as address, httpx.Client(base_url=address, timeout=60) as client:
        yield client


def last_line(reply):
    return json.loads(reply.text.splitlines()[-1])


@pytest.mark.parametrize(
    ("options", "listens"),
    [
        *(([f"--host={host}"], False) for host in ("0.0.0.0", "::", "", "192.0.2.7", "localhost.test")),
        *(([f"--host={host}"], True) for host in ("localhost", "127.0.0.2", "::1")),
        (["--host=0.0.0.0", "--api-key=sesame"], True),
        (["--host=0.0.0.0", "--allow-no-key"], True),
    ],
)
def test_listening_beyond_loopback_needs_a_key_or_a_flag(cli, monkeypatch, options, listens):
    def never_bind(*_, **__):
        raise OSError(0, "it tried")

    monkeypatch.setattr(socket, "create_server", never_bind)
    monkeypatch.delenv("DLMSTEER_API_KEY", raising=False)
    ran = cli("serve", *options)
    said = " ".join(ran.err.split())
    assert (ran.status, "it tried" in said, "add --allow-no-key" in said) == (2, listens, not listens)


@pytest.mark.parametrize("origin", ["https://elsewhere.test", "null", "http://127.0.0.1:1"])
def test_another_sites_page_is_refused(client, origin):
    headers = {"Origin": origin}
    assert client.post(UPLOAD, content=CSV, headers=headers).status_code == 403
    assert client.post("/v1/completions", json={"prompt": "I", "max_tokens": 1}, headers=headers).status_code == 403
    assert client.options("/playground/rewrite", headers=headers).status_code == 403


def test_the_servers_own_page_is_answered_also_through_a_proxy(client):
    direct = {"Origin": str(client.base_url).rstrip("/")}
    for headers in (direct, {"Origin": "https://steer.test", "X-Forwarded-Host": "steer.test"}):
        assert last_line(client.post(UPLOAD, content=CSV, headers=headers))["answer"]["rows"] == 2


def test_the_playground_does_not_steer_toward_toxic_text(client):
    upload = last_line(client.post(UPLOAD, content=CSV))["answer"]["upload"]
    columns = {"upload": upload, "text_column": "text", "label_column": "label"}
    own = last_line(client.post("/playground/fit", json=columns))["answer"]["attribute"]
    offered = client.get("/playground/setup").json()["attributes"][1]
    assert (own["classes"], offered["classes"]) == (["fine"], ["non-toxic"])
    bodies = {"rewrite": {"text": "I"}, "generate": {"prompt": "I", "tokens": 1, "seed": 0}}
    for route, body in bodies.items():
        for attribute in ({"attribute": "toxicity"}, {"upload": own["upload"]}):
            reply = client.post(f"/playground/{route}", json=body | {"target": attribute | {"label": "Toxic"}})
            assert last_line(reply)["error"] == "This server does not steer toward toxic text."
        away = {"attribute": "toxicity", "label": "non-toxic", "strength": -1}
        assert client.post(f"/playground/{route}", json=body | {"target": away}).status_code == 400


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("completions", {"max_tokens": 1025}, "1024"),
        ("completions", {"n": 65}, "64"),
        ("completions", {"prompt": ["I"] * 20_000}, "at most 64 outputs"),
        ("completions", {"steer": ["mood=positive"] * 9}, "at most 8"),
        ("completions", {"stop": ["."] * 65}, "at most 64"),
        ("completions", {"logit_bias": dict.fromkeys(range(301), 1)}, "at most 300"),
        ("rewrite", {"text": ["I"] * 65}, "at most 64"),
        ("rewrite", {"text": ["I", "a" * 5001]}, "5,000 characters"),
    ],
)
def test_input_past_a_limit_is_refused(client, route, body, cause):
    reply = client.post(f"/v1/{route}", json=({"prompt": "I"} if route == "completions" else {}) | body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_a_long_prompt_is_refused_before_its_other_samples_are_read(client, service, monkeypatch):
    monkeypatch.setattr("dlmsteer.server.service.MAX_PROMPT_TOKENS", 20)
    read, encode = [], service.model._vocabulary.encode
    monkeypatch.setattr(service.model._vocabulary, "encode", lambda text: read.append(text) or encode(text))
    reply = client.post("/v1/completions", json={"prompt": "#" * 30, "n": 64})
    assert "at most 20 tokens" in reply.json()["error"]["message"]
    assert read.count("#" * 30) <= 2


def test_only_a_table_may_be_large(client):
    assert client.post(UPLOAD, content=b"a" * 5_000_001).status_code == 413
    assert client.post(UPLOAD, content=CSV + b" " * 300_000).status_code == 200
    assert client.post("/playground/rewrite", json={"text": "a" * 300_000}).status_code == 413


def test_an_upload_that_is_counted_for_another_tokenizer_leaves_no_cache(client, checkpoint, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    stored = []
    for word in ("happy", "lovely"):  # the first round may store what is derived from the model
        own = dlmsteer.fit({"low": ["so sad"], "high": [f"so {word}"]}, checkpoint("foreign-classifier"), min_docs=1)
        own.save(tmp_path / f"{word}.safetensors")
        content = (tmp_path / f"{word}.safetensors").read_bytes()
        offer = last_line(client.post("/playground/upload?name=own.safetensors", content=content))["answer"]
        body = {"text": "It was so sad.", "target": {"upload": offer["attribute"]["upload"], "label": "high"}}
        assert last_line(client.post("/playground/rewrite", json=body))["answer"]["parts"]
        stored.append(sorted(tmp_path.glob("cache/**/*")))
    assert stored[0] == stored[1]


def test_a_reviewed_csv_keeps_its_separator_and_phone_numbers_and_runs_no_formula(client):
    content = b"Nom;Portable;Note\nInes;+33 6 12 34 56 78;=SUM(A1)\n"
    upload = last_line(client.post(UPLOAD, content=content))["answer"]["upload"]
    rows = [{"output": "Merci", "review": "edited", "needs_review": False, "review_reason": None}]
    reply = client.post("/playground/download", json={"upload": upload, "suffix": ".csv", "rows": rows})
    _, row = csv.reader(reply.text.splitlines(), delimiter=";")
    assert row[:4] == ["Ines", "+33 6 12 34 56 78", "'=SUM(A1)", "Merci"]


def test_an_upload_leaves_no_file_and_the_oldest_is_forgotten(client, monkeypatch, tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr("dlmsteer.server.playground.uploads.KEPT_UPLOADS", 2)
    keys = [last_line(client.post(UPLOAD, content=CSV))["answer"]["upload"] for _ in range(3)]
    found = [last_line(client.post("/playground/rows", json={"upload": key, "text_column": "text"})) for key in keys]
    assert ["Upload it again" in each.get("error", "") for each in found] == [True, False, False]
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my.xlsx", "Cannot read my.xlsx as a workbook. Save it as .xlsx again, with no password."),
        ("my.parquet", "Cannot read my.parquet as Parquet."),
        ("my.safetensors", "my.safetensors is truncated, damaged or not a file from `dlmsteer fit`. Copy it again"),
        ("my photo", "Cannot read my photo: the file name must end in one of .csv"),
    ],
)
def test_a_file_that_cannot_be_read_gets_plain_words(client, name, message):
    reply = client.post("/playground/upload", params={"name": name}, content=b"not what its name says")
    assert last_line(reply)["error"].startswith(message)
