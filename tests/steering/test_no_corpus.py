"""Steering by a style in words, by a table of model-written texts, and by one reference text."""

import json

import pytest
import torch

import dlmsteer
from dlmsteer import InputError
from dlmsteer.files.storage import Stored
from dlmsteer.kernels.queries import Pull, Query
from tests import servers
from tests.tiny import BAD, GOOD

STYLES = ("--style", "glad=full of joy", "--style", "sad=full of gloom")


def spy_on(model, monkeypatch):
    """Return a list that gathers the queries of the model's passes."""
    backbone, seen = model._backbone, []
    predict = backbone.predict
    monkeypatch.setattr(backbone, "predict", lambda queries: seen.extend(queries) or predict(queries))
    return seen


@pytest.mark.parametrize("kind", ["modernbert", "llada"])
@pytest.mark.parametrize(("task", "text"), [("generate", "The food"), ("infill", "The food was ___{6}.")])
def test_a_style_reaches_the_model_and_stays_out_of_the_result(load_tiny, monkeypatch, kind, task, text):
    run, seen = getattr(model := load_tiny(kind), task), spy_on(model, monkeypatch)
    options = {"samples": 3} | ({"max_new_tokens": 6} if task == "generate" else {})
    plain, styled = run(text, **options), run(text, style="a sea shanty", **options)
    assert "a sea shanty" in model._vocabulary.decode(seen[-1].tokens)
    assert [each.text for each in plain] != [each.text for each in styled]
    assert all(each.target == "a sea shanty" and "shanty" not in each.text for each in styled)


def test_a_style_reaches_gaps_that_are_filled_together(model):
    options = {"simplex": True, "steps": 3, "samples": 3}
    plain, styled = (model.infill("The ___{6}.", style=style, **options) for style in (None, "a sea shanty"))
    assert [each.text for each in plain] != [each.text for each in styled]
    assert all(each.text.startswith("The ") for each in styled)


@pytest.fixture
def drafter():
    """A chat endpoint that lists glad or sad sentences. `asked` has what it was sent."""
    asked = []

    def respond(body):
        asked.append(last := json.loads(body)["messages"][-1]["content"])
        lines = [f'{n}. "{text} {len(asked)}"' for n, text in enumerate(GOOD if "joy" in last else BAD, 1)]
        message = {"role": "assistant", "content": "\n".join(["Certainly, here:", *lines, "5. Unfinished"])}
        return 200, json.dumps({"choices": [{"message": message, "finish_reason": "length"}]}).encode()

    with servers.serving(respond) as address:
        yield f"writer@{address}", asked


def test_a_table_is_counted_from_what_a_chat_model_writes(cli, checkpoint, drafter, model):
    name, asked = drafter
    ran = cli("fit", *STYLES, "--drafter", name, "--texts", 40, "--model", checkpoint(), "-o", "mood.safetensors")
    assert ran.status == 0, ran.err
    assert "model-written, by writer." in ran.err
    assert "model-written, by writer." in cli("inspect", "mood.safetensors").err
    glad, sad = ({each.partition("Their")[0] for each in asked if word in each} for word in ("joy", "gloom"))
    assert (len(glad), glad) == (5, sad)  # the same subjects
    mood = dlmsteer.load_attribute("mood.safetensors")
    assert ("great" in mood.typical_words("glad", 5), "awful" in mood.typical_words("sad", 5)) == (True, True)
    assert not {"Certainly", "Unfinished"} & {word.strip() for word in mood._fitted.words.words}
    assert mood["glad"].style.description == "full of joy"
    assert "127.0.0.1" not in json.dumps(Stored.load("mood.safetensors").header)
    [result] = model.generate("I", steer=mood["glad"].at(5), preset="paper", max_new_tokens=8)
    assert len({*result.text.split()} & {*" ".join(GOOD).split()} - {*" ".join(BAD).split()}) >= 2


def test_a_lone_style_is_set_against_plain_writing_and_a_local_model_writes_too(model, load_tiny, mood):
    fitted = dlmsteer.fit(model=model, style="wry", drafter=wordy(load_tiny), texts=8, min_docs=1)
    assert (set(fitted.classes), mood.describe()["model_written_by"]) == ({"wry", "plain"}, None)
    assert fitted.describe()["model_written_by"].startswith("chat")


