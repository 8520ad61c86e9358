"""What a chat model is asked when it drafts and when it judges. The words are in `prompts.toml` and in each style."""

import re
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from itertools import chain, zip_longest
from pathlib import Path

from dlmsteer.attributes.style import Style, read_styles
from dlmsteer.tasks.rewrite.chats import Form, Turns

_WORDS = tomllib.loads((files(__package__) / "prompts.toml").read_text(encoding="utf-8"))
QUESTIONS = read_styles(Path(__file__).with_name("questions.toml"))  # "is it a name?" and the like, asked as styles
POINTLESS: str = _WORDS["draft"]["pointless"]  # what a drafter answers if a text is only abuse, with no point to keep
_MAX_EXAMPLES = 9
_FRAGMENT = re.compile(r"(\S+ ){0,4}\S*[^.!?]")  # up to five words and no full stop, such as "Shin pads"


def drafting(
    styles: Sequence[Style], text: str, reason: str = "", earlier: Sequence[tuple[str, str]] = ()
) -> tuple[Turns, str]:
    """Return the few-shot history and the last message, which ask for a draft. `reason` is why an earlier one failed.

    `earlier` passages and their rewrites come as turns too. Quoted in the last message, they would be rewritten again.
    """
    words = _WORDS["draft"]
    advice = [style.advice for style in styles]
    examples = _interleave(*map(_draft_examples, styles))[:_MAX_EXAMPLES]
    if not examples:
        examples = list(words["examples"])
        advice.append(words["advice"])
    description = ", and also ".join(style.description for style in styles) or "the same"
    examples += [(description, old, new) for old, new in earlier]
    shots = [(words["ask"].format(description=name, again="", text=old), new) for name, old, new in examples]
    again = words["again"].format(reason=reason) if reason else ""
    system = " ".join(filter(None, [words["system"], *advice]))
    return _few_shot(system, shots), words["ask"].format(description=description, again=again, text=text)


def _draft_examples(style: Style) -> list[tuple[str, str, str]]:
    """Return the style's examples, each as its description, a text, and the answer that the model should give."""
    pointless = [(text, POINTLESS) for text in style.pointless]
    return [(style.description, old, new) for old, new in _interleave(style.examples, pointless)]


def style_form(style: Style, texts: Sequence[str]) -> tuple[Form, list[str]]:
    """Return the few-shot form that asks whether a text has a style, and the message for each of the `texts`."""
    words = _WORDS["style"]
    question = style.question or words["question"].format(description=style.description)
    off_target = [(question, text, False) for text in style.no or [old for old, _ in style.examples]]
    on_target = [(question, text, True) for text in style.yes or [new for _, new in style.examples]]
    examples = _interleave(off_target, on_target)
    if not examples:
        examples = [(words["question"].format(description=name), text, yes) for name, text, yes in words["examples"]]
    shots = [(words["ask"].format(question=asked, text=text), _filled([""], [yes])) for asked, text, yes in examples]
    if style.drops:  # a style that removes abuse. A model cannot say if a bare fragment is civil, so it gets a sentence
        texts = [words["fragment"].format(text) if _FRAGMENT.fullmatch(text) else text for text in texts]
    lead = words["ask"].format(question=question, text="").rstrip()
    form = Form(_few_shot(words["system"], shots), lead=lead, is_builtin=style.is_builtin)
    return form, [words["ask"].format(question=question, text=text) for text in texts]


def comparison_form(reverses: bool, pairs: Sequence[tuple[str, str]]) -> tuple[Form, list[str]]:
    """Return the few-shot form that asks about meaning and wording, and the message for each (source, rewrite)."""
    words = _WORDS["reversed_pair" if reverses else "pair"]
    ask = words["ask"].format
    shots = [(ask(source=old, text=new), _filled(words["blanks"], answers)) for old, new, *answers in words["examples"]]
    form = Form(_few_shot(words["system"], shots), words["blanks"], lead=words["ask"].partition("{")[0].rstrip())
    return form, [ask(source=old, text=new) for old, new in pairs]


def _filled(blanks: Sequence[str], answers: Sequence[bool]) -> str:
    """Return a worked example's reply: a line for each blank, with its label and then Yes or No."""
    return "\n".join(f"{blank} {'Yes' if yes else 'No'}".strip() for blank, yes in zip(blanks, answers, strict=True))


def _few_shot(system: str, shots: Sequence[tuple[str, str]]) -> Turns:
    turns = [("system", system)]
    for question, answer in shots:
        turns += [("user", question), ("assistant", answer)]
    return tuple(turns)


def _interleave(*lists: Sequence[tuple]) -> list[tuple]:
    """Take an item from each list in turn, until all are used up."""
    return [item for item in chain(*zip_longest(*lists)) if item]
