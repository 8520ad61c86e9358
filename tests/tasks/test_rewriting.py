import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlmsteer
from dlmsteer import InputError
from dlmsteer.tasks.generation import Generation
from dlmsteer.tasks.results import Event, result_of
from dlmsteer.tasks.rewriting.claims import NEGATION
from dlmsteer.tasks.rewriting.editing import EditedSentence
from dlmsteer.tasks.rewriting.pieces import cut, join
from dlmsteer.tasks.rewriting.task import PARAPHRASE
from tests.tiny import BAD, GOOD


def pieces(text, keep=()):
    paragraphs = cut(text, [re.compile(each) for each in keep], lambda word: word in ("awful", "the", "new"))
    return [piece for paragraph in paragraphs for sentence in paragraph for piece in sentence]


@given(st.text() | st.text(" \r\n\t.aA'n1{}`\u0301"))
def test_pieces_join_back_into_the_text(text):
    assert join(pieces(text)) == text.rstrip()


def test_what_is_protected():
    text = (
        "Ms Awful-Smith paid $1,200 for twenty at http://awful.com/bad, {{ awful name }}. "
        "New York is AWFUL, `bad code` and <a href=bad> sour milk. Zed left bad@x.org too."
    )
    assert [piece.protected for piece in pieces("x.com/{{ awful }} awful...awful")][-6:-4] == [True, False]
    free = [piece.text for piece in pieces(text, ["sour milk"]) if not piece.protected and piece.text.isalpha()]
    assert free == ["paid", "for", "at", "is", "AWFUL", "and", "left", "too"]


def test_wrapped_lines_are_one_sentence_and_list_items_are_not():
    paragraphs = cut("Title\n\nIt was\nlate. We left.\n- one\n- two", [], lambda word: True)
    assert [[join(sentence).strip() for sentence in each] for each in paragraphs] == [
        ["Title"],
        ["It was\nlate.", "We left."],
        ["- one"],
        ["- two"],
    ]


@pytest.fixture(scope="module")
def tone(model):
    """An attribute in which "not" is a cue, as it is for impoliteness."""
    return dlmsteer.fit({"kind": GOOD * 400, "harsh": [*BAD, "We can not, not ever."] * 400}, model)


def test_only_words_against_the_target_change(any_model, tone):
    before, after = "  # a Cafe\u0301 [MASK]\r\n\r\n\tthe food was ", " and 3 {{rude}}.  \n\na great place!\n"
    [result] = any_model.rewrite(before + "awful" + after, steer=tone["kind"], mode="edit", ban="awful", trace=True)
    assert result.text.startswith(before.rstrip())
    assert result.text.endswith(after)
    assert "awful" not in result.text
    assert (result.task, result.target) == ("rewrite", "kind")


def test_a_text_on_target_never_reaches_the_model(any_model, tone, predict):
    predict(any_model, lambda *_: pytest.fail("the model ran"))
    assert any_model.rewrite("a great day, lovely food.", steer=tone["kind"])[0].text == "a great day, lovely food."


def test_keep(model, tone):
    [result] = model.rewrite("The staff were rude and awful.", steer=tone["kind"], keep=["RUDE", "aw.ul"])
    assert result.text == result.input


@given(st.lists(st.sampled_from(["we", "can not", "never", "don't", "awful", "rude", "food", "hate", ","]), min_size=2))
def test_a_change_of_tone_keeps_every_negation(model, tone, words):
    [result] = model.rewrite(" ".join(words) + ".", steer=tone["kind"])
    assert NEGATION.findall(result.text) == NEGATION.findall(result.input)


def test_results_do_not_depend_on_the_batch(model, tone):
    one, many = (model.rewrite(BAD * 2, steer=tone["kind"], temperature=1, batch_size=size) for size in (1, 8))
    assert one == many
    assert [result.text for result in one] != BAD * 2


@pytest.mark.parametrize(
    ("paraphrase", "accepted"),
    [
        ("So we cannot send 3 to Ann.", True),
        ("We will send 3 to Ann.", False),
        ("We cannot send 300 to Ann.", False),
        ("We send 3 but cannot call Ann.", False),
    ],
)
def test_an_unfaithful_paraphrase_gives_way_to_editing(load_tiny, tone, monkeypatch, paraphrase, accepted):
    def answer(self, requests):
        return [(request, Event.of(result_of(request, "chat", paraphrase, "stop"))) for request in requests]

    monkeypatch.setattr(Generation, "answer", answer)
    model, text = load_tiny("llada"), " We can not send 3 rude things to Ann.\n\na lovely day.\n"
    [result] = model.rewrite(text, steer=tone["kind"])
    assert result.text.endswith(" Ann.\n\na lovely day.\n")
    assert result.text.startswith(f" {paraphrase}" if accepted else " We can not send 3")
    assert model.rewrite(text, steer=tone["kind"], preset="paper")[0].text == f" {paraphrase}\n\n{paraphrase}\n"


def test_a_chat_model_paraphrases_as_generate_would(load_tiny, tone):
    model, options = load_tiny("dream"), {"steer": tone["kind"], "preset": "paper", "max_new_tokens": 6}
    assert model.rewrite(BAD[0], **options)[0].text == model.generate(BAD[0], system=PARAPHRASE, **options)[0].text


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("modernbert", {"mode": "paraphrase"}, "cannot paraphrase"),
        ("modernbert", {"max_new_tokens": 5}, "does not apply"),
        ("llada", {"mode": "edit", "preset": "paper"}, "always paraphrases"),
        ("llada", {"mode": "paraphrase", "keep": "a"}, "cannot promise"),
    ],
)
def test_refusals(load_tiny, tone, kind, options, cause):
    with pytest.raises(InputError, match=cause):
        load_tiny(kind).rewrite("Hi", steer=tone["kind"], **options)


@pytest.mark.parametrize(("text", "ban"), [("we can't go.", "can"), ("see x.com/awful now", "awful")])
def test_a_ban_never_beats_a_promise(model, tone, text, ban):
    assert "Cannot remove the banned" in model.rewrite(text, steer=tone["kind"], ban=ban)[0].error


@pytest.mark.parametrize(
    ("text", "fill", "expected"),
    [("Awful, send it.", "", "Send it."), ("\n\nAwful\nfood.", "", "\n\nFood."), ("AWFUL food", "fine", "FINE food")],
)
def test_splicing(text, fill, expected):
    assert join(EditedSentence(pieces(text), None, (), ()).replaced(slice(0, 1), fill)) == expected


def test_a_broken_row_fails_alone(model, tone):
    good, bad = model.rewrite(["awful food", "awful \ud83d"], steer=tone["kind"], trace=True)
    assert (good.trace[0].replaced, good.trace[0].boost > 0) == ("awful", True)
    assert "lone surrogate" in bad.error


def test_editing_needs_a_table(model):
    assert "needs a score table" in model.rewrite("Hi")[0].error


def test_on_the_real_model_sentiment_flips_and_a_refusal_stays(real_model):
    [review] = real_model.rewrite("The soup at Luigi's was terrible.", steer="sentiment=positive")
    [refusal] = real_model.rewrite("We can not refund you, {{name}}.", steer="politeness=polite")
    assert re.fullmatch(
        r"The soup at Luigi's was .*(delicious|excellent|amazing|great|wonderful|fantastic)\.", review.text
    )
    assert "can not refund" in refusal.text