def wordy(load_tiny):
    """The tiny chat model, with a window that holds the request."""
    chat = dlmsteer.load(load_tiny("chat").name, device="cpu", dtype="float32")
    chat._backbone.shape.max_position_embeddings = 1024
    return chat


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either a corpus"),
        ({"corpus": {"a": GOOD, "b": BAD}, "style": "wry"}, "either a corpus"),
        ({"corpus": {"a": GOOD, "b": BAD}, "texts": 5}, "texts is for --style"),
        ({"style": "wry", "bins": "1,2"}, "bins is for a corpus"),
        ({"style": ["a=wry", "A=dry"]}, "name of its own"),
        ({"style": "a="}, "Describe the style"),
        ({"style": "wry", "texts": 0}, "texts must be"),
        ({"style": "wry", "drafter": "none"}, "chat model must"),
    ],
)
def test_bad_requests_for_a_written_corpus(model, options, cause):
    with pytest.raises(InputError, match=cause):
        dlmsteer.fit(model=model, **options)


def test_an_endpoint_that_refuses_is_one_clear_error(model):
    refusing = servers.serving(lambda body: (400, b'{"error": {"message": "not today"}}'))
    with refusing as address, pytest.raises(InputError, match="too few texts.*not today"):
        dlmsteer.fit(model=model, style="wry", drafter=f"writer@{address}", texts=8)


@pytest.mark.parametrize("can_pack", [True, False])
def test_the_pull_is_ilrrs_formula(model, monkeypatch, can_pack):
    backbone, own, other = model._backbone, list(range(20, 30)), [20, 21, *range(40, 48)]
    monkeypatch.setattr(backbone, "can_cache", can_pack)

    def by_hand(layer, arguments, output):
        states = output[0] if isinstance(output, tuple) else output
        gap = (states[1, 2:] - states[0, 2:]).T
        states[0, 2:] += 0.7 * torch.nn.functional.avg_pool1d(gap, 3, 1, 1, count_include_pad=False).T

    with backbone.layers[0].register_forward_hook(by_hand):
        expected = backbone.module(torch.tensor([own, other])).logits[0, [3, 9]]
    pull, beside = Pull(Query(other, [], range(10)), range(2, 10), {0: 0.7}, reach=1), Query(own, [3, 9], range(10))
    found = backbone.predict([beside, Query(own, [3, 9], range(10), pull=pull)])
    torch.testing.assert_close(found[2:], expected, atol=1e-4, rtol=0)
    assert not torch.allclose(found[:2], expected, atol=0.1)


def test_the_reference_is_as_noisy_as_the_output(model, write, monkeypatch):
    write("one.txt", GOOD[0])
    seen, mask = spy_on(model, monkeypatch), model._backbone.mask_id
    model.generate("I", steer="like:one.txt", preset="paper", max_new_tokens=100, steps=4)
    reference = model._vocabulary.encode(f" {GOOD[0]}") * 100
    for query in seen:
        noisy = query.pull.reference.tokens
        assert abs(noisy.count(mask) - query.tokens.count(mask)) < 15
        assert noisy[:2] == query.tokens[:2]
        assert all(token in (mask, clean) for token, clean in zip(noisy[2:-1], reference, strict=False))
    assert [query.tokens.count(mask) > 90 for query in seen] == [True, False, False, False]


@pytest.mark.parametrize("options", [{}, {"preset": "fast"}, {"preset": "best"}, {"regex": "[a-z ]{12}"}])
def test_the_output_depends_on_the_reference_and_not_on_the_batch(model, write, options):
    def texts(steer, **more):
        results = model.generate(["I", "The food was"], steer=steer, max_new_tokens=16, **options | more)
        return [each.text for each in results]

    write("a@b=c.txt", GOOD[0]), write("bad.txt", BAD[1])
    assert texts("like:a@b=c.txt@0") == texts(None) != texts("like:a@b=c.txt") != texts("like:bad.txt")
    assert texts("like:bad.txt@2") == texts("like:bad.txt@2", batch_size=1)


def test_like_in_a_run_in_infill_and_where_it_cannot_act(cli, write, checkpoint, model, load_tiny):
    write("one.txt", GOOD[0]), write("blank.txt", " \n")
    command = ("generate", "I", "--steer", "like:one.txt", "--model", checkpoint(), "-o", "run.jsonl")
    assert cli(*command).status == 0
    write("one.txt", BAD[0])
    assert "steering" in cli(*command).err
    assert model.infill("I ___{9}.", steer="like:one.txt@3")[0].text != model.infill("I ___{9}.")[0].text
    for run, steer, cause in [
        (model.generate, "like:missing.txt", "no file"),
        (model.generate, "like:blank.txt", "is empty"),
        (model.generate, ["like:one.txt", "like:one.txt@2"], "one like:FILE only"),
        (model.rewrite, "like:one.txt", "for generate and infill"),
        (load_tiny("causal").generate, "like:one.txt", "reads both ways"),
    ]:
        with pytest.raises(InputError, match=cause):
            run("The food was awful.", steer=steer)
