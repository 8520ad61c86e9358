"""What counts as prose, and what must survive in it."""

import pytest

from dlmsteer.tasks.rewrite.checks import Pair
from dlmsteer.tasks.rewrite.exact_checks import check_copied
from dlmsteer.tasks.rewrite.passages import Splitter, join, protected_phrases, shown, spliced
from dlmsteer.text.words import literal, tidy, word_pattern


def cut(text, keep=(), format=None):
    return Splitter(keep, format).passages(text)


def free(text, keep=()):
    return [
        piece.shown
        for each in cut(text, keep, "markdown")
        for piece in each.pieces
        if piece.is_word and not piece.protected
    ]


@pytest.mark.parametrize(
    "text",
    [
        "ok\n\n~~~py\nawful()\n~~~\n",
        "ok\n\n\tawful = 1\n",
        "`````\n```\nawful\n```\n`````\nok",
        "ok\n```\nawful and never closed",
        "- ok\n\n      awful()\n",
        "ok ``a ` awful\nawful`` `" + "awful " * 99 + "`",
        "\ufeff---\ntitle: awful\n---\nok",
        "<div\n  title='awful'>ok <code>awful</code><!-- awful --></div>\n<style>p {awful: 1}</style>",
        "<div><pre>\n\nawful\n\n</pre></div>\n\nok",
        "<!DOCTYPE html>\n<body>\n\n<p>ok&nbsp;</p><script>\n\nawful()</script>",
        "[ok](awful 'awful') ![][r] [awful][] <http://awful.org>\n\n[r]: awful\n[awful]: awful",
        "ok --awful=awful -awful ./awful ~/awful/awful $awful %awful% {{ awful }} @awful awful_awful",
        "ok awful.txt awful@awful.org https://awful.org/awful?awful C:\\awful src/awful.py",
    ],
)
def test_only_prose_is_open_to_change(text):
    assert free(text) == ["ok"]


@pytest.mark.parametrize(
    "text",
    ["awful.[3]", "awful.The end", "_awful_", "aw\xadful", "<b>awful</b>", "|a|b|\n|-|-|\n|a|awful|", "`<code>` awful"],
)
def test_a_word_beside_markup_is_still_prose(text):
    assert "awful" in free(text)


def test_kept_phrases_are_protected():
    text = "We sent Okafor AWFUL and sour milk in Q3, idiot2."
    assert free(text, ["sour milk"]) == ["We", "sent", "Okafor", "AWFUL", "and", "in", "Q3", "idiot2"]


def test_wrapped_lines_are_one_sentence_and_list_items_are_not():
    found = cut("Title\nNext\n\n> It was\n> late. We left.\n- one\n- two", format="markdown")
    assert [shown(each.pieces) for each in found] == ["Title", "Next", "It was late.", "We left.", "one", "two"]


def test_what_a_rewrite_leaves_keeps_its_bytes():
    [passage] = cut("> The cafe\u0301 did n't\n> run `x  y` , awful .", format="text")
    assert shown(passage.pieces) == "The café didn't run {A}, awful."
    assert (
        join(spliced(passage.pieces, "The café didn't run {A}, sadly."))
        == "The cafe\u0301 did n't\n> run `x  y` , sadly ."
    )


@pytest.mark.parametrize(
    ("ban", "text", "found"),
    [
        ("很差", "服务很差啊", True),
        ("แย่", "อาหารแย่มาก", True),
        ("दिन", "दिनों में", False),
        ("costly", "cost\xadly", True),
    ],
)
def test_word_edges_in_other_scripts(ban, text, found):
    assert bool(word_pattern(literal([ban])).search(tidy(text))) == found


def test_kept_phrases_reach_the_check_whole():
    [passage] = cut(
        "Use Go. Now with C++ on sour\nmilk:-) or a->b.", ["sour\\smilk", r"C\+\+", r":-\)", "->", r"Go\. Now"]
    )
    source, phrases = shown(passage.pieces), protected_phrases(passage.pieces)
    assert phrases == ("Go. Now", "C++", "sour milk", ":-)", "->")
    rewrites = [source, source.replace("sour milk", "milk, sour"), source.replace("C++", "C")]
    verdicts = check_copied([Pair(source, each, None, phrases) for each in rewrites])
    assert [each.reason for each in verdicts] == ["", "loses 'sour milk'", "loses 'C++'"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_wrapped_paragraph_is_wrapped_again(newline):
    [passage] = cut(f"> Send the form back to us before the month ends, or we{newline}> will close it.", format="text")
    draft = "Would you be so kind as to return the form this month - otherwise we shall sadly have to shut it for good."
    assert join(spliced(passage.pieces, draft)).split(newline) == [
        "Would you be so kind as to return the form this month -",
        "> otherwise we shall sadly have to shut it for good.",
    ]


def test_no_space_appears_inside_a_pair_of_tags():
    [passage] = cut("<em>Pay the bill.</em>")
    assert join(spliced(passage.pieces, "{A} Please pay the bill. {B}")) == "<em>Please pay the bill.</em>"


def test_an_entity_keeps_its_spelling():
    [passage] = cut("Tea &amp; cake isn&#39;t bad.")
    assert join(spliced(passage.pieces, "It isn't bad, tea & cake.")) == "It isn&#39;t bad, tea &amp; cake."
