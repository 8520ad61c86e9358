"""`generate --checked`, with a scripted reader."""

import json
from pathlib import Path

import pytest

from dlmsteer import InputError
from dlmsteer.tasks.best_of import ROUNDS


@pytest.fixture
def generate(model, chat):
    return lambda prompts="Go:", **options: model.generate(prompts, checked=True, reader=chat.name, **options)


def test_a_text_is_drawn_again_until_it_passes(model, generate):
    options = {"regex": " (awful|great|lovely)", "temperature": 100, "top_k": 0}
    seeds = [seed for seed in range(12) if model.generate("Go:", seed=seed, **options)[0].text == " awful"]
    found = [generate(seed=seed, **options)[0] for seed in seeds]
    assert any(not each.needs_review for each in found)
    assert all(each.needs_review == (each.text == " awful") for each in found)


def test_under_a_scorer_each_rounds_best_is_checked(generate):
    options = {"regex": " (awful|great)", "temperature": 100, "top_k": 0}
    [liked] = generate(scorer=lambda texts: [100 * ("great" in text) for text in texts], **options)
    assert (liked.text, liked.needs_review) == (" great", False)
    rounds = []
    [flagged] = generate(regex=" awful", scorer=lambda texts: rounds.append(texts) or [0])
    assert (len(rounds), flagged.needs_review) == (ROUNDS, True)


def test_a_text_that_never_passes_is_flagged_with_its_reason(generate):
    [result] = generate(regex=" awful", style="kind")
    assert (result.text, result.needs_review) == (" awful", True)
    assert result.review_reason == f"None of {ROUNDS} draws passed the checks. The best one is not clearly kind."


def test_a_record_is_read_by_its_prose(generate):
    def flagged(**fields):
        properties = {name: {"const": value} for name, value in fields.items()}
        return generate(schema={"type": "object", "properties": properties, "required": [*fields]})[0].needs_review

    assert (flagged(label="awful", text="a great day"), flagged(label="ok", text="an awful day")) == (False, True)


def test_no_text_repeats_another_even_across_a_resume(generate, chat, write):
    chat.status = lambda last: 400 if "Two" in last else 200
    options = {"regex": " a great day", "output": "run.jsonl"}
    with pytest.warns(match="1 of 2 outputs failed"):
        generate(["One:", "Two:"], **options)
    chat.status = lambda last: 200
    generate(["One:", "Two:"], **options)
    rows = [json.loads(line) for line in Path("run.jsonl").read_text().splitlines()]
    assert [row["needs_review"] for row in rows] == [False, True]
    assert rows[1]["review_reason"].endswith("repeats another.")


def test_a_run_is_not_resumed_with_its_checks_added_or_dropped(model, generate, write):
    model.generate("Go:", regex=" awful", output="plain.jsonl")
    generate(regex=" awful", output="checked.jsonl")
    with pytest.raises(InputError, match=r"checked \(False → True\)"):
        generate(regex=" awful", output="plain.jsonl")
    with pytest.raises(InputError, match=r"checked \(True → False\)"):
        model.generate("Go:", regex=" awful", output="checked.jsonl")


def test_the_command_says_what_is_to_review(cli, chat, checkpoint):
    ran = cli("generate", "Go:", "--regex", " awful", "--checked", "--reader", chat.name, "--model", checkpoint())
    assert (ran.out, "draws passed" in ran.err) == (" awful\n", True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"reader": "any"}, "no use for reader"), ({"checked": True, "reader": "none"}, "needs a model that reads")],
)
def test_refusals(model, options, cause):
    with pytest.raises(InputError, match=cause):
        model.generate("Go:", **options)
