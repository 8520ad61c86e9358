"""A run file is never stale, and never takes the place of a user's file."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import dlmsteer
from dlmsteer import InputError, SteeringWarning

SHORT = {"max_new_tokens": 3, "output": "run.jsonl"}
pytestmark = pytest.mark.usefixtures("write")


def outputs():
    return [json.loads(line)["output"] for line in Path("run.jsonl").read_text().splitlines()]


@dataclass(frozen=True, eq=False, kw_only=True)
class Favour(dlmsteer.Steering):
    token: int


def defined(source, name):
    exec(source, names := {"__name__": "__main__", "dlmsteer": dlmsteer})
    return names[name]


def test_the_journal_of_a_failed_run_gives_no_right_to_a_users_file(model):
    with pytest.raises(InputError, match="Every row failed"):
        model.generate("great " * 300, **SHORT)
    Path("run.jsonl").write_text("my own notes")
    with pytest.raises(InputError, match="add --overwrite"):
        model.generate("I", **SHORT)
    assert Path("run.jsonl").read_text() == "my own notes"


def test_failed_rows_are_tried_again_and_only_they(model, predict):
    prompts, passes = ["I", "The food was very, very, very"], []
    whole = [each.text for each in model.generate(prompts, max_new_tokens=3)]

    def fail_long_rows_once(logits, rows, columns):
        if not Path("run.jsonl").exists():
            logits.masked_fill_(columns[:, None] > 6, torch.nan)
        passes.append(len(logits))

    predict(model, fail_long_rows_once)
    with pytest.warns(SteeringWarning, match="1 of 2 outputs failed"):
        model.generate(prompts, batch_size=1, **SHORT)
    assert outputs() == [whole[0], None]
    passes.clear()
    assert [each.text for each in model.generate(prompts, batch_size=1, **SHORT)] == outputs() == whole
    assert len(passes) == 3


def test_a_retrained_guide_does_not_resume(model, checkpoint):
    shutil.copytree(checkpoint("classifier"), "guide")
    model.generate("I", guide="guide=positive", **SHORT)
    weights = {name: tensor.clone() for name, tensor in load_file("guide/model.safetensors").items()}
    weights["classifier.dense.weight"][1, 1] += 1
    Path("guide/model.safetensors").unlink()
    save_file(weights, "guide/model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="other settings: steering"):
        model.generate("I", guide="guide=positive", **SHORT)


SCORER = """
WORDS = {"good", "fine", "nice"}
def count(text, least=1):
    return sum(word in WORDS for word in text.split()) + least
def scorer(texts):
    return [2 * count(text) for text in texts]
"""


@pytest.mark.parametrize("change", [("2 *", "3 *"), ('"nice"', '"dull"'), ("least=1", "least=2"), ("sum(", "max(")])
def test_a_scorer_is_known_by_what_it_does(model, change):
    first = model.generate("I", scorer=defined(SCORER, "scorer"), **SHORT)
    assert model.generate("I", scorer=defined(f"# A comment.\n{SCORER}", "scorer"), **SHORT) == first
    with pytest.raises(InputError, match="other settings: scorer"):
        model.generate("I", scorer=defined(SCORER.replace(*change), "scorer"), **SHORT)


def test_a_digest_is_the_same_in_every_process():
    code = f"{SCORER}\nfrom dlmsteer.digests import object_digest\nprint(object_digest(scorer))"
    assert len({subprocess.check_output([sys.executable, "-c", code]) for _ in range(3)}) == 1


def test_a_users_steering_is_known_by_its_fields_and_its_code(model):
    first = model.generate("I", steer=Favour("x", token=5), **SHORT)
    assert model.generate("I", steer=Favour("x", token=5), **SHORT) == first
    with pytest.raises(InputError, match="other settings: steering"):
        model.generate("I", steer=Favour("x", token=6), **SHORT)
    source = "class Own(dlmsteer.Steering):\n def reword(self, prompt): return prompt._replace(text='We')"
    model.generate("I", steer=defined(source, "Own")("x"), overwrite=True, **SHORT)
    with pytest.raises(InputError, match="other settings: steering"):
        model.generate("I", steer=defined(source.replace("We", "You"), "Own")("x"), **SHORT)


def test_rows_that_swap_their_targets_do_not_resume(model, mood):
    model.generate(["I"] * 3, steer=lambda index, _: mood["good" if index < 2 else "bad"], **SHORT)
    with pytest.raises(InputError, match="other settings"):
        model.generate(["I"] * 3, steer=lambda index, _: mood["good" if index < 1 else "bad"], **SHORT)


def test_an_upgrade_keeps_the_rows_and_may_change_only_defaults(model):
    whole = model.generate(["I", "We"], temperature=0.5, **SHORT)
    header, first, _ = map(json.loads, Path("run.jsonl.journal").read_text().splitlines())
    header["release"], header["settings"]["top_k"] = "earlier", 7
    Path("run.jsonl.journal").write_text(f"{json.dumps(header)}\n{json.dumps(first)}\n")
    with pytest.raises(InputError, match=r"temperature \(0.5 → 0.85\)"):
        model.generate(["I", "We"], **SHORT)
    with pytest.warns(SteeringWarning, match=r"writes the other 1, with top_k \(7 → 40\)"):
        assert model.generate(["I", "We"], temperature=0.5, **SHORT) == whole


def test_an_upgrade_changes_the_name_of_a_recipes_run(model, monkeypatch):
    before = model.stream("I").fingerprint
    monkeypatch.setattr("dlmsteer.defaults.VERSION", "later")
    assert model.stream("I").fingerprint != before


@pytest.mark.parametrize("kind", ["llada", "dream"])
def test_samples_differ_unless_the_user_asks_for_the_likeliest(load_tiny, kind):
    def distinct(**options):
        return len({each.text for each in load_tiny(kind).generate("Hi", samples=3, max_new_tokens=8, **options)})

    assert (distinct(), distinct(temperature=0)) == (3, 1)


def test_a_critic_that_cannot_load_is_an_error(model):
    with pytest.raises(InputError, match="Cannot use the critic ./missing"):
        model.generate("I", critic="./missing")
