"""Which parts of a message are its author's prose."""

import pytest

from tests.text.reading import read

BODY = "The lamp is on its way."
STAMP = "On Tue, 4 Mar 2025 at 09:12, Ana Ruiz <ana@example.org>"
# In each of these, BODY is the only prose.
MESSAGES = [
    f"{BODY}\n\n{STAMP} wrote:\n> Where is my lamp?\n>> It is late.",
    f"{BODY}\n\n{STAMP}\nwrote:\n\n> Where is my lamp?",
    f"{BODY}\n\n{STAMP} wrote:\n\nWhere is my lamp?",
    f"{STAMP} wrote:\n> Where is my lamp?\n\n{BODY}",
    f"> Where is my lamp?\n{BODY}\n> It is late.",
    f"{BODY}\n\n-----Original Message-----\nFrom: Ana\nWhere is my lamp?",
    f"{BODY}\n\nFrom: Ana Ruiz\nSent: Tuesday\nTo: Noor\nSubject: Lamp\n\nWhere is my lamp?",
    f"{BODY}\n\n---------- Forwarded message ---------\nWhere is my lamp?",
    f"From: noor@example.org\nTo: ana@example.org\n\n{BODY}",
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("text", MESSAGES)
def test_only_the_body_of_mail_is_read(text, newline):
    assert read(text.replace("\n", newline), "mail") == [BODY]


@pytest.mark.parametrize("format", ["markdown", "text", None])
def test_the_rules_for_mail_apply_to_nothing_else(format):
    for text in (each for each in MESSAGES if "Where" in each):
        assert "Where is my lamp?" in " ".join(read(text, format)), text


@pytest.mark.parametrize("format", ["mail", "markdown", "text", None])
def test_a_greeting_and_a_signature_are_read(format):
    text = "Hi Bill,\nthe lamp is late.\n\n-- \nNoor\nGet lost."
    assert " ".join(read(text, format)) == "Hi Bill, the lamp is late. Noor Get lost."


def test_a_subject_is_prose():
    assert read(f"To: Ana\nSubject: Re: Pay up\n\n{BODY}", "mail") == ["Pay up", BODY]


def test_html_marks_its_quoted_mail():
    assert read(f'<p>{BODY}</p><blockquote type="cite">Where is my lamp?</blockquote>', "html") == [BODY]
