"""Who drafts, the mode `edit`, the local drafter and the free paraphrase, on tiny models."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dlmsteer import InputError
from dlmsteer.config import Config
from dlmsteer.engine.runner import Runner
from dlmsteer.models.kernels.cache import Query
from dlmsteer.options import GenerateOptions
from dlmsteer.tasks.rewrite.chats import Form, LocalChat
from dlmsteer.tasks.rewrite.drafters import changes_of_words, edited
from dlmsteer.tasks.rewrite.passages import join, pieces_of
from dlmsteer.tasks.rewrite.task import PARAPHRASE
from tests.tiny import BAD


def test_an_edit_changes_only_words_and_keeps_every_other_byte(rewrite):
    before, after = "  # a Cafe\u0301 [MASK]\r\n\r\n the food was ", " and 3 {{rude}}.  \n\na great place!\n"
    result = rewrite(before + "awful" + after, "Sorry, but the food was bland, and 3 {A}!", mode="edit")
    assert (result.text, result.attempts[0].origin) == (before + "bland" + after, "edit")


def test_the_trace_of_an_edit_has_only_its_changes(rewrite):
    result = rewrite("The damn food was awful.", "Sorry, but the food was bland.", mode="edit")
    assert [(each.replaced, each.token) for each in result.trace] == [("damn", ""), ("awful", "bland")]


def edited_toward(source, draft):
    return edited(pieces_of(source), dict(changes_of_words(pieces_of(source), pieces_of(draft))))


@pytest.mark.parametrize(
    ("source", "draft", "expected"),
    [
        ("Awful, send it.", "Send it.", "Send it."),
        ("Send it, idiot.", "Send it.", "Send it."),
        ("AWFUL food", "Fine food.", "FINE food"),
        ("An awful day", "A fine day", "A fine day"),
        ("the damn bus is late again !", "The bus is late again.", "the bus is late again !"),
        ("I love it and it works.", "I hate it and it does not work.", "I hate it and it works."),
        ("Then idiots like me left.", "Then I left.", "Then I left."),
        ("We met that clown today.", "We met Ana today.", "We met Ana today."),
        ("awful food", "Fine food.", "fine food"),
        ("It is good.", "It is not good.", "It is good."),
    ],
)
def test_an_edit_takes_only_replacements_and_deletions_from_a_draft(source, draft, expected):
    assert join(edited_toward(source, draft)) == expected


SENTENCES = st.lists(st.sampled_from(["the", "Tea", "was", "cold", "hot", ",", ".", "!"]), min_size=1).map(" ".join)


@given(SENTENCES, SENTENCES)
def test_an_edit_never_adds_a_word(source, draft):
    def words(pieces):
        return sum(piece.is_word for piece in pieces)

    assert words(edited_toward(source, draft)) <= words(pieces_of(source))


@pytest.mark.parametrize(
    ("options", "writers"),
    [
        ({"steer": "toxicity=non-toxic"}, {"editor"}),
        ({"style": "polite"}, {"editor"}),
        ({"steer": "formality=formal"}, {"editor", "chat"}),
        ({"steer": "toxicity=non-toxic", "preset": "best"}, {"editor", "chat"}),
        ({"steer": ["toxicity=non-toxic", "formality=formal"]}, {"editor", "chat"}),
        ({"style": "kind"}, {"chat"}),
        ({"steer": "toxicity=non-toxic", "examples": [("In.", "Do come in.")]}, {"chat"}),
        ({"steer": "toxicity=non-toxic", "preset": "best", "drafter": "diffusion"}, {"editor"}),
    ],
)
def test_the_chat_model_drafts_only_where_it_is_needed(model, chat, monkeypatch, options, writers):
    monkeypatch.setattr("dlmsteer.defaults.CHAT_MODEL", chat.name)
    chat.drafts = ["Still rubbish."]
    *events, last = model.stream("It is rubbish.", task="rewrite", checks=lambda _, texts: [0] * len(texts), **options)
    wrote = {"editor": any(event.tokens for event in events), "chat": chat.asked}
    assert (last.result.rewrite_status, {name for name in wrote if wrote[name]}) == ("kept", writers)


def test_results_do_not_depend_on_the_batch(model, tone):
    options = {"steer": tone["kind"], "temperature": 1, "trace": True, "preset": "fast", "int8": False}
    one, many = (model.rewrite(BAD * 2, batch_size=size, **options) for size in (1, 8))
    drafts = [[[attempt.text for attempt in result.attempts] for result in run] for run in (one, many)]
    assert drafts[0] == drafts[1]
    assert drafts[0][: len(BAD)] != drafts[0][len(BAD) :]


def test_a_ban_never_beats_a_promise(model, tone):
    assert "Cannot remove the banned" in model.rewrite("see x.com/awful now", steer=tone["kind"], ban="awful")[0].error


def test_a_broken_row_fails_alone(model, tone):
    good, bad = model.rewrite(["awful food", "awful \ud83d"], steer=tone["kind"])
    assert (good.error, "lone surrogate" in bad.error) == (None, True)


def test_rewriting_needs_a_target(model):
    assert "--steer or --style" in model.rewrite("Hi")[0].error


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
        ("llada", {"mode": "edit", "preset": "paper"}, "always paraphrases"),
        ("llada", {"mode": "paraphrase", "keep": "a"}, "no use for keep"),
    ],
)
def test_refusals(load_tiny, tone, kind, options, cause):
    with pytest.raises(InputError, match=cause):
        load_tiny(kind).rewrite("Hi", steer=tone["kind"], **options)
