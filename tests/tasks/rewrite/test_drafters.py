"""The editor, the local drafter and the free paraphrase, on tiny models."""

import pytest
import torch

from dlmsteer import InputError
from dlmsteer.config import Config
from dlmsteer.engine.runner import Runner
from dlmsteer.models.kernels.cache import Query
from dlmsteer.options import GenerateOptions
from dlmsteer.tasks.rewrite.chats import Form, LocalChat
from dlmsteer.tasks.rewrite.drafters import replaced
from dlmsteer.tasks.rewrite.passages import join, pieces_of
from dlmsteer.tasks.rewrite.task import PARAPHRASE
from tests.tiny import BAD

UNREAD = {"mode": "edit", "drafter": "none"}


def test_only_words_against_the_target_change(any_model, tone):
    before, after = "  # a Cafe\u0301 [MASK]\r\n\r\n the food was ", " and 3 {{rude}}.  \n\na great place!\n"
    [result] = any_model.rewrite(before + "awful" + after, steer=tone["kind"], ban="awful", **UNREAD)
    assert result.text.startswith(before.rstrip())
    assert result.text.endswith(after)
    assert "awful" not in result.text
    assert (result.task, result.target) == ("rewrite", "kind")


def test_keep(model, tone):
    [result] = model.rewrite("The staff were rude and awful.", steer=tone["kind"], keep=["RUDE", "aw.ul"])
    assert result.text == result.input


def test_results_do_not_depend_on_the_batch(model, tone):
    one, many = (model.rewrite(BAD * 2, steer=tone["kind"], temperature=1, batch_size=size) for size in (1, 8))
    assert one == many
    assert [result.text for result in one] != BAD * 2


def test_a_ban_never_beats_a_promise(model, tone):
    assert "Cannot remove the banned" in model.rewrite("see x.com/awful now", steer=tone["kind"], ban="awful")[0].error


def test_a_broken_row_fails_alone(model, tone):
    good, bad = model.rewrite(["awful food", "awful \ud83d"], steer=tone["kind"])
    assert (good.error, "lone surrogate" in bad.error) == (None, True)


def test_rewriting_needs_a_target(model):
    assert "--steer or --style" in model.rewrite("Hi")[0].error


@pytest.mark.parametrize(
    ("text", "at", "fill", "expected"),
    [
        ("Awful, send it.", 0, "", "Send it."),
        ("AWFUL food", 0, "fine", "FINE food"),
        ("An awful day", 1, "fine", "A fine day"),
    ],
)
def test_splicing(text, at, fill, expected):
    assert join(replaced(pieces_of(text), at, fill)) == expected


def test_the_table_steers_a_draft(model, tone):
    vector = tone["kind"].for_drafts(True).bind(model._backbone, Config()).vector
    [great], [awful] = model._vocabulary.encode_all([" great", " awful"])
    assert vector[great] > 0 > vector[awful]


@pytest.mark.parametrize("kind", ["chat", "llada"])
def test_a_local_reader_gives_the_models_own_odds(load_tiny, kind):
    backbone = load_tiny(kind)._backbone
    vocabulary, history = backbone.vocabulary, (("system", "A wonderful day with a happy ending. " * 5),)
    questions = ["I love it. Lovely people?", "I love it. Lovely people, great prices?"]
    found = LocalChat(Runner(backbone), GenerateOptions()).read(Form(history), questions)
    for question, [odds] in zip(questions, found, strict=True):
        tokens = [*vocabulary.encode_chat(question, history[0][1]), backbone.mask_id]
        blank = len(tokens) - 1
        tokens += [vocabulary.end_of_turn.token] if kind == "llada" else []
        [logits] = backbone.predict([Query(tokens, [blank], range(len(tokens)))])
        yes, no = (vocabulary.encode(word)[0] for word in ("Yes", "No"))
        torch.testing.assert_close(odds, float(logits[yes] - logits[no]), atol=1e-3, rtol=0)


def test_paraphrasing_does_not_resume_in_another_format(load_tiny, tone, tmp_path):
    model = load_tiny("dream")
    options = {"steer": tone["kind"], "mode": "paraphrase", "max_new_tokens": 2, "output": tmp_path / "run.jsonl"}
    model.rewrite(BAD[0], format="markdown", **options)
    with pytest.raises(InputError, match="other settings: format"):
        model.rewrite(BAD[0], format="html", **options)


def test_the_paper_preset_paraphrases_as_generate_would(load_tiny, tone):
    model, options = load_tiny("dream"), {"steer": tone["kind"], "preset": "paper", "max_new_tokens": 6}
    [rewritten], [written] = model.rewrite(BAD[0], **options), model.generate(BAD[0], system=PARAPHRASE, **options)
    assert (rewritten.text, rewritten.rewrite_status, rewritten.needs_review) == (written.text, None, True)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("modernbert", {"mode": "paraphrase"}, "cannot paraphrase"),
        ("modernbert", {"max_new_tokens": 5}, "no use for max_new_tokens"),
        ("modernbert", {"examples": ["one text"]}, "two texts"),
        ("modernbert", {"mode": "edit", "style": "kind"}, "no use for style"),
        ("llada", {"mode": "edit", "preset": "paper"}, "always paraphrases"),
        ("llada", {"mode": "paraphrase", "keep": "a"}, "no use for keep"),
        ("chat", {"mode": "edit"}, "cannot edit in place"),
    ],
)
def test_refusals(load_tiny, tone, kind, options, cause):
    with pytest.raises(InputError, match=cause):
        load_tiny(kind).rewrite("Hi", steer=tone["kind"], **options)
