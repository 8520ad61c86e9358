"""A user's own ideas: a function of the logits, a schedule for the strength, and the table as a frame."""

import importlib
import sys
from functools import partial

import pytest
import torch

import dlmsteer
from dlmsteer import InputError, digests
from tests.tiny import BAD, GOOD

PAPER = {"preset": "paper", "max_new_tokens": 8, "steps": 8, "trace": True}


def swai(logits, scores, clip=8):
    logits += scores.clamp(-clip, clip)  # in place, as a user may
    return logits


def tokens(result):
    return [(commit.step, commit.position, commit.token) for commit in result.trace]


def defined(source, name="method"):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names[name]


def test_the_papers_bias_as_a_function_writes_the_papers_tokens(any_model):
    good = dlmsteer.fit({"good": GOOD * 20, "bad": BAD * 20}, any_model, min_docs=1)["good"]
    plain, papers, own, away, own_away = (
        any_model.generate("The food", steer=steer, **PAPER)[0]
        for steer in (None, good.at(0.5), good.using(swai).at(0.5), -good.at(0.5), -good.at(0.5).using(swai))
    )
    assert tokens(own) == tokens(papers) != tokens(plain)
    assert tokens(own_away) == tokens(away) != tokens(papers)
    assert (own.target, own_away.target) == ("good", "not good")


@pytest.mark.parametrize("in_list", [False, True])
def test_a_bare_function_may_rule_tokens_out_and_knows_the_progress(model, in_list):
    def w_then_o(progress, tokens, logits):
        has_w, has_o = (torch.tensor([letter in text for text in tokens]) for letter in "wo")
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1, keepdim=True)  # NaN, if any were -inf
        return (logits + entropy).masked_fill(~torch.where(progress < 0.5, has_w, has_o), -torch.inf)

    [result] = model.generate("I", steer=[w_then_o] if in_list else w_then_o, max_new_tokens=6, trace=True)
    assert all(letter in commit.token for letter, commit in zip("wwwooo", result.trace, strict=True))


