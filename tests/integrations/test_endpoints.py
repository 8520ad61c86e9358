"""Generating through NAME@URL, and exporting a bias. The endpoints are on loopback."""

import json

import pytest
import torch
import transformers

import dlmsteer
from dlmsteer import InputError, SteeringWarning
from dlmsteer.names import parse_endpoint
from dlmsteer.server.service import Catalogue, Service
from tests import servers


@pytest.fixture
def endpoint():
    """Yield the address, and the bodies that it has had. It echoes the text, and refuses the text "no"."""
    bodies = []

    def respond(raw):
        bodies.append(body := json.loads(raw))
        text = body.get("prompt") or body["messages"][-1]["content"]
        if body["model"] == "absent" or text == "no":
            return 400 if text == "no" else 404, b'{"error": {"message": "not this one"}}'
        choice = {"text": text, "message": {"content": text}, "finish_reason": "length"}
        return 200, json.dumps({"choices": [] if text == "odd" else [choice]}).encode()

    with servers.serving(respond) as address:
        yield f"{address}/v1", bodies


@pytest.fixture(scope="module")
def letters(checkpoint):
    return dlmsteer.fit({letter: [letter + " b" * 8] * 50 for letter in "xz"}, checkpoint("chat"), min_docs=1)


def test_a_known_tokenizer_gets_the_instruction_and_the_bias(endpoint, checkpoint, letters, tmp_path):
    address, bodies = endpoint
    model = dlmsteer.load(f"{checkpoint('chat')}@{address}")
    options = {"steer": letters["z"], "system": "Be brief.", "temperature": 0.3, "output": tmp_path / "run.jsonl"}
    options["seed"] = 1
    results = model.generate(["Hi", "no", "odd", *"abc"], **options)
    assert [each.text for each in results] == ["Hi", None, None, *"abc"]
    assert ("not this one" in results[1].error, results[0].finish_reason, results[0].target) == (True, "length", "z")
    body = next(each for each in bodies if each["messages"][-1]["content"] == "Hi")
    expected = dlmsteer.logit_bias(letters["z"], checkpoint("chat"))
    assert body["logit_bias"] == {str(token): value for token, value in expected.items()} != {}
    assert body["messages"][0]["content"] == f"Be brief. {letters['z'].instruction}"
    assert (body["temperature"], body["max_tokens"], len({each["seed"] for each in bodies})) == (0.3, 128, 6)
    model.generate(["Hi", "no", "odd", *"abc"], **options)
    assert sum(each["messages"][-1]["content"] == "Hi" for each in bodies) == 1  # it resumed
    assert model.generate("Go on", chat=False)[0].text == bodies[-1]["prompt"] == "Go on"


def test_an_unknown_tokenizer_gets_words_alone(endpoint, checkpoint, cli, monkeypatch):
    address, bodies = endpoint
    monkeypatch.setattr("dlmsteer.defaults.MODEL", str(checkpoint()))
    model = dlmsteer.load(f"llama3.2@{address}")
    with pytest.warns(SteeringWarning, match="no logit bias"):
        model.generate("Hi", steer="sentiment=positive")
    assert not {"logit_bias", "seed"} & bodies[0].keys()
    assert "positive" in bodies[0]["messages"][0]["content"]
    with pytest.raises(InputError, match="no strength or direction"):
        model.generate("Hi", steer="sentiment=positive@0.3")
    assert cli("generate", "Hello", "--model", f"llama3.2@{address}")[:2] == (0, "Hello\n")
    ran = cli("generate", "Hello", "--model", f"absent@{address}")
    assert (ran.status, "Cannot use absent at" in ran.err) == (2, True)


def test_what_an_endpoint_cannot_do_is_refused_before_any_request(endpoint, checkpoint, letters):
    address, bodies = endpoint
    model = dlmsteer.load(f"{checkpoint('chat')}@{address}")
    for name, value in {"pace": 1, "ban": "food", "preset": "best", "workers": 2, "trace": True}.items():
        with pytest.raises(InputError, match=f"no use for {name}"):
            model.generate("Hi", **{name: value})
    with pytest.raises(InputError, match="cannot carry Steering"):
        model.generate("Hi", steer=dlmsteer.Steering("idle"))
    with pytest.raises(InputError, match="--drafter"):
        model.rewrite("Hi", steer=letters["z"])
    with pytest.raises(InputError, match="out of reach"):
        dlmsteer.fit_activations({"a": ["a"], "b": ["b"]}, model)
    with pytest.raises(InputError, match="no use for dtype"):
        dlmsteer.load(f"{checkpoint('chat')}@{address}", dtype="float32")
    assert not bodies


def test_only_an_address_after_the_at_sign_names_an_endpoint():
    assert parse_endpoint("claude@2025@HTTPS://me@localhost/v1") == ("claude@2025", "HTTPS://me@localhost/v1")
    assert parse_endpoint("models/trained@httpd-logs") is None
    with pytest.raises(InputError, match="name before the address"):
        parse_endpoint("@http://localhost/v1")


def test_the_bias_steers_a_real_server(checkpoint, load_tiny, letters):
    served = load_tiny("chat")
    with servers.running(Service(served, Catalogue.load([], served)), playground=False) as address:
        model = dlmsteer.load(f"{checkpoint('chat')}@{address}/v1")
        assert model.generate("Hi", steer=letters["z"].at(50), max_new_tokens=5, temperature=0)[0].text == "zzzzz"


def test_export_keeps_to_a_clients_limits_and_format(cli, checkpoint, letters):
    folder = checkpoint("chat")
    letters.save("letters.safetensors")

    def exported(steer, *flags):
        return json.loads(cli("export", "--steer", steer, "--model", folder, *flags).out)

    bias = exported("sentiment=positive@99", "--limit", 7)["logit_bias"]
    assert (len(bias), max(map(abs, bias.values()))) == (7, 100)
    pairs = exported("sentiment=positive@99", "--limit", 7, "--format", "llama.cpp")["logit_bias"]
    assert {str(token): value for token, value in pairs} == bias
    options = exported("letters.safetensors=z@50", "--format", "transformers")
    tokens = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([[20]]), max_new_tokens=3, **options
    )
    assert transformers.AutoTokenizer.from_pretrained(folder).decode(tokens[0, 1:]) == "zzz"
    assert "no score table" in cli("export", "--steer", "prompt:=kind", "--model", folder).err
