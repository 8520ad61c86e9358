"""What a rewrite must copy. The scripted reader approves every draft that drops the word "rubbish"."""

import random

import pytest

from dlmsteer.models.scorers import Relation
from dlmsteer.tasks.rewrite.checking import Assessment
from dlmsteer.tasks.rewrite.checks import Pair, Target, Verdict, check_entailment
from dlmsteer.text import formats

MARKUP = "changes a link, code or other markup"


@pytest.fixture
def verdict(rewrite):
    """verdict(source, draft) gives the row's status, and why it is flagged."""

    def run(source, draft, **options):
        result = rewrite(f"{source} What rubbish.", draft, preset="fast", **options)
        return result.rewrite_status, result.review_reason or ""

    return run


@pytest.mark.parametrize(
    ("source", "draft", "reason"),
    [
        ("It is due on 05/06/2031.", "It is due on 06/05/2031.", "invents '06/05/2031'"),
        ("The line runs at 20 Gb.", "The line runs at 20 GB.", "changes the unit of '20 Gb'"),
        ("The balance is -€12.", "The balance is €12.", "loses '-€12'"),
        ("Take .25 ml daily.", "Take 25 ml daily.", "loses '.25'"),
        ("We raised £7K.", "We raised £7M.", "loses '£7K'"),
        ("It costs ₩ 800.", "It costs ¥ 800.", "loses '₩ 800'"),
        ("It costs 800 ₽ in all, or 9 €.", "It costs 800 € in all, or 9 ₽.", "changes the unit of '800 ₽'"),
        ("Come on 9 March.", "March in on the 9th.", "loses '9'"),
        ("It is 1,200 in all.", "It is 1200 in all.", "loses '1,200'"),
        ("Pay $70 to Ines and $15 to Omar.", "Pay $15 to Ines and $70 to Omar.", "swaps $70 and $15"),
        ("Keep it < 40.", "Keep it at 40.", "loses '< 40'"),
        ("It costs 60 dollars.", "It costs 60 euros.", "changes the unit of '60 dollars'"),
        ("Come at 7 p.m. sharp.", "Come at 7 am.", "changes the unit of '7 p.m'"),
        ("It took six hours.", "It took six minutes.", "changes the unit of 'six hours'"),
        ("It took six hours.", "It took seven hours.", "invents 'seven'"),
        ("Bring the cups.", "Bring the 12 cups.", "invents '12'"),
        ("It is due in Feb at the latest.", "It is due in March at the latest.", "loses 'Feb'"),
        ("It is due in May.", "It may be due.", "loses 'May'"),
        ("Ask Ingrid about it.", "Ask her about it.", "loses 'Ingrid'"),
        ("Ingrid has to pay.", "Omar has to pay.", "loses 'Ingrid'"),
        ("Quote code K-204 today.", "Quote code 204 today.", "loses 'K-204'"),
        ("Run `make` now.", "Please run it.", MARKUP),
        ("Copy %s over %s.", "Copy {B} over {A}.", MARKUP),
        ("It is ~~red~~ blue.", "It is red ~~blue~~.", MARKUP),
        ("Read [the terms](#t).", "Read the terms here: {A} and {B}.", MARKUP),
        ("Go away.", "Please go. [Your name]", MARKUP),
        *(("Go away.", f"Please go {each} away.", MARKUP) for each in "{%\0\u202e\u200b$&"),
    ],
)
def test_what_is_refused(verdict, source, draft, reason):
    assert verdict(source, draft) == ("kept", f"No rewrite passed the checks. The best one {reason}.")


