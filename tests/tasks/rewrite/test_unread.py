"""What is not read is never called on target."""

import json
import random
import re

import pytest

from dlmsteer import InputError
from tests import servers
from tests.tasks.rewrite.scripted import Scripted

HIDING_PLACES = [
    "¶", "`¶`", "```\n¶\n```", "¶_¶", "-- \n¶", "> ¶", "<!-- dlmsteer off -->\n¶", "<!-- ¶ -->", "    ¶()", "@¶", "#¶",
    "https://x.example/¶", "[¶](¶ '¶')", "[¶]: /¶", '<img alt="¶">', "<script>¶</script>", "{{ ¶ }}", "{% ¶ %}", "$¶$",
    "{¶, plural, one {¶} other {¶}}", "---\ntitle: ¶\n---", "From: ¶\nSubject: ¶", "On Monday at 9:00, ¶ wrote:",
    "{# ¶ #}", "Hi ¶,", "Regards,\n¶", '{"¶": "¶"}', "\\section{¶}", "| ¶ |", "7¶", "<% ¶ %>", "It is fine.",
]  # fmt: skip


@pytest.fixture
def check(model, chat):
    return lambda texts, **options: model.check(texts, **{"style": "kind", "reader": chat.name} | options)


def test_every_word_of_a_comment_is_read_or_reported(check, chat):
    draw = random.Random(0)
    words = (f"word{a}{b}{c}" for a in "bcdfghklm" for b in "aeiou" for c in "bcdfghklmnprstvz")

    def comment():
        parts = [
            each + draw.choice([" ", "\n", "\n\n", "\r"]) for each in draw.choices(HIDING_PLACES, k=draw.randint(1, 4))
        ]
        return re.sub("¶", lambda _: next(words), "".join(parts))

    questions = []
    chat.status = lambda last: questions.append(last) or 200
    for found in check([comment() for _ in range(100)]):
        seen = " ".join([*questions, *(found.text[each.start : each.end] for each in found.findings)])
        assert all(word in seen for word in re.findall("word[a-z]{3}", found.text)), found.text


@pytest.mark.parametrize(
    "text",
    [
        "`what rubbish`",
        "what_utter_rubbish",
        "Fine.\n-- \nrubbish",
        "> rubbish",
        "<!-- dlmsteer off --> rubbish",
        "Do run `rubbish`.",
    ],
)
def test_a_comment_cannot_hide_a_word(check, rewrite, text):
    assert check(text)[0].review_reason == "The text is not clearly kind."
    assert rewrite(text, "rubbish").needs_review


@pytest.mark.parametrize(
    ("format", "text", "flagged"),
    [
        ("markdown", "---\ntitle: Pure rubbish\n---\n\nAll is well.", "Pure rubbish"),
        ("html", '<p>All is <img alt="rubbish"> well.</p>', "rubbish"),
        (
            "markdown",
            "From: Li\nSubject: Bins\n\nAll is well.\n\nFrom: Bo\nSent: today\n\nIt is rubbish.",
            "It is rubbish.",
        ),
        ("markdown", "All is well.\n\n-- \n\nIt is rubbish.", "It is rubbish."),
    ],
)
def test_no_part_of_a_document_is_passed_unread(check, rewrite, format, text, flagged):
    assert [text[each.start : each.end] for each in check(text, format=format)[0].findings] == [flagged]
    assert rewrite(text, "rubbish", format=format).rewrite_status == "kept"
    assert not check(text.replace("rubbish", "joy"), format=format)[0].findings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Ihre Lieferung kommt leider erst nächste Woche.", "not in English"),
        ("Посылка опять опоздала.", "not in English"),
        ("4,031.50", "no prose"),
        ("17\n18\n19", "no prose"),
        ("https://shop.example/lamps", "no prose"),
    ],
)
@pytest.mark.parametrize("format", [None, "text"])
def test_what_is_not_english_prose_is_flagged_with_its_cause(check, rewrite, chat, format, text, cause):
    [found] = check(text, format=format)
    result = rewrite(text, "All is well.", format=format)
    assert (found.on_target, cause in found.review_reason) == (0, True)
    assert (result.text, result.rewrite_status, cause in result.review_reason, chat.asked) == (text, "kept", True, [])


@pytest.mark.parametrize("target", [{"style": "kind"}, {"steer": "toxicity=non-toxic"}])
def test_check_refuses_a_style_that_no_model_reads(model, target):
    with pytest.raises(InputError, match="--reader"):
        model.check("All is well.", reader="none", **target)
    assert not model.check("It is a cat.", reader="none", steer="grade=5")[0].findings


class Fussy(Scripted):
    """It finds no line that ends in a comma on target, but knows a greeting."""

    def __call__(self, body):
        last = json.loads(body)["messages"][-1]["content"]
        if "in this style" in last and last.endswith(","):
            return self._reply("No", [False])
        return super().__call__(body)


def test_a_plain_greeting_is_left_alone_and_a_rude_one_is_not(model):
    with servers.serving(Fussy()) as address:
        texts = [f"{greeting}\n\nThe lamp is on its way." for greeting in ("Hi Summer,", "Yo Tlaloc,", "Hi rubbish,")]
        found = model.rewrite(texts, style="kind", reader=f"any@{address}", drafter="none")
    assert [each.rewrite_status for each in found] == ["already", "already", "kept"]


def test_choosing_a_drafter_does_not_change_the_reader(model, chat, monkeypatch):
    monkeypatch.setattr("dlmsteer.defaults.CHAT_MODEL", chat.name)
    lenient = Scripted()
    lenient.off = "nothing at all"
    lenient.drafts = ["The tea is awful."]
    with servers.serving(lenient) as address:
        [result] = model.rewrite("The tea is rubbish.", style="kind", drafter=f"other@{address}")
    assert (result.rewrite_status, "is not clearly kind" in result.review_reason) == ("kept", True)
