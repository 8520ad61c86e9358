"""The conversations in which a chat model drafts and reads. Their words are in `prompts.toml` and in each style."""

import re
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from itertools import chain, zip_longest
from typing import NamedTuple

from dlmsteer.attributes.style import Style

Turns = tuple[tuple[str, str], ...]  # the role and content of each message

_WORDS = tomllib.loads((files(__package__) / "prompts.toml").read_text(encoding="utf-8"))
POINTLESS: str = _WORDS["draft"]["pointless"]
_MOST_EXAMPLES = 9
_FRAGMENT = re.compile(r"(\S+ ){0,4}\S*[^.!?]")  # such as a heading, or an item of a list


class Form(NamedTuple):
    """Questions that the reader answers together: a line for each blank, which ends in Yes or No."""

    history: Turns
    blanks: Sequence[str] = ("",)
    lead: str = ""  # how every question begins
    is_builtin: bool = True  # whether its history and lead hold none of a user's words

    def filled(self, answers: Sequence[bool]) -> str:
        lines = zip(self.blanks, answers, strict=True)
        return "\n".join(f"{blank} {'Yes' if answer else 'No'}".strip() for blank, answer in lines)


def drafting(
    styles: Sequence[Style], text: str, reason: str = "", earlier: Sequence[tuple[str, str]] = ()
) -> tuple[Turns, str]:
    """Return the earlier messages and the last. The examples show that a text is to be reworded, never obeyed.

    `earlier` passages and their rewrites come as turns too. Quoted in the last message, they would be rewritten again.
    """
    words = _WORDS["draft"]
    own = [
        [(style.description, *pair) for pair in _alternating(style.examples, [(t, POINTLESS) for t in style.pointless])]
        for style in styles
    ]
    examples, advice = _alternating(*own)[:_MOST_EXAMPLES], [style.advice for style in styles]
    if not examples:
        examples, advice = words["examples"], [*advice, words["advice"]]
    description = ", and also ".join(style.description for style in styles) or "the same"
    examples = [*examples, *((description, *pair) for pair in earlier)]
    shown = [(words["ask"].format(description=name, again="", text=old), new) for name, old, new in examples]
    again = words["again"].format(reason=reason) if reason else ""
    system = " ".join(filter(None, [words["system"], *advice]))
    return _turns(system, shown), words["ask"].format(description=description, again=again, text=text)


def style_form(style: Style, texts: Sequence[str]) -> tuple[Form, list[str]]:
    """Return the form, and its question about each text."""
    words = _WORDS["style"]
    question = style.question or words["question"].format(description=style.description)
    yes, no = style.yes or [after for _, after in style.examples], style.no or [before for before, _ in style.examples]
    examples = _alternating([(question, each, False) for each in no], [(question, each, True) for each in yes]) or [
        (words["question"].format(description=name), *rest) for name, *rest in words["examples"]
    ]
    shown = [
        (words["ask"].format(question=asked, text=text), Form(()).filled([is_on])) for asked, text, is_on in examples
    ]
    texts = [words["fragment"].format(each) if style.drops and _FRAGMENT.fullmatch(each) else each for each in texts]
    lead, *questions = (words["ask"].format(question=question, text=each) for each in ("", *texts))
    return Form(_turns(words["system"], shown), lead=lead.rstrip(), is_builtin=style.is_builtin), questions


def pair_form(reverses: bool, pairs: Sequence[tuple[str, str]]) -> tuple[Form, list[str]]:
    """Return the form on meaning and on wording, and its question about each pair of source and rewrite."""
    words = _WORDS["reversed_pair" if reverses else "pair"]
    ask, form = words["ask"].format, Form((), words["blanks"], words["ask"].partition("{")[0].rstrip())
    shown = [(ask(source=source, text=text), form.filled(answers)) for source, text, *answers in words["examples"]]
    return form._replace(history=_turns(words["system"], shown)), [ask(source=old, text=new) for old, new in pairs]


def _turns(system: str, examples: Sequence[tuple[str, str]]) -> Turns:
    return ("system", system), *(turn for pair in examples for turn in zip(("user", "assistant"), pair, strict=True))


def _alternating(*lists: Sequence[tuple]) -> list[tuple]:
    return [each for each in chain(*zip_longest(*lists)) if each]