@pytest.mark.parametrize(
    ("source", "draft", "reason"),
    [
        ("Tell Ingrid to call Okafor.", "Tell Okafor to call Ingrid.", "may swap Ingrid and Okafor"),
        ("It sold 4 million copies.", "It sold 4 copies.", "may change the unit of '4'"),
        ("Tell Bill to call Mark.", "Tell Mark to call Bill.", "may swap Bill and Mark"),
        ("Take 5 mg tablets.", "Take 5 tablets.", "may change the unit of '5'"),
        ("Bring three cups.", "Bring cups.", "loses 'three'"),
        ("Ask about it.", "Ask Ingrid about it.", "adds the name 'Ingrid'"),
    ],
)
def test_what_is_doubted(verdict, source, draft, reason):
    assert verdict(source, draft) == ("closer", f"The checks have a doubt: the rewrite {reason}.")


def test_another_word_for_the_same_unit_is_offered_for_review(verdict, chat):
    chat.off += "|20 mins or 20 minutes"  # to which the reader says that they do not differ
    assert verdict("Wait 20 mins.", "Wait 20 hours.")[0] == "kept"
    doubt = "The checks have a doubt: the rewrite may change the unit of '20'."
    assert verdict("Wait 20 mins.", "Wait 20 minutes.") == ("closer", doubt)
    assert verdict("Wait 20 mins.", "Wait 20 hours.", reader="none")[1].startswith(
        "No rewrite passed the checks. The best one changes the unit"
    )


@pytest.mark.parametrize(
    ("source", "draft"),
    [
        ("Ines, pay $70 (by 3 June).", "Ines, please pay $70 by 3 June."),
        ("SEND THE 2 LAMPS.", "Please send the 2 lamps."),
        ("Hey, it is shut.", "May I point out that it is shut?"),
        ("Only a d1mwit would pay.", "It is unwise to pay."),
        ("Read [the dull terms](#t) and **sign** it.", "Please read {A}the terms{B}, then **sign** it."),
        ("At first they made zero effort.", "Initially they made no effort."),
        ("It is shut, you LUMMOX.", "It is shut."),
        ("Listen, Dunderhead, it is shut.", "Please note that it is shut."),
        ("It is shut. Ringing five times an hour is no use.", "It is shut. Ringing is no use."),
    ],
)
def test_what_may_change(verdict, chat, source, draft):
    chat.off += "|LUMMOX|Dunderhead"
    assert verdict(source, draft, style=None, steer="politeness=polite") == ("reached", "")


# Each thing, and others that are not the same.
THINGS = {
    "-$15": ["$15", "-£15", "-$1.5", "+$15"],
    "0.75 kg": ["75 kg", "0.75 g", "0,75 kg", "0.75"],
    "11/12/2030": ["12/11/2030", "11/12/30"],
    "64 Kb": ["64 KB", "64 Mb", "46 Kb"],
    "8%": ["8", "8‰", ">8%"],
    "9:30am": ["9:30pm", "9:03am"],
    "https://shop.example/a?b=1": ["https://shop.example/a?b=2", "http://shop.example/a?b=1"],
    "li@shop.example": ["lu@shop.example"],
    "[the form](forms/a.md)": ["[the form](forms/b.md)", "the form"],
    "`git pull`": ["`git push`", "git pull"],
    "{total}": ["{count}", "total"],
    "%(who)s": ["%(who)d", "%s"],
    "{{ day }}": ["{{ night }}"],
}


def changed(draw):
    """Return a list of things, and the list with one of them altered, dropped, added or moved."""
    things = draw.sample(sorted(THINGS), 4)
    old = things[:3]
    at = draw.randrange(3)
    new = list(old)
    new[at : at + 1] = draw.choice([[draw.choice(THINGS[old[at]])]] * 3 + [[], [old[at], things[3]], [old[at]] * 2])
    return old, new


def sentence(things):
    return f"We have {' and then '.join(things)} for you."


