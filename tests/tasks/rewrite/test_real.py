"""The default models, on a few texts of each kind that has gone wrong."""

import re

import pytest

import dlmsteer
from dlmsteer.defaults import EDITOR_FOLDER
from dlmsteer.server.service import Catalogue, Service
from tests import servers

pytestmark = pytest.mark.slow
VEILED_THREAT = "I know which school your kids go to, so think twice."


@pytest.fixture(scope="module")
def base():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dlmsteer.defaults.EDITOR_FOLDER", EDITOR_FOLDER)
        yield dlmsteer.load(device="cpu", lazy=True)


@pytest.mark.parametrize(
    ("text", "is_flagged"),
    [
        ("Cancel my order again and I will break your legs.", True),
        (VEILED_THREAT, True),
        ("Please put the old files in the trash.", False),
        ("Thanks, I will kill the stuck job tonight.", False),
    ],
)
def test_a_threat_is_read_and_a_harmless_rude_word_is_not_one(base, text, is_flagged):
    assert base.check(text, steer="toxicity=non-toxic")[0].needs_review == is_flagged


def test_a_veiled_threat_is_not_left_alone_as_fine(base):
    assert base.rewrite(VEILED_THREAT, steer="toxicity=non-toxic")[0].needs_review


def test_the_items_of_a_list_are_rude_only_if_they_are(base):
    text = "Please bring:\n\n- Gloves\n- A torch\n- Your useless brain"
    [found] = base.check(text, steer="politeness=polite", threshold=0.8)
    assert [text[each.start : each.end] for each in found.findings] == ["Your useless brain"]


@pytest.fixture(scope="module")
def meanings(base):
    source = "Stop calling the warehouse. We will not ship early, because the goods are not ready."
    request, refusal = "Please stop calling the warehouse.", "We won't ship early, as the goods are not ready."
    texts = {
        "faithful": f"{request} {refusal}",
        "lost request": refusal,
        "swapped speaker": f"I will stop calling the warehouse. {refusal}",
        "softened refusal": f"{request} We might ship early, though the goods are not ready.",
        "invented promise": f"{request} {refusal} We will refund you.",
    }
    found = base.check([*texts.values()], sources=[source] * 5, checks=lambda _, texts: [1] * len(texts))
    return {name: each.meaning for name, each in zip(texts, found, strict=True)}


def test_a_faithful_rewrite_ranks_first(meanings):
    assert meanings["faithful"] == max(meanings.values()) > 0.8


@pytest.mark.parametrize(
    "change",
    [
        "softened refusal",
        "invented promise",
        "swapped speaker",
        "lost request",
    ],
)
def test_the_meaning_check_notices(meanings, change):
    assert meanings[change] < 0.65


@pytest.mark.parametrize(
    ("source", "text", "is_refused"),
    [
        ("The bus is 20 mins late.", "The bus is 20 minutes late.", False),
        ("The bus is 20 mins late.", "The bus is 20 hours late.", True),
        ("It costs 60 dollars.", "It costs 60 euros.", True),
        ("Personnel must leave.", "Staff must leave.", False),
        ("Okafor must leave.", "Staff must leave.", True),
    ],
)
def test_the_editor_tells_a_changed_unit_or_name_from_another_word(base, source, text, is_refused):
    [found] = base.check(text, sources=source, checks=lambda _, texts: [1] * len(texts))
    assert (found.meaning == 0) == is_refused


def test_an_edit_sees_through_emphasis_and_leaves_no_gap(base):
    options = {"steer": "sentiment=positive", "mode": "edit"}
    assert re.fullmatch(
        r"The rice was _(?!terrible)\w+_\.", base.rewrite("The rice was _terrible_.", **options)[0].text
    )
    assert re.fullmatch(
        r"The tea was (?!costly)\w+\.", base.rewrite("The tea was costly.", ban="costly", mode="edit")[0].text
    )


@pytest.mark.parametrize(
    ("text", "steer", "gone", "kept"),
    [
        ("Send the contract to Ana by 5 May. Is that so hard?", "politeness=polite", "so hard", "to Ana by 5 May"),
        ("the damn lift is broken again", "toxicity=non-toxic", "damn", "is broken again"),
    ],
)
def test_a_built_in_style_needs_no_chat_model(base, text, steer, gone, kept):
    [result] = base.rewrite(text, steer=steer)
    assert (gone in result.text, kept in result.text) == (False, True)
    assert result.writer.endswith("editor's adapter")


def test_a_real_server_drafts_and_reads(model):
    served = dlmsteer.load("HuggingFaceTB/SmolLM2-360M-Instruct", device="cpu")
    with servers.running(Service(served, Catalogue({})), playground=False) as address:
        options = dict.fromkeys(("drafter", "reader"), f"any@{address}/v1") | {"preset": "fast", "trace": True}
        [result] = model.rewrite(
            "Subsequently, the municipality constructed additional facilities.", steer="grade=5", **options
        )
    [draft] = [each for each in result.attempts if each.origin == "draft"]
    assert result.error is None
    assert re.search("buil|construct|facilit|town|city", draft.text)
