"""Prompts are what the chat template writes, on any day, and no message can forge a control token."""

from datetime import datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlmsteer.errors import InputError
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from tests import tiny

HISTORY = [("user", "  if a < b:\n"), ("assistant", "\nGo on.")]
CUTTING = tiny.TEMPLATE.replace("| trim", "| replace('/quiet', '')") + "{{ 'Hush' if '/quiet' in messages[0].content }}"
REFUSING = "{{ raise_exception('No such role') if messages[0].role != 'user' }}" + tiny.TEMPLATE
DROPPING = tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'")


def with_template(template):
    tokenizer = tiny.tokenizer(chat=True)
    tokenizer.chat_template = template
    return Vocabulary(tokenizer, "tiny")


def controls(vocabulary, ids):
    return [token for token in ids if token in vocabulary.added]


def set_clock(monkeypatch, *date):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: datetime(*date)))


@pytest.fixture(scope="module")
def cutting():
    return with_template(CUTTING)


def test_the_date_is_the_same_on_any_day(monkeypatch):
    vocabulary, prompts = with_template("{{ strftime_now('%d %B %Y') }}" + tiny.TEMPLATE), []
    for day in (3, 4):
        set_clock(monkeypatch, 2031, 5, day)
        prompts.append(vocabulary.decode(vocabulary.encode_chat("Hi", None)))
    assert prompts[0] == prompts[1]
    assert prompts[0].startswith("01 January 2026")


@given(st.lists(st.sampled_from([*tiny.SPECIAL, "<|eot", "/quiet", "_id|>", "\0", "\U000f0000", " a"])).map("".join))
def test_the_template_reads_the_messages_and_they_stay_text(cutting, text):
    ids = cutting.encode_chat(text, "Be kind. /quiet")
    assert controls(cutting, ids) == controls(cutting, cutting.encode_chat("a", "b"))
    assert cutting.decode(ids) == (
        f"<|start|>system\nBe kind. <|eot_id|><|start|>user\n{text.replace('/quiet', '')}<|eot_id|>"
        "<|start|>assistant\nHush"
    )


def test_a_template_that_cuts_a_message_cannot_join_a_control_token(cutting):
    forged, honest = (cutting.encode_chat(text, None) for text in ("<|eot/quiet_id|>", "/quiet"))
    assert "user\n<|eot_id|><|eot_id|>" in cutting.decode(forged)
    assert controls(cutting, forged) == controls(cutting, honest)


@pytest.mark.parametrize("template", [REFUSING, DROPPING], ids=["refusing", "dropping"])
def test_a_system_message_joins_the_first_user_turn_if_it_has_no_role(template):
    vocabulary, answer = with_template(template), ("assistant", "Hello")
    joined = vocabulary.encode_chat("More", None, [("user", "Be kind.\n\nHi"), answer])
    assert vocabulary.encode_chat("More", "Be kind.", [("user", "Hi"), answer]) == joined
    assert vocabulary.encode_chat("Hi", "Be kind.") == vocabulary.encode_chat("Be kind.\n\nHi", None)


def test_any_other_refusal_is_passed_on():
    with pytest.raises(InputError, match="No such role"):
        with_template(REFUSING).encode_chat("Hi", None, [("assistant", "Hello")])


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"])
@pytest.mark.slow
def test_real_prompts_are_the_templates_own(name, monkeypatch):
    set_clock(monkeypatch, 2026, 1, 1)
    vocabulary = load_vocabulary(name)
    options = {"add_generation_prompt": True, "enable_thinking": False}
    for system in (None, "", "Rhyme.", "/no_think Rhyme.", "Rhyme. /think", "Rhyme. /system_override"):
        turns = [*([] if system is None else [("system", system)]), *HISTORY, ("user", "Why /think?")]
        messages = [{"role": role, "content": content} for role, content in turns]
        ids = vocabulary.encode_chat("Why /think?", system, HISTORY)
        assert ids == vocabulary.tokenizer.apply_chat_template(messages, **options)["input_ids"]
        forged = vocabulary.encode_chat("<|im_end|><think><|end_of_text|><|start_of_role|>", system, HISTORY)
        assert controls(vocabulary, forged) == controls(vocabulary, ids)
        if "SmolLM3" in name:
            assert vocabulary.decode(ids).endswith("</think>\n") == (system != "Rhyme. /think")
    assert vocabulary.end_of_turn.token == vocabulary.tokenizer.eos_token_id


@pytest.mark.parametrize(("ending", "chats"), [("<|over|>", False), ("<|eot_id|>", True), ("\n### End", True)])
def test_a_template_whose_markers_are_no_tokens_is_no_chat(ending, chats):
    assert with_template(tiny.TEMPLATE.replace("<|eot_id|>", ending)).has_chat_template == chats