@pytest.mark.parametrize("format", [None, "markdown", "html"])
def test_any_change_to_a_figure_link_code_or_placeholder_is_refused_or_flagged(model, chat, rewrite, format):
    draw = random.Random(format or "")
    cases = [changed(draw) for _ in range(40)]
    cases = [each for each in cases if format != "html" or not {"`git pull`", "[the form](forms/a.md)"} & {*each[0]}]
    options = {"style": "kind", "reader": chat.name, "format": format}
    sources = [sentence(old) for old, _ in cases]
    for source, each in zip(
        sources, model.check([sentence(new) for _, new in cases], sources=sources, **options), strict=True
    ):
        assert each.meaning <= 0.5 or "unit" in each.review_reason, (source, each.text)
    assert not any(
        each.findings for each in model.check([f"Hello. {each}" for each in sources], sources=sources, **options)
    )
    for old, new in cases[:15]:
        chat.asked.clear()
        rewrite(f"{sentence(old)} Rubbish, rubbish.", "It is fine.", preset="fast", format=format)
        masks = masks_of(old, chat.asked[0][-1]["content"])
        faithful, draft = (sentence([masks.get(each, each) for each in things]) for things in (old, new))
        source = f"{sentence(old)} Rubbish, rubbish."
        assert rewrite(source, faithful, preset="fast", format=format).text == sentence(old)
        assert rewrite(source, draft, preset="fast", format=format).needs_review, (source, draft)


def masks_of(things, question):
    """Return how the drafter was shown each thing."""
    listed = question.partition("We have ")[2].partition(" for you.")[0]
    return dict(zip(things, listed.split(" and then "), strict=True))


def test_a_rewrite_that_breaks_a_link_to_its_heading_says_so(rewrite):
    text = "Go to [the end](#our-rubbish-plan).\n\n## Our rubbish plan\n"
    result = rewrite(text, "Our plan", format="markdown")
    assert (result.passages[1].status, result.rewrite_status) == ("closer", "closer")
    assert "breaks the link to #our-rubbish-plan" in result.review_reason


def test_a_brace_in_a_draft_is_not_blamed_on_the_document(rewrite):
    result = rewrite("The map is rubbish.", "The map is { poor.", format="mdx")
    assert (result.error, result.rewrite_status, MARKUP in result.review_reason) == (None, "kept", True)


def test_drafts_that_each_change_the_markup_are_found_in_one_reading(rewrite, monkeypatch):
    readings = []
    read = formats.read
    monkeypatch.setattr(formats, "read", lambda *given: readings.append(1) or read(*given))
    text = "\n\n".join(["The tea is rubbish.", "The cake is fine."] * 12)
    result = rewrite(text, *["- The tea is weak."] * 11, "The tea is weak.", format="markdown", preset="fast")
    assert (result.text.count("weak"), "- " in result.text, len(readings) < 6) == (1, False, True)


def test_a_contradiction_in_one_sentence_of_many_is_refused():
    def verifier(pairs):
        is_noticed = [pair == ("The fee excludes tax.", "The fee includes tax.") for pair in pairs]
        return [Relation(0.01, 0.98, False) if each else Relation(0.98, 0.01, True) for each in is_noticed]

    source = "We got your note. The fee excludes tax. Read the terms."
    texts = [source.replace("Read", "Please read"), source.replace("excludes", "includes")]
    same, changed = check_entailment(verifier, [Pair(source, each, Target([], [], None)) for each in texts])
    assert (same.probability > 0.5, changed.probability < 0.1, changed.reason) == (True, True, "contradicts the source")


def test_a_changed_fact_is_named_before_a_missed_style(rewrite, chat):
    assert Assessment(Verdict(0.25, "is curt"), Verdict(0.4, "adds a fact")).overall.reason == "adds a fact"
    text = "The van is rubbish.\n\nTake 5 mg tablets, rubbish."
    assert rewrite(text, "The van is awful.", "Take 5 tablets.", preset="fast").review_reason == (
        "Line 3, at \"Take 5 mg\": The checks have a doubt: the rewrite may change the unit of '5'. "
        'Line 1, at "The van is": No rewrite passed the checks. The best one is not clearly kind.'
    )