@pytest.mark.parametrize(
    ("steer", "cause"),
    [
        (swai, "needs a table"),
        (lambda logits, k: logits, "asks for 'k'"),
        (lambda written: 1 - written, r"steering\.at\(function\)"),
        ([lambda z: z], "parameter named logits"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused(model, steer, cause):
    with pytest.raises(InputError, match=cause):
        model.generate("I", steer=steer)


def test_a_function_that_returns_no_logits_fails_its_row(model):
    failures = {
        "NoneType": lambda logits: None,
        "the shape": lambda logits: logits[0],
        "NaN": lambda logits: logits * 0 / 0,
    }
    for cause, function in failures.items():
        assert cause in model.generate("I", steer=function, max_new_tokens=2)[0].error


@pytest.fixture(params=["table", "paced", "activation", "like", "guide", "function", "simplex"])
def kind(request, model, mood, checkpoint, write):
    """Return a steering, a strength at which it shows, and the settings to run it with."""
    guide = f"guide:{checkpoint('classifier')}=positive"
    return {
        "table": lambda: (mood["good"], 3, PAPER),
        "paced": lambda: (mood["good"], 3, {"max_new_tokens": 8, "trace": True, "samples": 2}),
        "activation": lambda: (dlmsteer.fit_activations({"good": GOOD, "bad": BAD}, model)["good"], 30, PAPER),
        "like": lambda: (model.steering(f"like:{write('one.txt', GOOD[0])}"), 20, PAPER),
        "guide": lambda: (model.steering(guide), 10**6, PAPER),
        "function": lambda: (mood["good"].using(swai), 3, PAPER),
        "simplex": lambda: (mood["good"], 3, {"simplex": True, "max_new_tokens": 8, "steps": 8, "trace": True}),
    }[request.param]()


def test_a_schedule_acts_in_each_step_as_its_strength_would(model, kind):
    steering, strength, settings = kind

    def run(at):
        return model.generate("The food", steer=steering.at(at), **settings)[0].trace

    steady = run(strength)
    assert run(lambda written: strength) == steady
    fading = run(lambda written: strength * (written < 0.5))
    assert [commit for commit in fading if commit.step < 3] == [commit for commit in steady if commit.step < 3]
    assert fading != steady
    assert run(lambda written: strength * (written >= 0.5))[:3] != steady[:3]


def test_each_sequence_follows_the_schedule_from_its_own_progress(model, mood):
    fading = mood["good"].at(lambda written: 3.0 * (written < 0.5))
    for result in model.infill(["I ___{4}", "We ___{8}"], steer=fading, preset="paper", trace=True):
        half = len(result.trace) // 2
        assert [commit.boost != 0 for commit in result.trace] == [True] * half + [False] * half
    assert (fading.target, (-fading).target, mood["good"].at(lambda x: -x).target) == ("good", "not good", "not good")


def test_a_schedule_is_refused_where_nothing_would_follow_it(model, mood, checkpoint):
    for schedule in (lambda: 1, lambda x: None, lambda x: 1 / x, lambda x: 10**9 * x):
        with pytest.raises(InputError, match="strength"):
            mood["good"].at(schedule)
    with pytest.raises(InputError, match="no strength"):
        model.generate("I", steer=model.steering("prompt:sentiment=positive").at(lambda x: x))
    with pytest.raises(InputError, match="no logit bias"):
        dlmsteer.logit_bias(mood["good"].at(lambda x: x), checkpoint())


METHOD = "K = 1\ndef gain(): return K\ndef method(logits, scores): return logits + gain() * scores"


@pytest.mark.parametrize(
    ("old", "new"), [("K = 1", "K = 2"), ("return K", "return -K"), ("+", "-"), ("scores", "progress")]
)
def test_a_changed_function_does_not_resume(model, mood, write, old, new):
    run = partial(model.generate, "I", max_new_tokens=2, output="run.jsonl")
    first = run(steer=mood["good"].using(defined(METHOD)))
    assert run(steer=mood["good"].using(defined(f"# a comment\n{METHOD}"))) == first
    with pytest.raises(InputError, match="other settings: steering"):
        run(steer=mood["good"].using(defined(METHOD.replace(old, new))))


def test_a_run_is_known_by_its_schedule_and_its_table(model, mood):
    other = dlmsteer.fit({"good": BAD, "bad": GOOD}, model, min_docs=1)
    steerings = [mood["good"].at(lambda x: x), mood["good"].at(lambda x: x * x), mood["good"].at(1)]
    steerings += [mood["good"].using(swai), other["good"].using(swai), mood["good"].using(partial(swai, clip=2))]
    assert len({model.stream("I", steer=steering).fingerprint for steering in steerings}) == len(steerings)


def test_a_function_that_is_installed_as_a_library_is_known_by_its_code(model, mood, write, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_LIBRARIES", (*digests._LIBRARIES, str(tmp_path)))
    monkeypatch.syspath_prepend(tmp_path)
    fingerprints = set()
    for source in (METHOD, METHOD.replace("return K", "return K + 1")):
        write("installed.py", source)
        importlib.invalidate_caches()
        method = importlib.import_module("installed").method
        fingerprints.add(model.stream("I", steer=mood["good"].using(method)).fingerprint)
        del sys.modules["installed"]
    assert len(fingerprints) == 2


def test_an_attribute_as_a_frame(model):
    attribute = dlmsteer.fit({"good": ["the food the food", "the"], "bad": ["the room"]}, model, min_docs=1)
    frame = attribute.to_frame()
    assert frame.columns == ["class", "token", "id", "count", "score"]
    good = frame.filter(frame["class"] == "good")
    assert good["count"].sum() == attribute.describe()["classes"]["good"]["tokens"]
    assert good["score"].to_list() == attribute["good"].scores[good["id"].to_list()].tolist()
    assert good["score"].is_sorted(descending=True)
    assert good["token"][0] == attribute.describe()["classes"]["good"]["top"][0]["token"]
    assert attribute.to_frame("pandas").shape == frame.shape == (2 * len(good), 5)
